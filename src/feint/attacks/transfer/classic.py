"""Transfer attacks that are the momentum loop with other defaults."""

from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import Task
from feint.attacks.transfer.admix import SIM
from feint.attacks.transfer.loop import MIFGSM
from feint.core.rows import is_large


class IFGSM(MIFGSM):
    """Iterative FGSM, without momentum (Kurakin et al., 2017). One pass a step."""

    momentum: float = Field(default=0.0, ge=0)


class FGSM(IFGSM):
    """One step of the whole radius (Goodfellow et al., ICLR 2015). One pass."""

    steps: PositiveInt = 1


class PGD(IFGSM):
    """I-FGSM from a random start, with steps that can cross the ball (Madry et al., ICLR 2018)."""

    random_start: bool = True

    def default_step(self, task: Task) -> float:
        return 2.5 / self.steps


class NIFGSM(MIFGSM):
    """MI-FGSM with each gradient taken a step ahead (Lin et al., ICLR 2020). One pass a step."""

    nesterov: bool = True


class DIM(MIFGSM):
    """MI-FGSM on randomly resized and padded inputs (Xie et al., CVPR 2019). One pass a step."""

    diversity: float = Field(default=0.5, ge=0, le=1)


class TIM(MIFGSM):
    """MI-FGSM with a blurred gradient (Dong et al., CVPR 2019). One pass a step.

    The kernel is the authors', for 299 px. At 32 px use 5 or less.
    """

    kernel: PositiveInt = 15


class TransferStart(SIM):
    """The first stage of DifAttack++: Nesterov steps with SIM, DIM and TIM.

    Departures: surrogates are fused by logits where the original sums their losses, DIM is
    feint's one form, and its 15 px kernel at 224 px is scaled to the image.
    """

    nesterov: bool = True
    diversity: float = Field(default=0.5, ge=0, le=1)

    def default_step(self, task: Task) -> float:
        return 1 / 6 if is_large(task.clean) else 1 / 4  # 2/255, at the paper's radii.

    def craft(self, task: Task) -> Tensor:
        kernel = 2 * (7 * min(task.clean.shape[2:]) // 224) + 1
        return SIM.craft(self.model_copy(update={"kernel": kernel}), task)
