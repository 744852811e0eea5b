"""Square against torchattacks' and HopSkipJump against Foolbox's, under one outside counter.

Run it with the Python of an environment that also has benchmarks/peers.txt.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile

import foolbox
import torch
import torchattacks
from cases import QUERY
from scipy.stats import binomtest

import feint
from feint.audit.options import Inputs
from feint.models.loading import load

CASE = QUERY["C10-U-resnet"]
RADII = {"linf": 8 / 255, "l2": 0.5}


class Finished(BaseException):
    """Stops a peer, which would otherwise go on after a success or past the budget."""


class Counter(torch.nn.Module):
    """The victim for one image. It counts every other image until one fools it within eps."""

    def __init__(self, model, clean, label, norm, budget, stops):
        super().__init__()
        self.model, self.clean, self.label = model, clean, label
        self.norm, self.budget, self.stops = norm, budget, stops
        self.queries, self.fooled = 0, False

    @torch.no_grad()
    def forward(self, pixels):
        logits = self.model(pixels)
        for image, scores in zip(pixels, logits, strict=True):
            distance = (image - self.clean).norm(torch.inf if self.norm == "linf" else 2)
            if distance > 0 and not self.fooled and self.queries < self.budget:
                self.queries += 1
                inside = distance <= RADII[self.norm] + 1e-6
                self.fooled = bool(inside and scores.argmax() != self.label)
        if self.stops and (self.fooled or self.queries == self.budget):
            raise Finished
        return logits


def ours(attack, counter, seed):
    with tempfile.TemporaryDirectory() as out:
        options = {"eps": RADII[counter.norm], "norm": counter.norm, "queries": counter.budget}
        victim = feint.Model(lambda pixels: counter(pixels), identity="counted")
        feint.attack(victim, counter.clean, attack=attack, seed=seed, out=out, **options)


def theirs(attack, counter, seed):
    torch.manual_seed(seed)
    labels, eps = torch.tensor([counter.label]), RADII[counter.norm]
    with contextlib.suppress(Finished):
        if attack == "square":
            # feint's first patch size, on the paper's schedule for 10,000 queries.
            norm = counter.norm.capitalize()
            peer = torchattacks.Square(counter, norm, eps, 10_000, p_init=0.1, seed=seed)
            peer(counter.clean, labels)
        else:
            peer = foolbox.attacks.HopSkipJumpAttack(constraint=counter.norm)
            peer.run(foolbox.PyTorchModel(counter.eval(), (0, 1), "cpu"), counter.clean, labels)


def mean_of(values):
    margin = 1.96 * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.fmean(values):.0f} ± {margin:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("attack", choices=["square", "hopskipjump"])
    parser.add_argument("--norm", choices=RADII, default="linf")
    parser.add_argument("--images", type=int, default=50)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--tune", action="store_true", help="use the first half of the images")
    given = parser.parse_args()

    model = load(CASE.victims[0], torch.device("cpu")).function
    items = Inputs().read(CASE.data.path).items[0 if given.tune else CASE.data.half :]
    pairs = ((item.pixels(None, 3)[None] / 255, item.label) for item in items)
    right = ((image, label) for image, label in pairs if model(image).argmax() == label)
    chosen = list(itertools.islice(right, given.images))

    spent = []
    for title, method in (("feint", ours), ("peer", theirs)):
        counters = [
            Counter(model, *pair, given.norm, given.queries, method is theirs) for pair in chosen
        ]
        for seed, counter in enumerate(counters):
            method(given.attack, counter, seed)
        fooled = sum(counter.fooled for counter in counters)
        low, high = binomtest(fooled, len(counters)).proportion_ci(method="wilson")
        spent.append([counter.queries for counter in counters])
        print(
            f"{given.attack} {given.norm} | {title} | {fooled}/{len(counters)} "
            f"({low:.0%}-{high:.0%}) | {mean_of(spent[-1])}",
            flush=True,
        )
    print(
        f"feint minus peer, image by image: {mean_of([a - b for a, b in zip(*spent, strict=True)])}"
    )


if __name__ == "__main__":
    main()
