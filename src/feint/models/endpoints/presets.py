"""The settings that each kind of server implies. No preset names a host."""

import re
from dataclasses import dataclass, field
from typing import Any

from feint.core.errors import Refusal
from feint.models.endpoints.settings import IMAGE, IMAGES, holds, plain


@dataclass(frozen=True)
class Preset:
    pattern: str = "(?!)"
    """Matches the URLs that leave no doubt."""
    settings: dict[str, Any] = field(default_factory=dict)
    answers: str = ""
    """Where a reply holds what the model returned, be that scores or labels."""


PRESETS = {
    "open-inference": Preset(r"/v2/models/[^/]+(/versions/[^/]+)?(/infer)?/?$"),
    "tf-serving": Preset(
        r"/v1/models/.+:predict$",
        {"body": {"instances": IMAGES}, "encoding": "tensor", "layout": "nhwc"},
        "predictions",
    ),
    "mlflow": Preset(
        r"/invocations$", {"body": {"inputs": IMAGES}, "encoding": "tensor"}, "predictions"
    ),
    "torchserve": Preset(r"/predictions/[^/]+(/[^/]+)?$"),
    "hugging-face": Preset(
        r"^https://[^/]+\.endpoints\.huggingface\.cloud/?$",
        {
            # The server caps top_k at its number of classes.
            "body": {"inputs": IMAGE, "parameters": {"top_k": 100_000}},
            "labels": "*.label",
            "scores": "*.score",
        },
    ),
    "imagga": Preset(
        r"/v2/tags$",
        {
            "upload": "image",
            "auth": "basic",
            "rate": 1,
            "connections": 1,
            "labels": "result.tags.*.tag.en",
            "scores": "result.tags.*.confidence",
            "scale": 100,
            "outputs": "tags",
        },
    ),
    "json": Preset(),
}


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, and other values replaced."""
    return under | {
        key: merged(under[key], value)
        if isinstance(value, dict) and isinstance(under.get(key), dict)
        else value
        for key, value in over.items()
    }


def with_preset(given: dict[str, Any]) -> dict[str, Any]:
    """The user's settings over the preset's. A request of their own replaces its whole."""
    body = given.get("body")
    own_request = "upload" in given or holds(body, IMAGE) or holds(body, IMAGES)
    own_reply = "labels" in given or "scores" in given
    name = _choose(given, own_request, own_reply)
    replaced = ["body", "upload"] * own_request
    implied = {k: v for k, v in PRESETS[name].settings.items() if k not in replaced}
    if plain(given.get("encoding")) == "base64":
        implied.pop("layout", None)
    return merged(implied, given) | {"preset": name}


def _choose(given: dict[str, Any], own_request: bool, own_reply: bool) -> str:
    choices = ", ".join(PRESETS)
    if "preset" in given:
        for name in PRESETS:
            if name.replace("-", "") == plain(str(given["preset"])).replace("-", ""):
                return name
        raise Refusal(f"no preset '{given['preset']}' (there are: {choices})")
    matches = [name for name, preset in PRESETS.items() if re.search(preset.pattern, given["url"])]
    if len(matches) == 1 and not own_request:
        return matches[0]
    if own_request or own_reply:
        return "json"
    raise Refusal(
        "the URL does not show what kind of server it is. Set preset to one of "
        f"{choices}, as in --endpoint preset=torchserve"
    )
