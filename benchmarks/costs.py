"""What every attack and defence costs, feint's own share of the time, and how a run scales."""

import argparse
import time
from unittest import mock

from cases import RUNS
from workloads import LARGE, MANY, SMALL, Workload

import feint
from feint.models.victim import Victim

SOME = Workload("C10-U-resnet", 64)
FILES = {"difattack": "difattack-resnet", "cg-attack": "cg-attack-resnet", "nrp": "nrp-resnet"}
ALONE = ("square", "nes", "signhunter", "nattack", "simba", "rays", "adba", "hopskipjump")


def named(name):
    return f"{name}:weights={RUNS / FILES[name]}.safetensors" if name in FILES else name


def with_model_time(work, **options):
    """The run, and the seconds of it that went into the victim and into copying it."""
    spent, output = [], Victim.output

    def timed(*arguments, **more):
        start = time.perf_counter()
        result = output(*arguments, **more)
        spent.append(time.perf_counter() - start)
        return result

    with mock.patch.object(Victim, "output", timed):
        return work.api(**options), sum(spent)


def attacks():
    for entry in feint.list():
        slow = entry.kind == "transfer" or entry.name == "bases"
        options = {"attack": named(entry.name), "queries": 8 if slow else 64}
        if entry.name not in (*ALONE, *FILES):
            options["surrogate"] = SOME.spec.surrogates[: 1 if slow else 3]
        work = SMALL if slow else SOME
        timed = work.api(**options)
        passes = sum(row.surrogate_passes for row in timed.run.rows)
        print(
            f"{entry.name} | {work.count / timed.seconds:.3g} images/s | "
            f"{timed.queries / timed.seconds:.0f} queries/s | "
            f"{passes / timed.seconds:.0f} passes/s",
            flush=True,
        )


def defences():
    import torch

    from feint.defences.registry import parse

    for entry in feint.list("defences"):
        defence, images = parse(named(entry.name)), SOME.images[: 2 if "diff" in entry.name else 64]
        defence.check(images.shape[1:])
        logits, start, count = SOME.plain(images).detach(), time.time(), 0
        while time.time() < start + 1:
            with torch.no_grad():
                defence.pixels(images, torch.Generator())
                defence.scores(logits)
            count += len(images)
        print(f"{entry.name} | {1000 * (time.time() - start) / count:.3g} ms an image", flush=True)


def share():
    for name in ALONE:
        cells = []
        for work, budget in ((SMALL, 300), (Workload(MANY.case, 256), 50), (LARGE, 16)):
            timed, model = with_model_time(work, attack=name, queries=budget)
            cells.append(f"{work}: {timed.seconds / model - 1:.0%}")
        print(" | ".join([name, *cells]), flush=True)


def scale():
    for options in ({"attack": "square", "queries": 20}, {"surrogate": MANY.spec.surrogates}):
        few, many = (Workload(MANY.case, count).command(**options) for count in (100, 1000))
        print(
            f"{options.get('attack', 'auto')}, 100 and 1,000 images | {few.seconds:.1f} s, "
            f"{many.seconds:.1f} s | {few.megabytes:.0f} MB, {many.megabytes:.0f} MB",
            flush=True,
        )
    print(f"defaults at 224 px | {LARGE.command().megabytes:.0f} MB")


def main():
    parts = {part.__name__: part for part in (attacks, defences, share, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    Workload(SMALL.case, 8).api(attack="square", queries=300)  # Imports are not the API's time.
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
