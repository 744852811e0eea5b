"""A few images with what each attack made of them, small enough to put in the page."""

import base64
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageChops

from feint.audit.report.subject import Subject
from feint.audit.report.words import counted, short
from feint.audit.summary import Row

_SIDE = 224
_LOSSLESS = 64 * 64
"""Pixels up to which a preview is the file itself."""
_MOST_IMAGES, _MOST_ATTEMPTS = 8, 12
_MOST_BYTES, _MOST_PIXELS = 4_000_000, 50_000_000
"""Once the previews are this large, or took this much decoding, no further image is added."""

Results = list[tuple[Subject, Row]]


@dataclass(frozen=True)
class Attempt:
    title: str
    victim: str | None
    outcome: str
    answer: str | None = None
    picture: str | None = None
    difference: str | None = None
    gain: int = 1


@dataclass(frozen=True)
class Exhibit:
    image: str
    answer: str
    picture: str
    coarse: bool
    attempts: list[Attempt]
    left_out: int


def exhibits(subjects: Sequence[Subject]) -> list[Exhibit]:
    found, size, pixels = [], 0, 0
    for results in itertools.islice(_candidates(subjects), 4 * _MOST_IMAGES):
        subject, row = next(pair for pair in results if pair[1].status == "fooled")
        if (clean := _read(subject.run.path, row.clean_file)) is None:
            continue
        attempts = [_attempt(*pair, len(subjects) > 1) for pair in _shown(results)]
        coarse = clean.width * clean.height <= _LOSSLESS
        answer, left_out = subject.name(row.label), len(results) - len(attempts)
        found.append(Exhibit(row.image, answer, _preview(clean), coarse, attempts, left_out))
        size += sum(len(a.picture or "") + len(a.difference or "") for a in attempts)
        pixels += clean.width * clean.height * 2 * len(attempts)
        if len(found) == _MOST_IMAGES or size > _MOST_BYTES or pixels > _MOST_PIXELS:
            break
    return found


def _candidates(subjects: Sequence[Subject]) -> Iterator[Results]:
    """Fooled images, taking the classes in turn. Runs share one only if their data is the same."""
    by_image: dict[tuple[str, str], Results] = defaultdict(list)
    for subject in subjects:
        settings = subject.settings
        data = f"{settings['images']['fingerprint']} {settings['size']}"
        order = {attack: place for place, attack in enumerate(settings["attacks"])}
        for row in sorted(subject.rows, key=lambda row: (row.surrogate or "", order[row.attack])):
            by_image[row.image, data].append((subject, row))
    turns, ranked = Counter[object](), []
    for key in sorted(by_image):
        if fooled := [row for _, row in by_image[key] if row.status == "fooled"]:
            turns[fooled[0].label] += 1
            ranked.append((turns[fooled[0].label], key))
    return (by_image[key] for _, key in sorted(ranked))


def _shown(results: Results) -> Results:
    """In their order. Where there are too many, the successes are kept."""
    places = sorted(range(len(results)), key=lambda place: results[place][1].status != "fooled")
    return [results[place] for place in sorted(places[:_MOST_ATTEMPTS])]


def _attempt(subject: Subject, row: Row, several: bool) -> Attempt:
    title, sources = short(row.attack), subject.settings["surrogate_sets"]
    title += f" from {short(row.surrogate)}" if len(sources) > 1 else ""
    title += " (white-box)" if subject.white_box(row.surrogate) else ""
    victim = subject.brief if several else None
    cost = "" if subject.transfer else counted(row.cost, "query", "queries")
    if row.status != "fooled":
        outcomes = {"resisted": f"resisted {cost}", "clean_error": "wrong before any attack"}
        return Attempt(title, victim, outcomes.get(row.status, f"{row.status}: {row.reason}"))
    clean, changed = (_read(subject.run.path, f) for f in (row.clean_file, row.adversarial_file))
    answer = subject.name(row.prediction)
    if not clean or not changed or clean.size != changed.size:
        return Attempt(title, victim, f"fooled into {answer}, but its files cannot be read")
    difference, gain = _amplified(clean, changed)
    return Attempt(title, victim, cost, answer, _preview(changed), _preview(difference), gain)


def _read(folder: Path, name: str | None) -> Image.Image | None:
    """Only a PNG inside the run folder, since the folder may be someone else's."""
    try:
        path = (folder / str(name)).resolve()
        if not path.is_relative_to(folder.resolve()):
            return None
        with Image.open(path, formats=["PNG"]) as image:
            return image.convert("RGB")
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        return None


def _preview_size(image: Image.Image) -> tuple[int, int]:
    scale = min(1, _SIDE / max(image.size))
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def _amplified(clean: Image.Image, changed: Image.Image) -> tuple[Image.Image, int]:
    """The difference around grey, stretched to the full range, and by how much."""
    # Averaging neighbours would cancel the very pattern that is to be seen.
    clean, changed = (
        image.resize(_preview_size(image), Image.Resampling.NEAREST) for image in (clean, changed)
    )
    sizes = ImageChops.difference(clean, changed).histogram()
    largest = max(level % 256 for level, count in enumerate(sizes) if count)
    gain = max(1, 127 // max(largest, 1))
    return ImageChops.subtract(changed, clean, 1 / gain, 128), gain


def _preview(image: Image.Image) -> str:
    kind = "png" if image.width * image.height <= _LOSSLESS else "jpeg"
    buffer = io.BytesIO()
    image.resize(_preview_size(image), reducing_gap=2).save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
