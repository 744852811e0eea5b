"""`feint.attack` and `feint.transfer`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feint.audit.execution import execute
from feint.audit.options import listed, own_torch_state
from feint.audit.request import Ensemble, Request
from feint.audit.run import Run
from feint.core.errors import Refusal
from feint.models.model import ModelLike


def attack(
    model: ModelLike,
    images: Any,
    labels: Any = None,
    *,
    out: str | Path | None = None,
    **options: Any,
) -> Run:
    """Attack `model` by querying it, and write the evidence to the folder `out`.

    `model` is a module or function from [N, C, H, W] pixels in [0, 1] to scores or labels, a
    `feint.Model`, or text such as "timm:resnet18". `images` is a path, a tensor, an array or a
    dataset. Without labels, the model's clean answers are the labels. The options are those of
    `feint attack`, with underscores: `attack`, `surrogate`, `eps`, `queries`, `target` and so on.

    The same call resumes an unfinished run. Without `out`, a new temporary folder is used.
    """
    return _audit(Request([model], images, labels, options), out)


def transfer(
    images: Any,
    labels: Any = None,
    *,
    victim: ModelLike | Sequence[ModelLike],
    ensemble: Ensemble = "no",
    out: str | Path | None = None,
    **options: Any,
) -> Run:
    """Craft examples on each `surrogate`, and try each of them once on every `victim`.

    `ensemble` says whether the surrogates are "also", or "only", used together. The other
    arguments are those of `feint.attack`.
    """
    if ensemble not in ("no", "also", "only"):
        raise Refusal(f"--ensemble takes no, also or only, not '{ensemble}'")
    if not listed(victim):
        raise Refusal("transfer needs at least one --victim")
    return _audit(Request(listed(victim), images, labels, options | {"queries": 1}, ensemble), out)


@own_torch_state()
def _audit(request: Request, out: str | Path | None) -> Run:
    plan = request.plan()
    return execute(request, plan, Path(tempfile.mkdtemp(prefix="feint-") if out is None else out))
