"""The model under audit: called as it is, and left as found."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.answers import Answers, Remote
from feint.core.reply import Reply
from feint.models.faster import Faster
from feint.models.model import Model, evaluating
from feint.models.precision import full_float32
from feint.models.reader import Reader


class Victim(Reader):
    def __init__(self, model: Model, device: torch.device) -> None:
        count = model.classes if isinstance(model.classes, int) else None
        names, function = model.names, model.function
        super().__init__(model.name, names, len(names) if names else count, model.outputs)
        self.model = model
        self.remote: Remote | None = function if isinstance(function, Remote) else None
        self._modules = model.modules()
        self._device = model.home(device)
        self._dtype, self._channels_last, self._faster = torch.float32, False, None
        if isinstance(function, nn.Module):
            floats = (p.dtype for p in function.parameters() if p.is_floating_point())
            self._dtype = next(floats, torch.float32)
            self._channels_last = any(isinstance(part, nn.Conv2d) for part in self._modules)
            on_cpu = self._device.type == "cpu"
            if self._device.type == "cuda" or (on_cpu and self._dtype == torch.float32):
                self._faster = Faster(function, self._untouched, self._laid_out, on_cpu)

    def __call__(self, pixels: Tensor) -> Reply:
        return self.read(pixels, self.output(pixels, exact=True))

    def output(self, pixels: Tensor, exact: bool) -> Any:
        """One call of the model. Unless `exact`, a faster copy may stand in for it."""
        inputs = self.model.preprocess(pixels.to(self._device))
        if not exact:
            return (self._faster or self._untouched)(inputs)
        with full_float32():
            return self._untouched(inputs)

    def read(self, pixels: Tensor, output: Any) -> Reply:
        if not isinstance(output, Answers):
            return super().read(pixels, output)
        rows = [row for row, answer in enumerate(output.replies) if answer is not None]
        part = rows and super().read(pixels[rows], [output.replies[row] for row in rows])
        reply = Reply.blank(pixels, self.width)
        if part:
            reply.fill(torch.tensor(rows, device=pixels.device), part)
        return reply

    def learned(self) -> dict[str, Any]:
        """What the answers have shown, for the same victim in another process."""
        return {field.name: getattr(self, field.name) for field in fields(Reader)}

    def _laid_out(self, inputs: Tensor) -> Tensor:
        fast = self._channels_last and inputs.dim() == 4
        layout = torch.channels_last if fast else torch.contiguous_format
        dtype = self._dtype if inputs.is_floating_point() else inputs.dtype
        # A copy, since models may normalise in place.
        return inputs.to(dtype, copy=True, memory_format=layout)

    def _untouched(self, inputs: Tensor) -> Any:
        try:
            with torch.no_grad(), evaluating(self._modules):
                return self.model.function(self._laid_out(inputs))
        except RuntimeError as error:
            # Faster convolutions, but `view` in a model rejects it.
            self._channels_last &= isinstance(error, torch.OutOfMemoryError)
            raise
