"""Any JSON service: a template for the request, and paths into the reply."""

import base64
import math
from typing import Any

import aiohttp
import orjson

from feint.core.answers import Answer
from feint.core.errors import Refusal
from feint.models.endpoints.credentials import Credentials
from feint.models.endpoints.link import Message
from feint.models.endpoints.presets import PRESETS
from feint.models.endpoints.settings import IMAGE, IMAGES, Settings, filled, holds, texts
from feint.models.endpoints.wire import (
    JSON,
    Array,
    Misfit,
    as_label,
    as_scores,
    excerpt,
    parse,
    png,
)

_FIELDS = frozenset(
    {"class", "class_id", "class_index", "label", "label_id", "index", "id", "prediction"}
    | {"score", "probability", "prob", "confidence", "error", "code", "status"}
)
"""The keys of a record. Taken for class names, they would make a victim that never changes."""
_SAY_WHERE = "set scores and labels to their paths in the reply"


class Mapped:
    def __init__(self, settings: Settings, tags: bool) -> None:
        self._settings, self._tags = settings, tags
        self.url, self.batches = settings.url, holds(settings.body, IMAGES)
        tensor = settings.encoding == "tensor"
        self.datatype: str = (settings.datatype or "fp32") if tensor else "bytes"
        places = [text for _, text in texts(settings.body) if IMAGE in text or IMAGES in text]
        whole = places in ([IMAGE], [IMAGES])
        if settings.upload and (places or tensor):
            raise Refusal("upload sends the image as a file: leave out the tensor or placeholder")
        if (tensor or self.batches) and not whole:
            raise Refusal(f'body needs exactly one value that is "{IMAGE}" or "{IMAGES}"')
        if settings.body and not settings.upload and len(places) != 1:
            raise Refusal(f"body needs {IMAGE} or {IMAGES}, once, where the server takes the image")
        if settings.input or settings.output or settings.binary:
            raise Refusal("input, output and binary are for open-inference: use body and scores")
        if settings.datatype not in (None, self.datatype) or (tensor and self.datatype == "bytes"):
            raise Refusal("a numeric datatype goes with encoding=tensor, and bytes with base64")

    def request(self, images: Array, credentials: Credentials) -> Message:
        body = credentials.fill(self._settings.body)
        if self._settings.upload:
            form = aiohttp.FormData({key: str(value) for key, value in body.items()})
            form.add_field(
                self._settings.upload,
                png(images[0]),
                filename="image.png",
                content_type="image/png",
            )
            return Message(form)
        if not body:
            return Message(png(images[0]), {"Content-Type": "image/png"})
        items: Any = images
        if self.datatype == "bytes":
            items = [base64.b64encode(png(image)).decode() for image in images]
        body = filled(body, IMAGES, items) if self.batches else filled(body, IMAGE, items[0])
        return Message(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY), JSON)

    def answers(self, reply: Message, count: int) -> list[Answer]:
        document, settings = parse(reply.content), self._settings

        def each(path: str) -> list[Any]:
            found = _follow(document, path.split(".") if path else [], path)
            if self.batches and not (isinstance(found, list) and len(found) == count):
                raise Misfit(f"'{path}' is no list of {count} results, but {excerpt(found)}")
            return found if self.batches else [found]

        if settings.labels is not None and settings.scores is not None:
            return list(map(self._pairs, each(settings.labels), each(settings.scores), strict=True))
        if settings.labels is not None:
            return list(map(as_label, each(settings.labels)))
        if settings.scores is not None:
            return list(map(self._scores, each(settings.scores)))
        return list(map(self._either, each(PRESETS[settings.preset].answers)))

    def _either(self, value: Any) -> Answer:
        """Text or one whole number is a label."""
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
        return as_label(value) if isinstance(value, int | str) else self._scores(value)

    def _scores(self, value: Any) -> Answer:
        if not isinstance(value, dict):
            try:
                return as_scores(value) / self._settings.scale
            except Misfit as misfit:
                raise Misfit(f"{_SAY_WHERE}, since {misfit}") from None
        fields = _FIELDS & {key.casefold() for key in value}
        numbers = all(isinstance(score, int | float | None) for score in value.values())
        if not numbers or (fields and not self._tags and 2 * len(fields) >= min(len(value), 4)):
            raise Misfit(f"{_SAY_WHERE}, since {excerpt(value)} does not map classes to scores")
        return self._pairs(list(value), list(value.values()))

    def _pairs(self, labels: Any, scores: Any) -> Answer:
        if self._tags and labels == scores == []:
            return {}
        values = as_scores(scores) / self._settings.scale
        keys = [as_label(label) for label in (labels if isinstance(labels, list) else [labels])]
        if len(keys) != len(values):
            raise Misfit(f"it has {len(keys)} labels for {len(values)} scores")
        if not self._tags and all(str(key).isdecimal() for key in keys):
            keys = [int(key) for key in keys]  # JSON has only text for an object's keys.
        pairs: dict[Any, float] = {}
        for key, score in zip(keys, values.tolist(), strict=True):
            # Classes may share a name. The best of them stands for it, and a NaN is kept.
            if score > pairs.get(key, -math.inf) or math.isnan(score):
                pairs[key] = score
        return pairs


def _follow(value: Any, steps: list[str], path: str) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(value, dict) and step in value:
        return _follow(value[step], rest, path)
    if isinstance(value, list) and step == "*":
        return [_follow(item, rest, path) for item in value]
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        return _follow(value[int(step)], rest, path)
    raise Misfit(f"the path '{path}' finds no '{step}' in {excerpt(value)}")
