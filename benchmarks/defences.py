"""Attack the CIFAR-10 ResNet behind each defence, and print a Markdown table. Runs resume."""

import argparse

from cases import RUNS, TRAINING
from run import run_case

import feint
from feint.audit.summary import wilson

PLAIN = ("bit-depth", "jpeg", "resize-pad", "noise", "aaa")
ROWS = [
    "none",
    "robust",
    *(f"{name}/through" for name in PLAIN),
    *(f"{name}/afterwards" for name in (*PLAIN, "untrained-nrp", "nrp", "diffpure")),
]


def purifier(name: str, recipe: str, **length: float) -> str:
    images, surrogates, *_ = TRAINING["resnet"]
    out = RUNS / f"{name}-resnet.safetensors"
    feint.train(recipe, images, surrogate=surrogates, eps="16/255", out=out, **length)
    return f"nrp:weights={out}"


def defence(name: str) -> str:
    match name:
        case "nrp":
            return purifier(name, "nrp", minutes=15)
        case "untrained-nrp":
            return purifier(name, "nrp:learning_rate=1e-30", epochs=1e-6)
        case "diffpure":
            return "diffpure:steps=10"
    return name


def share(count: int, total: int) -> str:
    low, high = wilson(count, total)
    return f"{count}/{total} ({100 * low:.0f}–{100 * high:.0f}%)"


def line(row: str, attacks: list[str], tune: bool) -> str:
    name, _, mode = row.partition("/")
    changes = {"queries": 1000}
    if mode:
        changes |= {"defence": defence(name), "defence_mode": mode}
    case, images = "C10-U-robust" if name == "robust" else "C10-U-resnet", 50
    images = 16 if name == "diffpure" else images
    figures = [run_case(case, attack, tune, images, changes).summary[0] for attack in attacks]
    first = figures[0]
    right = first.fooled + first.resisted + first.skipped
    cells = [
        share(f.fooled, f.fooled + f.resisted)
        + ("" if mode == "afterwards" else f", {f.mean_queries:.1f}")
        + (f", {f.error} errors" if f.error else "")
        for f in figures
    ]
    return f"| {' | '.join([name, mode, share(right, right + first.clean_error), *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--attack", nargs="+", default=["auto", "square", "difattack"])
    parser.add_argument("--tune", action="store_true", help="use the first half of the images")
    given = parser.parse_args()
    print(f"| defence | mode | clean accuracy | {' | '.join(given.attack)} |")
    print("|---" * (3 + len(given.attack)) + "|")
    for row in given.rows:
        print(line(row, given.attack, given.tune), flush=True)


if __name__ == "__main__":
    main()
