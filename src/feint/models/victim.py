"""The model under audit: called as it is, left as found, and its answers put in one form."""

from typing import Any

import torch
from torch import Tensor, nn

from feint.core.errors import Refusal
from feint.core.reply import Feedback, Reply
from feint.models.model import Model, are_probabilities, evaluating

_UNKNOWN_GAP = 1.0
"""How far below the lowest known log-probability the unknown ones are put."""
_UNDERFLOW = -104.0
"""The logarithm of the smallest float32: where the rivals of a certain answer must lie."""


class Victim:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.name = model.name
        self.names = model.names
        self.count = len(self.names) if self.names else None
        """The number of classes, once declared or seen. Bare labels do not show it."""
        if isinstance(model.classes, int):
            self.count = model.classes
        self.feedback: Feedback | None = None
        """What its first answer held."""
        self.width = 0
        """How many scores its answers have."""
        self._modules = model.modules()
        weights = (
            w for part in self._modules for w in (*part.parameters(False), *part.buffers(False))
        )
        self._device = next((weight.device for weight in weights), device)
        parameters = model.function.parameters() if isinstance(model.function, nn.Module) else ()
        self._dtype = next((p.dtype for p in parameters if p.is_floating_point()), torch.float32)
        self._channels_last = isinstance(model.function, nn.Module) and any(
            isinstance(part, nn.Conv2d) for part in self._modules
        )

    def __call__(self, pixels: Tensor) -> Reply:
        """One call of the model. A row whose scores are not numbers is left unanswered."""
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        inputs = self.model.preprocess(pixels.to(self._device))
        # A copy, since models may normalise in place.
        inputs = inputs.to(self._dtype, copy=True).contiguous(memory_format=layout)
        try:
            with torch.no_grad(), evaluating(self._modules):
                output = self.model.function(inputs)
        except RuntimeError:
            self._channels_last = False  # Faster convolutions, but `view` in a model rejects it.
            raise
        values = self._dense(getattr(output, "logits", output)).to(pixels.device)
        if values.dim() not in (1, 2) or len(values) != len(pixels):
            raise Refusal(
                f"{self.name} returned shape {list(values.shape)} for {len(pixels)} images: "
                "it must return [N, classes] scores or [N] integer labels"
            )
        if values[0].numel() > 1:
            return self._scores(pixels, values)
        if values.is_floating_point():
            raise Refusal(
                f"{self.name} returned one number for each image, which could be a logit or a "
                "probability: return a column for each class, such as torch.cat([1 - p, p], 1), "
                "or integer labels"
            )
        self.feedback = self.feedback or "label"
        labels, nothing = values.flatten().long(), pixels.new_empty(len(pixels), 0)
        return Reply(pixels, labels >= 0, labels, nothing, nothing.bool())

    def _dense(self, output: Any) -> Tensor:
        """A tensor, in which the classes that a top-k answer leaves out are -inf."""
        if not hasattr(output, "indices") or isinstance(output, Tensor):
            return torch.as_tensor(output)
        if self.count is None:
            raise Refusal(
                f"{self.name} returns its top k, which does not show how many classes it has: "
                "give them with --classes, or feint.Model(function, classes=...)"
            )
        values, indices = output.values, output.indices
        if (values >= 0).all() and (values.sum(1) <= 1.001).all():
            values = values.log()
        return values.new_full((len(values), self.count), -torch.inf).scatter(1, indices, values)

    def _scores(self, pixels: Tensor, values: Tensor) -> Reply:
        if self.count not in (None, values.shape[1]):
            raise Refusal(
                f"{self.name} returned {values.shape[1]} scores but has {self.count} classes: "
                "give one class name for each score"
            )
        self.count = self.width = values.shape[1]
        label, values = values.argmax(1), values.float()
        probabilities = are_probabilities(values)[:, None]
        scores = torch.where(probabilities, values.log(), values)
        known = scores.isfinite()
        answered = known.any(1) & (scores < torch.inf).all(1)
        alone = known.sum(1, True) == 1
        if self.feedback is None and answered.any():
            one_hot = (alone & (scores.amax(1, True) == 0))[answered].all()
            partial = (values[answered] == -torch.inf).any()
            self.feedback = "label" if one_hot else "top-k" if partial else "scores"
        unknown = scores.where(known, torch.inf).amin(1, True) - _UNKNOWN_GAP
        unknown = torch.where(alone, unknown.clamp(max=_UNDERFLOW), unknown)
        scores = scores.where(known, unknown).where(answered[:, None], 0)
        return Reply(pixels, answered, label, scores, known)
