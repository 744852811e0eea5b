"""Run attacks on benchmark cases, and print a line of figures for each. Runs resume."""

import argparse
import itertools
import re
import statistics
from pathlib import Path

import torch
from cases import QUERY, RUNS, TRAINING, TRANSFER, Case

import feint
from feint.audit.options import Inputs
from feint.models.loading import load
from feint.models.victim import Victim


def limit_for(case: Case, skip: int, wanted: int) -> int:
    """How many images to read so that `wanted` of them are attacked."""
    device = torch.device("cpu")
    victim = Victim(load(case.victims[0], device), device)
    items = Inputs(**case.data.options).read(case.data.path).items[skip:]
    usable = (
        place
        for place, item in enumerate(items, 1)
        if case.target != item.label == victim(item.pixels(victim.model.size, 3)[None] / 255).label
    )
    return next(itertools.islice(usable, wanted - 1, None))


def difattack_weights(name: str) -> Path:
    images, surrogates, eps, minutes = TRAINING[name]
    out = RUNS / f"difattack-{name}.safetensors"
    feint.train("difattack", images, surrogate=surrogates, eps=eps, minutes=minutes, out=out)
    return out


def cut_short(text: str, top: int) -> feint.Model:
    """The victim, answering with only its `top` probabilities, or for 1 with only its label."""
    victim = Victim(load(text, torch.device("cpu")), torch.device("cpu"))

    def answer(pixels: torch.Tensor) -> object:
        logits = victim.output(pixels, exact=False)
        return logits.argmax(1) if top == 1 else logits.softmax(1).topk(top)

    classes, size = victim.model.classes, victim.model.size
    return feint.Model(answer, f"top {top}", classes, size, identity=text)


def run_case(name: str, attack: str, tune: bool, images: int | None, changes: dict) -> feint.Run:
    case = (QUERY | TRANSFER)[name]
    skip, images = 0 if tune else case.data.half, images or case.images
    title = " ".join([attack, str(images), *(f"{k}={v}" for k, v in changes.items())])
    if attack.startswith("difattack"):
        attack += f"{',' if ':' in attack else ':'}weights={difattack_weights(case.weights)}"
    options = {
        "out": RUNS / ("tune" if tune else "report") / name / re.sub(r"[^\w.=]+", "-", title),
        "attack": attack,
        "surrogate": case.surrogates,
        "eps": case.eps,
        "target": case.target,
        "skip": skip,
        "limit": limit_for(case, skip, images),
        **case.data.options,
        **changes,
    }
    if top := int(options.pop("top", 0)):
        return feint.attack(cut_short(case.victims[0], top), case.data.path, **options)
    if name in TRANSFER:
        return feint.transfer(case.data.path, victim=case.victims, ensemble="also", **options)
    return feint.attack(case.victims[0], case.data.path, **options)


def query_line(run: feint.Run) -> str:
    (f,) = run.summary
    low, high = f.success_interval
    queries = [row.queries for row in run.rows if row.status in ("fooled", "resisted")]
    margin = 1.96 * statistics.stdev(queries) / len(queries) ** 0.5
    return (
        f"{f.fooled}/{len(queries)} ({low:.0%}-{high:.0%}) | {f.mean_queries:.1f} ± {margin:.1f} | "
        f"median {statistics.median(queries):g} | {f.mean_surrogate_passes:.0f} passes | "
        f"{f.mean_seconds:.2f} s"
    )


def transfer_lines(run: feint.Run) -> list[str]:
    lines = []
    for surrogate in run.manifest["settings"]["surrogate_sets"]:
        found = [f for f in run.summary if f.surrogate == surrogate]
        cells = " | ".join(f"{f.fooled}/{f.fooled + f.resisted}" for f in found)
        lines.append(
            f"{surrogate.rpartition(':')[2]} | {cells} | "
            f"mean {statistics.fmean(f.success_rate for f in found):.1%} | "
            f"{found[0].mean_surrogate_passes:.0f} passes | {found[0].mean_seconds:.2f} s"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=QUERY | TRANSFER)
    parser.add_argument("--attack", nargs="+", default=["auto"])
    parser.add_argument("--images", type=int, help="fewer or more than the case's own")
    parser.add_argument("--tune", action="store_true", help="use the first half of the images")
    parser.add_argument("--set", nargs="+", default=[], metavar="OPTION=VALUE")
    given = parser.parse_args()
    changes = dict(pair.split("=", 1) for pair in given.set)
    for name, attack in itertools.product(given.cases, given.attack):
        run = run_case(name, attack, given.tune, given.images, changes)
        for line in transfer_lines(run) if name in TRANSFER else [query_line(run)]:
            print(" | ".join([name, " ".join([attack, *given.set]), line]), flush=True)


if __name__ == "__main__":
    main()
