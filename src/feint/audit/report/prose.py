"""The report's sentences: the verdict, and what it does not cover."""

from collections import Counter
from collections.abc import Iterator, Sequence

from feint.audit.report.subject import Subject
from feint.audit.report.words import counted, percent, short


def has_verdict(subject: Subject) -> bool:
    """Without an attacked image, a robust accuracy would say nothing about robustness."""
    verdict = subject.verdict
    return verdict is not None and verdict.fooled + verdict.resisted > 0


def _why_none(subject: Subject) -> str:
    if not subject.rows:
        return "no image has finished"
    if not subject.deciding:
        return "it is its own surrogate, so every attack on it was white-box"
    count = Counter(row.status for row in subject.deciding)
    kinds = {"error": "failed", "clean_error": "wrong before any attack", "skipped": "skipped"}
    reasons = (f"{count[status]:,} {text}" for status, text in kinds.items() if count[status])  # type: ignore[index]
    return f"no image could be attacked ({', '.join(reasons)})"


def sentence(subject: Subject) -> str:
    verdict, name = subject.verdict, subject.title
    if subject.defences:
        name += f" with {subject.defences}{' applied afterwards' * subject.afterwards}"
    if verdict is None or not has_verdict(subject):
        return f"There is no verdict on {name}: {_why_none(subject)}."
    norm = "in any pixel" if subject.settings["norm"] == "linf" else "in L2"
    changes = f"{'targeted ' * subject.targeted}changes of at most {subject.radius()} {norm}"
    images = counted(verdict.fooled + verdict.resisted, "attacked image")
    if not verdict.fooled:
        text = f"{name} was fooled on none of {images} by {changes}"
    else:
        text = f"{name} was fooled on {verdict.fooled:,} of {images} by {changes}"
        if subject.labelled:
            before, after = percent(verdict.clean_accuracy), percent(verdict.robust_accuracy)
            text += f", which take its accuracy from {before} to {after}"
    if verdict.errors:
        text += f"; {counted(verdict.errors, 'image')} failed and could not be judged"
    return f"{text}."


def headline(subjects: Sequence[Subject]) -> str:
    unfinished = "Unfinished, so far: " * any(not subject.run.complete for subject in subjects)
    if len(subjects) == 1:
        return unfinished + sentence(subjects[0])
    judged = sorted(
        (
            (s.verdict.robust_accuracy or 0, s.brief)
            for s in subjects
            if s.verdict and has_verdict(s)
        ),
        key=lambda pair: pair[0],
    )
    if not judged:
        return f"{unfinished}There is no verdict: no image could be attacked."
    (low, weakest), (high, strongest) = judged[0], judged[-1]
    if low < high:
        text = f"runs from {percent(low)} for {weakest} to {percent(high)} for {strongest}"
    else:
        whom = {1: weakest, 2: f"both {weakest} and {strongest}"}.get(len(judged))
        text = f"is {percent(low)} for {whom or f'all {len(judged)}'}"
    white_box = sum(bool(subject.rows) and not subject.deciding for subject in subjects)
    if lacking := len(subjects) - len(judged) - white_box:
        text += f"; {lacking} of {len(subjects)} got no verdict"
    if errors := sum(subject.verdict.errors for subject in subjects if subject.verdict):
        text += f"; {counted(errors, 'result')} failed and could not be judged"
    return f"{unfinished}Accuracy under attack {text}."


def shared_conditions(subjects: Sequence[Subject]) -> list[str]:
    every = [subject.conditions for subject in subjects]
    return [text for text in every[0] if all(text in own for own in every)]


def unlike(subjects: Sequence[Subject]) -> list[str]:
    """What keeps the subjects' figures from being compared like for like."""
    aspects = {
        "images": lambda s: s.settings["images"]["fingerprint"],
        "radius": lambda s: (s.settings["eps"], s.settings["norm"]),
        "goal": lambda s: s.goal,
        "query budget": lambda s: s.settings["queries"],
        "attacks": lambda s: frozenset(s.settings["attacks"]),
        "surrogates": lambda s: frozenset(one["fingerprint"] for one in s.settings["surrogates"]),
    }
    return [name for name, of in aspects.items() if len({of(s) for s in subjects}) > 1]


def untested(subject: Subject) -> Iterator[str]:
    settings = subject.settings
    other = "an L2" if settings["norm"] == "linf" else "an L∞"
    yield f"Changes larger than {subject.radius()}, and changes within {other} radius."
    yield f"Attacks other than {', '.join(map(short, settings['attacks']))}."
    if subject.transfer:
        yield "An adversary who searches by querying the model, which is usually far stronger."
    else:
        yield f"More than {counted(settings['queries'], 'query', 'queries')} for each image."
        yield "Whether the examples also fool other models."
    if subject.targeted:
        yield "Any wrong answer: only the target counted as success, which is harder to reach."
    else:
        yield "Forcing one chosen answer."
    if not settings["surrogates"]:
        yield "An adversary who holds similar models, which saves many queries."
    elif not settings["surrogate_data"]:
        yield "An adversary who has labelled images of the model's classes."
    if subject.afterwards:
        yield (
            f"An adversary who faces {subject.defences}: the attacks never queried it, "
            "so these figures flatter it."
        )
    if not subject.labelled:
        yield "Whether the model is right: the images had no labels, so its own answers stood in."
    if not any(map(subject.white_box, settings["surrogate_sets"])):
        yield "An adversary who has the model's weights."
    yield "Rotations, patches, corruptions and changes to physical objects."
    yield f"Images other than these {settings['images']['count']:,}."
