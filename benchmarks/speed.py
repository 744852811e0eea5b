"""feint's speed as a ratio to its rivals', through the API and through the command.

Run it with the Python of an environment that also has benchmarks/peers.txt.
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
import timeit
from operator import attrgetter

import rivals
import torch
from cases import RUNS
from workloads import DEVICE, GPU, LARGE, MANY, SMALL, Workload, spawn

WEIGHTS = RUNS / "difattack-resnet.safetensors"
BUDGETS = {SMALL: 1000, MANY: 1000, LARGE: 500} if GPU else {SMALL: 1000, MANY: 24, LARGE: 48}
SIZES = (
    {SMALL: [8], MANY: [250, 1000], LARGE: [32, 128]}
    if GPU
    else {SMALL: [8], MANY: [16, 32, 64, 128], LARGE: [1, 4, 16]}
)


def warm(measure):
    """A GPU's libraries take longer to plan for a new batch size than to run it."""
    if GPU:
        measure()
    return measure()


def typical(work, measure, key=None):
    """A run on 8 images is short enough for chance to matter, so the middle of five counts."""
    return sorted((measure() for _ in range(5)), key=key)[2] if work is SMALL else warm(measure)


def rate(rival, work, size, count, *settings):
    start = time.time()
    done = rival(work, size, count, *settings)
    if GPU:
        torch.cuda.synchronize()
    return done / (time.time() - start)


def best_size(rival, work, *settings):
    """The rival's best rate in a short trial, and the batch size that gave it."""
    rate(rival, work, 2, 2, *settings)
    least = SIZES[work][-1] // 2
    return max(
        (warm(functools.partial(rate, rival, work, size, max(size, least), *settings)), size)
        for size in SIZES[work]
    )


@functools.cache
def start_up(victim):
    """What a script of the rival's spends on imports and on loading the same model."""
    script = f"import torchattacks, feint; feint.load({victim!r}, device='{DEVICE}')"
    return statistics.median(timeit.repeat(lambda: spawn("-c", script), number=1, repeat=3))


def compare(title, work, contenders, options, amount):
    """`contenders` are (rival, settings for its trial, its settings). The fastest one counts."""
    trials = [best_size(rival, work, *trial) for rival, trial, _ in contenders]
    theirs, name, size = max(
        (
            typical(work, functools.partial(rate, rival, work, size, None, *rest)),
            rival.__name__,
            size,
        )
        for (rival, _, rest), (pace, size) in zip(contenders, trials, strict=True)
        if pace >= max(trials)[0] / 2
    )
    Workload(work.case, 2).api(**options | {"queries": 2})  # Imports are not the API's time.
    api = typical(work, lambda: work.api(**options), attrgetter("seconds"))
    ours = amount(api) / api.seconds
    yield f"{title} | {work} | {ours:.4g} | {theirs:.4g} ({name}, {size})"
    yield f"{amount(api) / api.attacking / theirs:.2f} | {ours / theirs:.2f}"
    command = typical(work, lambda: work.command(**options), attrgetter("seconds"))
    yield f"{(amount(command) / theirs + start_up(work.spec.victims[0])) / command.seconds:.2f}"


def square(work):
    peers = rivals.torchattacks_square, rivals.art_square
    contenders = [(peer, [4], [BUDGETS[work]]) for peer in peers]
    options = {"attack": "square", "queries": BUDGETS[work]}
    yield compare("square", work, contenders, options, lambda timed: timed.queries)


def transfer(work, names=("mi-fgsm", "dim", "tim")):
    for name in names:
        options = {"attack": name, "surrogate": work.spec.victims}
        contenders = [(rivals.torchattacks_transfer, [name], [name])]
        yield compare(name, work, contenders, options, lambda _: work.count)


def cdam(work):
    steps = 10 if GPU or work is SMALL else 1
    options = {"attack": f"cdam:steps={steps}", "surrogate": work.spec.victims}
    yield compare("cdam", work, [(rivals.plain_cdam, [1], [steps])], options, lambda _: work.count)


def difattack(work):
    contenders = [(rivals.published_difattack, [WEIGHTS, 0], [WEIGHTS, BUDGETS[work]])]
    options = {"attack": f"difattack:weights={WEIGHTS}", "queries": BUDGETS[work]}
    yield compare("difattack", work, contenders, options, lambda timed: timed.queries)


def auto(work):
    yield to_success(work)


def to_success(work):
    options, needed = {"surrogate": work.spec.surrogates}, math.ceil(0.99 * work.count)
    _, size = best_size(rivals.torchattacks_square, LARGE if work.case == "IN-U" else MANY, 4)
    theirs = warm(lambda: rivals.square_to_success(work, size, 0.99))
    Workload(work.case, 2).api(**options, queries=2, effort=0.1)

    def reached(timed):
        return [*timed.successes, *[math.inf] * needed][needed - 1]

    api = reached(warm(lambda: work.api(**options)))
    yield f"auto to 99% | {work} | {api:.1f} s | {theirs:.1f} s"
    yield f" | {theirs / api:.2f}"
    yield f"{(theirs + start_up(work.spec.victims[0])) / reached(work.command(**options)):.2f}"


def main():
    rows = {row.__name__: row for row in (square, transfer, cdam, difattack, auto)}
    sizes = {"small": SMALL, "many": MANY, "large": LARGE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--api-only", action="store_true")
    given = parser.parse_args()
    cases = {"many": Workload("C10-T-resnet", 100), "large": Workload("IN-U", 30)}
    print("work | images | feint | rival | attack alone | API | command", file=sys.stderr)
    for row in given.rows:
        for size in given.sizes:
            if work := (cases if row == "auto" else sizes).get(size):
                for cells in rows[row](work):
                    print(*itertools.islice(cells, 3 - given.api_only), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
