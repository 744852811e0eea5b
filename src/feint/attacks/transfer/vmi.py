"""VMI-FGSM: momentum steps, corrected by the gradients of a neighbourhood."""

from collections.abc import Callable

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import Task
from feint.attacks.transfer.loop import MIFGSM, Copies
from feint.core.draws import Draws


class VMIFGSM(MIFGSM):
    """MI-FGSM with variance tuning (Wang and He, CVPR 2021). 21 passes a step, and 1 for the last.

    Each gradient is corrected by how far the last step's differed from the mean over `neighbours`
    random points within `beta` radii of it. The last step's neighbours, which the original
    computes and never uses, are skipped. For L2 the noise has `beta` radii spread evenly.
    """

    neighbours: PositiveInt = 20
    beta: float = Field(default=1.5, ge=0)

    def copies(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        reach = self.beta * task.threat.per_value(z)
        for index in range(self.neighbours):
            yield 1 / self.neighbours, z + reach * draws.at(index).signed(*z.shape[1:])

    def estimator(self, task: Task) -> Callable[[Tensor, int], Tensor]:
        plain = MIFGSM(**self.model_dump(include=set(MIFGSM.model_fields)))
        variance = torch.zeros_like(task.clean)

        def estimate(z: Tensor, t: int) -> Tensor:
            nonlocal variance
            here = plain.gradient(z, task, task.draws.at(t))
            tuned = here + variance
            if t + 1 < self.steps:
                variance = self.gradient(z, task, task.draws.at(t)) - here
            return tuned

        return estimate
