"""Line charts as SVG. They stand alone in a file, or inside a page."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from markupsafe import Markup

from feint.audit.report.words import number, percent, printable
from feint.audit.summary import Row

# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#6b6b6b")
_DASHES = ("none", "7 3", "2 3")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 460, 58, 440, 36, 236
_LETTER, _LINE = 7, 19
"""Room for a character and for a line of the legend. SVG text does not wrap by itself."""
_MOST_STEPS = 150


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: Literal["points", "steps", "level"] = "points"


@dataclass(frozen=True)
class Axis:
    title: str
    kind: Literal["linear", "log", "share"] = "linear"
    ticks: Mapping[float, str] | None = None

    def marks(self, values: Sequence[float]) -> dict[float, str]:
        """The ticks. The first and the last are the axis's ends."""
        if self.ticks:
            return dict(sorted(self.ticks.items()))
        if self.kind == "share":
            return {quarter / 4: percent(quarter / 4) for quarter in range(5)}
        top = max([*values, 1])
        if self.kind == "log":
            powers = [10**n for n in range(math.ceil(math.log10(top)))]
            places = [*(power for power in powers if power <= top / 2), max(top, 2)]
        else:
            unit = 10 ** math.floor(math.log10(top / 5))
            step = next(unit * n for n in (1, 2, 5, 10) if 5 * unit * n >= top)
            places = [step * n for n in range(math.ceil(top / step) + 1)]
        return {place: number(place) for place in places}

    def place(self, value: float, marks: Mapping[float, str], start: float, end: float) -> float:
        low, high = min(marks), max(marks)
        if self.kind == "log":
            value, low, high = (math.log(max(one, 1)) for one in (value, low, high))
        return round(
            start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1
        )


def _tag(name: str, content: str = "", **attributes: object) -> Markup:
    pairs = (Markup(' {}="{}"').format(k.replace("_", "-"), v) for k, v in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), content)


def _fitted(text: str) -> str:
    text, room = printable(text), (_WIDTH - 70) // _LETTER
    return text if len(text) <= room else f"{text[: room // 2]}…{text[1 - room // 2 :]}"


def _text(text: str, x: float, y: float, anchor: str = "middle", **more: object) -> Markup:
    return _tag("text", _fitted(text), x=x, y=y, text_anchor=anchor, fill="currentColor", **more)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]

    def svg(self) -> Markup:
        series = [one for one in self.series if one.points]
        points = [point for one in series for point in one.points]
        xs = self.x.marks([point.x for point in points])
        ys = self.y.marks([max([point.y, *(point.interval or ())]) for point in points])
        parts = [_tag("title", printable(self.title)), *self._frame(xs, ys)]
        left, baseline = _LEFT, _BOTTOM + 62
        for index, one in enumerate(series):
            turn, colour = divmod(index, len(_COLOURS))
            dashes = "4 4" if one.style == "level" else _DASHES[turn % len(_DASHES)]
            room = 38 + _LETTER * len(_fitted(one.name))
            if left > _LEFT and left + room > _WIDTH:
                left, baseline = _LEFT, baseline + _LINE
            sample = _tag("path", d=f"M{left} {baseline - 4}h18", stroke_dasharray=dashes)
            drawn = Markup().join([sample, *self._series(one, xs, ys, dashes, _COLOURS[colour])])
            parts.append(_tag("g", drawn, fill="none", stroke=_COLOURS[colour], stroke_width=2))
            parts.append(_text(one.name, left + 23, baseline, "start"))
            left += room
        return _tag(
            "svg",
            Markup().join(parts),
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {_WIDTH} {baseline + 10}",
            width=_WIDTH,
            role="img",
            font_family="system-ui, sans-serif",
            font_size=12,
            style="background: #fff; color: #1c2128",
        )

    def _frame(self, xs: Mapping[float, str], ys: Mapping[float, str]) -> Iterator[Markup]:
        yield _text(self.title, _LEFT, 18, "start", font_weight=600)
        for value, label in ys.items():
            y = self.y.place(value, ys, _BOTTOM, _TOP)
            yield _tag("path", d=f"M{_LEFT} {y}H{_RIGHT}", stroke="#e1e4e8")
            yield _text(label, _LEFT - 7, y + 4, "end")
        free = 0.0
        for value, label in xs.items():
            x = self.x.place(value, xs, _LEFT, _RIGHT)
            yield _tag("path", d=f"M{x} {_BOTTOM}v5", stroke="#8c959f")
            if x - _LETTER * len(label) / 2 >= free:
                free = x + _LETTER * (len(label) / 2 + 1)
                yield _text(label, x, _BOTTOM + 19)
        yield _text(self.x.title, (_LEFT + _RIGHT) / 2, _BOTTOM + 37)
        yield _text(self.y.title, -(_TOP + _BOTTOM) / 2, 12, transform="rotate(-90)")

    def _series(
        self, one: Series, xs: Mapping[float, str], ys: Mapping[float, str], dashes: str, fill: str
    ) -> Iterator[Markup]:
        def height(value: float) -> float:
            return self.y.place(value, ys, _BOTTOM, _TOP)

        placed = [(self.x.place(p.x, xs, _LEFT, _RIGHT), height(p.y), p) for p in one.points]
        move = "H{}V{}" if one.style == "steps" else "L{} {}"
        path = "M{} {}".format(*placed[0]) + "".join(move.format(*at) for at in placed[1:])
        yield _tag("path", d=path, stroke_dasharray=dashes, stroke_linejoin="round")
        for x, y, point in placed if one.style == "points" or len(placed) == 1 else ():
            if point.interval:
                low, high = map(height, point.interval)
                bar = f"M{x - 3} {low}h6m-3 0V{high}m-3 0h6"
                yield _tag("path", d=bar, stroke_width=1, opacity=0.6)
            yield _tag("circle", cx=x, cy=y, r=2.5, fill=fill)


def success_against_queries(title: str, lines: Mapping[str, tuple[Sequence[Row], int]]) -> Chart:
    """Each line has its rows and its budget, which is where it ends."""
    series = []
    for name, (rows, budget) in lines.items():
        attacked = sum(row.status in ("fooled", "resisted") for row in rows)
        if not attacked:
            continue
        costs = Counter(max(row.cost, 1) for row in rows if row.status == "fooled")
        steps, fooled = {-1: Point(1, costs[1] / attacked)}, 0
        for cost, count in sorted(costs.items()):
            fooled += count
            # Steps that would fall on the same pixel are merged into the last of them.
            place = int(_MOST_STEPS * math.log(cost) / math.log(max(budget, 2)))
            steps[place] = Point(cost, fooled / attacked)
        points = dict.fromkeys([*steps.values(), Point(max([budget, *costs]), fooled / attacked)])
        series.append(Series(name, [*points], "steps"))
    return Chart(title, Axis("queries for each image", "log"), Axis("success", "share"), series)
