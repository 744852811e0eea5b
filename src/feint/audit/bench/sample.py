"""Which images a table attacks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from feint.audit.bench.suite import Table
from feint.audit.options import Options
from feint.core.classes import Classes
from feint.core.console import note
from feint.core.draws import key_of
from feint.core.errors import Refusal
from feint.data.images import ImageSet, Item, Label

_FEWEST_SCREENED = 32


@dataclass(frozen=True)
class Sample:
    whole: ImageSet
    items: Sequence[Item]

    def leading(self, targets: bool) -> ImageSet:
        """The whole set with the sample first, since a run learns the classes from all of it.

        Without `targets` any target column is dropped, which would make every run targeted.
        """
        names = {item.name for item in self.items}
        items = [*self.items, *(item for item in self.whole.items if item.name not in names)]
        return replace(self.whole, items=[i if targets else replace(i, target=None) for i in items])


def candidates(table: Table, whole: ImageSet, options: Options) -> Sample:
    """The images after `skip`, less the excluded classes, in an order that the seed decides.

    Data sets are often stored class by class, so their first images would be no sample.
    """
    excluded = _excluded(table.exclude, whole)
    items = [item for item in whole.cut(options.skip).items if item.label not in excluded]
    if not items:
        raise Refusal(f"exclude leaves no image of {whole.source}")
    if (table.one_per_class or table.all_correct) and any(item.label is None for item in items):
        raise Refusal(f"the table's filters need labels, and {whole.source} has images without one")
    if "per-image" in table.goals and all(item.target is None for item in items):
        raise Refusal(f"the goal per-image needs a target column, and {whole.source} has none")
    return Sample(whole, sorted(items, key=lambda item: key_of(options.seed, item.name)))


def _excluded(classes: Sequence[int | str], images: ImageSet) -> set[Label]:
    """A name that matches nothing is refused, or the filter would quietly do nothing."""
    labels = {item.label for item in images.items}
    words = sorted(label for label in labels if isinstance(label, str))
    names = Classes(tuple(images.class_names or words))
    found: set[Label] = set()
    for name in classes:
        if isinstance(name, int) and any(isinstance(label, int) for label in labels):
            found.add(name)
        elif (index := names.find(str(name))) is not None:
            found.add(index if images.class_names else names.names[index])
        else:
            raise Refusal(
                f"exclude: {images.source} has no class '{name}': list classes as its labels "
                "give them, by name or by index"
            )
    return found


def sample(
    table: Table, pool: Sample, limit: int | None, wrong: Callable[[Sample], set[str]]
) -> Sample:
    """The first `limit` candidates that pass the table's filters.

    `wrong` names the images that some model gets wrong. It is shown few more than are needed.
    """
    chosen: list[Item] = []
    taken: set[Label] = set()
    limit, source = limit or len(pool.items), pool.whole.source

    def wanted(item: Item) -> bool:
        return len(chosen) < limit and not (table.one_per_class and item.label in taken)

    waiting = filter(wanted, pool.items)
    while part := [*itertools.islice(waiting, max(limit - len(chosen), _FEWEST_SCREENED))]:
        failed = wrong(replace(pool, items=part)) if table.all_correct else set()
        for item in part:
            if wanted(item) and item.name not in failed:
                chosen.append(item)
                taken.add(item.label)
    if not chosen:
        raise Refusal(f"no image of {source} is right on every model: check the labels")
    if len(chosen) < limit:
        note(f"Only {len(chosen)} images of {source} pass the filters.")
    return replace(pool, items=chosen)
