"""`feint.attack` and `feint.transfer`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from feint.attacks.auto import Auto
from feint.attacks.base import TransferAttack
from feint.attacks.registry import parse
from feint.audit.options import (
    Options,
    choose_device,
    listed,
    load_all,
    own_torch_state,
    with_classes,
)
from feint.audit.plan import Job, Pictures, Plan
from feint.audit.run import Run
from feint.audit.runner import execute
from feint.audit.surrogates import default_surrogates, read_surrogate_data
from feint.core.errors import Refusal, validated
from feint.core.rows import is_large
from feint.core.threat import Threat
from feint.data.reading import with_column
from feint.models.model import ModelLike
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim

Ensemble = Literal["no", "also", "only"]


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
    return _audit([model], images, labels, out, validated(Options, options, "attack"), None)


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
    settings = validated(Options, options | {"queries": 1}, "transfer")
    if ensemble not in ("no", "also", "only"):
        raise Refusal(f"--ensemble takes no, also or only, not '{ensemble}'")
    if not listed(victim):
        raise Refusal("transfer needs at least one --victim")
    return _audit(listed(victim), images, labels, out, settings, ensemble)


@own_torch_state()
def _audit(
    victims: list[ModelLike],
    images: Any,
    labels: Any,
    out: str | Path | None,
    options: Options,
    ensemble: Ensemble | None,
) -> Run:
    """`ensemble` is None for a query run."""
    threat, device = Threat.parse(options.eps, options.norm), choose_device(options.device)
    attacks = {name: parse(name) for name in options.attack}
    if not attacks:
        raise Refusal("no attack was named: leave the option out to use auto")
    for name, method in attacks.items():
        if ensemble and not isinstance(method, TransferAttack | Auto):
            raise Refusal(f"{name} searches by querying the victim: run it with `feint attack`")

    whole = options.read(images, labels)
    if not isinstance(options.target, str) and getattr(
        options.target, "ndim", isinstance(options.target, Sequence)
    ):
        whole = with_column(whole, "target", options.target)
        options = options.model_copy(update={"target": None})
    chosen = whole.cut(options.skip, options.limit)
    models = [with_classes(model, options.classes) for model in load_all(victims, device)]
    pictures = Pictures(whole, chosen, *options.geometry(models, chosen))

    data = options.surrogate_data
    held = load_all([model for model in options.surrogate if model != "none"], device)
    automatic = {name for name, method in attacks.items() if isinstance(method, Auto)}
    if automatic and not options.surrogate and (is_large(pictures.shape) or data is not None):
        held = default_surrogates(models, device)
    if not held and (ensemble or data is not None):
        raise Refusal(f"{'transfer' if ensemble else '--surrogate-data'} needs a --surrogate")
    surrogates = [Surrogate(model, pictures.shape, device) for model in held]
    jobs = [
        Job(name, method, members if options.surrogate or name in automatic else [], title)
        for name, method in attacks.items()
        for title, members in _surrogate_sets(surrogates, ensemble).items()
    ]
    if data is not None:
        data = read_surrogate_data(data, options, pictures)
    command = "transfer" if ensemble else "attack"
    plan = Plan(
        command,
        options,
        threat,
        device,
        pictures,
        [Victim(m, device) for m in models],
        held,
        jobs,
        data,
    )
    return execute(plan, Path(tempfile.mkdtemp(prefix="feint-") if out is None else out))


def _surrogate_sets(
    surrogates: list[Surrogate], ensemble: Ensemble | None
) -> dict[str | None, list[Surrogate]]:
    if ensemble is None:
        return {None: surrogates}
    alone: dict[str | None, list[Surrogate]] = {one.name: [one] for one in surrogates}
    if ensemble == "no" or len(surrogates) == 1:
        return alone
    return (alone if ensemble == "also" else {}) | {"ensemble": surrogates}
