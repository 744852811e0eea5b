"""Figures and names as a reader sees them."""

import re

MODES = {
    "through": "queried through the defence",
    "afterwards": "defence applied to the finished examples",
}


def printable(text: object) -> str:
    """On one line, without the characters that hide, reorder or cannot be encoded."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))


def short(name: object) -> str:
    """A model's or an attack's name without the folders of the files in it."""
    return re.sub(r"[^=:,]*[/\\](?=[^/\\,]*\.(py|safetensors|onnx|pt2|toml)\b)", "", str(name))


def radius(eps: float, norm: str) -> str:
    return f"{eps * 255:.3g}/255" if norm == "linf" else f"{eps:g}"


def points(rate: float) -> str:
    """A rate in per cent. Only none and all read as 0 and 100."""
    for digits in range(7):
        text = f"{100 * rate:.{digits}f}"
        if rate < 1e-9 or rate > 1 - 1e-9 or 1 <= float(text) <= 99:
            break
        if digits and 0 < float(text) < 100:
            break
    return text


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{points(rate)}%"


def span(interval: tuple[float, float]) -> str:
    return f"{points(interval[0])}–{points(interval[1])}"


def share(rate: float | None, interval: tuple[float, float] | None) -> str:
    return f"{percent(rate)} ({span(interval)})" if interval else percent(rate)


def number(value: float | None) -> str:
    """Whole numbers in full, and small ones to two or three figures."""
    return "-" if value is None else f"{value:,.0f}" if value >= 10 else f"{round(value, 2):g}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
