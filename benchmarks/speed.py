"""feint's speed as a ratio to its rivals', through the API and through the command.

Run it with the Python of an environment that also has benchmarks/peers.txt.
"""

import argparse
import math
import sys
import time

import rivals
from cases import RUNS
from workloads import LARGE, MANY, SMALL, Workload, spawn

WEIGHTS = RUNS / "difattack-resnet.safetensors"
BUDGETS = {SMALL: 1000, MANY: 24, LARGE: 48}


def rate(rival, work, size, count, *settings):
    start = time.time()
    return rival(work, size, count, *settings) / (time.time() - start)


def best_size(rival, work, *settings):
    """The rival's fastest batch size, in a short trial."""
    sizes = {SMALL: [8], MANY: [16, 32, 64, 128], LARGE: [1, 4, 16]}[work]
    rate(rival, work, 2, 2, *settings)
    return max(
        sizes, key=lambda size: rate(rival, work, size, max(size, sizes[-1] // 2), *settings)
    )


def start_up(work):
    """What a script of the rival's spends on imports and on loading the same model."""
    script = f"import torchattacks, feint; feint.load({work.spec.victims[0]!r})"
    start = time.time()
    spawn("-c", script)
    return time.time() - start


def compare(title, work, contenders, options, amount):
    """`contenders` are (rival, settings for its trial, its settings). The fastest one counts."""
    measured = []
    for rival, trial, settings in contenders:
        size, start = best_size(rival, work, *trial), time.time()
        done = rival(work, size, None, *settings)
        measured.append((done / (time.time() - start), rival.__name__, size))
    theirs, name, size = max(measured)
    Workload(work.case, 2).api(**options | {"queries": 2})  # Imports are not the API's time.
    api, command = work.api(**options), work.command(**options)
    as_script = amount(command) / theirs + start_up(work)
    print(
        f"{title} | {work} | {amount(api) / api.seconds:.4g} | {theirs:.4g} ({name}, {size}) | "
        f"{amount(api) / api.seconds / theirs:.2f} | {as_script / command.seconds:.2f}",
        flush=True,
    )


def square(work):
    peers = rivals.torchattacks_square, rivals.art_square
    contenders = [(peer, [4], [BUDGETS[work]]) for peer in peers]
    options = {"attack": "square", "queries": BUDGETS[work]}
    compare("square", work, contenders, options, lambda timed: timed.queries)


def transfer(work, names=("mi-fgsm", "dim", "tim")):
    for name in names:
        options = {"attack": name, "surrogate": work.spec.victims}
        contenders = [(rivals.torchattacks_transfer, [name], [name])]
        compare(name, work, contenders, options, lambda _: work.count)


def cdam(work):
    steps = 10 if work is SMALL else 1
    options = {"attack": f"cdam:steps={steps}", "surrogate": work.spec.victims}
    compare("cdam", work, [(rivals.plain_cdam, [1], [steps])], options, lambda _: work.count)


def difattack(work):
    contenders = [(rivals.published_difattack, [WEIGHTS, 0], [WEIGHTS, BUDGETS[work]])]
    options = {"attack": f"difattack:weights={WEIGHTS}", "queries": BUDGETS[work]}
    compare("difattack", work, contenders, options, lambda timed: timed.queries)


def auto(work):
    options, needed = {"surrogate": work.spec.surrogates}, math.ceil(0.99 * work.count)
    like = LARGE if work.case == "IN-U" else MANY
    theirs = rivals.square_to_success(work, best_size(rivals.torchattacks_square, like, 4), 0.99)
    Workload(work.case, 2).api(**options, queries=2, effort=0.1)
    api, command = (
        [*timed.successes, *[math.inf] * needed][needed - 1]
        for timed in (work.api(**options), work.command(**options))
    )
    print(
        f"auto to 99% | {work.case}, {work.count} | {api:.1f} s | {theirs:.1f} s | "
        f"{theirs / api:.2f} | {(theirs + start_up(work)) / command:.2f}",
        flush=True,
    )


def main():
    rows = {row.__name__: row for row in (square, transfer, cdam, difattack, auto)}
    sizes = {"small": SMALL, "many": MANY, "large": LARGE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    given = parser.parse_args()
    cases = {"many": Workload("C10-T-resnet", 100), "large": Workload("IN-U", 30)}
    print("work | images | feint | rival | ratio, API | ratio, command", file=sys.stderr)
    for row in given.rows:
        for size in given.sizes:
            if work := (cases if row == "auto" else sizes).get(size):
                rows[row](work)


if __name__ == "__main__":
    main()
