"""From a URL or a TOML file, and the settings given beside it, to a `Model`."""

import contextlib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feint.core.classes import class_list
from feint.core.console import note
from feint.core.errors import Refusal, validated
from feint.core.files import fingerprint
from feint.core.text import read_text
from feint.models.endpoints import is_url
from feint.models.endpoints.credentials import Credentials
from feint.models.endpoints.endpoint import Endpoint
from feint.models.endpoints.inference import OpenInference
from feint.models.endpoints.link import is_local
from feint.models.endpoints.mapping import Mapped
from feint.models.endpoints.presets import merged, with_preset
from feint.models.endpoints.settings import Settings, Transport, checked_url, plain
from feint.models.model import Model
from feint.models.preprocessing import Preprocessing, from_shape

_LARGEST_FILE = 1_000_000
_FOR_TENSORS = ("mean", "std", "range", "layout", "channel_order")
_EASILY_MISPLACED = {*Transport.model_fields, *_FOR_TENSORS, "scores", "labels", "scale", "outputs"}


class _Description(Settings, Preprocessing):
    classes: Any = None


def open_model(text: str, overrides: Mapping[str, Any]) -> Model:
    path = None if is_url(text) else Path(text).expanduser().resolve()
    owner = f"endpoint '{text}'" if path else "endpoint"
    try:
        stated = _read(path) if path else {"url": text}
        for key, value in overrides.items():
            stated = merged(stated, _keyed(_nested(key, value)))
        if not isinstance(stated.get("url"), str):
            raise Refusal('it needs a line such as url = "https://HOST/PATH", above any [table]')
        if "token" in stated:
            raise Refusal("put the token in an environment variable, and name that with token_env")
        stated = with_preset(stated | {"url": checked_url(stated["url"])})
    except Refusal as refusal:
        raise Refusal(f"{owner}: {refusal}") from None
    description = validated(_Description, stated, owner)
    try:
        return _model(description, path)
    except Refusal as refusal:
        raise Refusal(f"{owner}: {refusal}") from None


def _model(description: _Description, path: Path | None) -> Model:
    settings = Settings(**{key: getattr(description, key) for key in Settings.model_fields})
    fields = description.given()
    if description.classes is not None:
        fields["classes"] = class_list(description.classes, path and path.parent)
    Credentials(settings)  # A missing token is refused before anything is recorded.
    if (
        settings.token_env
        and settings.url.lower().startswith("http:")
        and not is_local(settings.url)
    ):
        note(f"The token travels to {settings.url} unencrypted: https would protect it.")
    endpoint, identity = Endpoint(settings), [settings.meaning()]
    try:
        if settings.preset == "open-inference":
            served = endpoint.format = OpenInference(settings, endpoint.fetch)
            identity.append(served.metadata.model_dump())
            fields = (from_shape(served.shape) if served.shape else {}) | fields
        else:
            endpoint.format = Mapped(settings, fields.get("outputs") == "tags")
    finally:
        endpoint.close()
    if endpoint.takes_files and (needless := [key for key in _FOR_TENSORS if key in fields]):
        raise Refusal(
            f"the server is sent PNG files and prepares them itself: leave out {needless[0]}"
        )
    if endpoint.format.datatype == "uint8":
        fields = {"range": (0, 255)} | fields
        if fields["range"] != (0, 255) or fields.keys() & {"mean", "std"}:
            raise Refusal("uint8 holds only grey levels: leave out mean, std and range")
    name = settings.name or settings.url
    note(
        f"{name}: preset={settings.preset}, rate={settings.rate:g} requests a second, "
        f"connections={settings.connections}. --endpoint changes them."
    )
    return Model(
        endpoint,
        name=name,
        source=str(path or settings.url),
        identity=fingerprint([json.dumps(identity, sort_keys=True)]),
        **fields,
    )


def _read(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise Refusal(f"it is larger than the limit of {_LARGEST_FILE / 1e6:g} MB")
    try:
        stated = _keyed(tomllib.loads("\n".join(read_text(path).splitlines())))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Refusal(
            f"it is not TOML: {error}. Lines are key = value, with straight quotes around text, "
            "'single' ones around backslashes, true and false in lower case, and # before remarks"
        ) from None
    # A line added at the end of the file falls into its last table, and would silently go unheeded.
    for name in ("headers", "query", "body"):
        table = stated.get(name)
        for key in table if isinstance(table, dict) else ():
            setting = plain(key).replace("-", "_")
            if setting in _EASILY_MISPLACED and setting not in stated:
                raise Refusal(
                    f"'{key}' is a setting: move it above [{name}]. If the server takes a field "
                    "of that name, state feint's own setting as well"
                )
    return stated


def _keyed(table: Mapping[str, Any]) -> dict[str, Any]:
    """Settings' own names in any letter case. The keys inside them are the server's."""
    keyed: dict[str, Any] = {}
    for key, value in table.items():
        if (name := plain(key).replace("-", "_")) in keyed:
            raise Refusal(f"it sets {name} twice, in different spellings: keep one")
        keyed[name] = value
    return keyed


def _nested(key: str, value: Any) -> dict[str, Any]:
    """`body.parameters.top_k=5` as tables. In a body, text that is JSON counts as JSON."""
    steps = key.split(".")
    if plain(steps[0]) == "body" and isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    for step in reversed(steps):
        value = {step: value}
    return value
