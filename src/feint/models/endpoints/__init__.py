"""Classifiers behind a URL. The HTTP client is imported only when one is opened."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint.models.model import Model


def is_url(text: str) -> bool:
    """Of any scheme, so that a wrong one is refused by name and without being repeated."""
    return bool(re.match(r"\s*\w+://", text))


def is_endpoint(model: object) -> bool:
    """Whether a model is given as a URL or as a TOML file."""
    return isinstance(model, str) and (is_url(model) or model.lower().endswith(".toml"))


def open_endpoint(text: str, settings: Mapping[str, Any]) -> Model:
    """The model at a URL, or the one that a TOML file describes. `settings` override the file's.

    No image is sent. An Open Inference server is asked for the model's metadata.
    """
    from feint.models.endpoints.opening import open_model

    return open_model(text, settings)
