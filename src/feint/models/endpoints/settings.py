"""What can be said about an endpoint. None of it is secret: tokens live in the environment."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from feint.core.errors import Refusal

IMAGE, IMAGES, TOKEN = "{image}", "{images}", "{token}"
"""Placeholders for one image, a list of them, and the token."""

_SECRET_NAME = re.compile(
    r"(key|token|secret|password|auth|authorization|cookie|sig|signature|credentials?|^code)$", re.I
)


def plain(word: Any) -> Any:
    """A keyword in any letter case, and with any separator, as it is written in the code."""
    return re.sub(r"[\s_-]+", "-", word.strip()).casefold() if isinstance(word, str) else word


def texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string in nested tables and lists, with the key that it stands under."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for inner, item in value.items():
            yield from texts(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from texts(item, key)


def holds(value: Any, placeholder: str) -> bool:
    return any(placeholder in text for _, text in texts(value))


def filled(value: Any, placeholder: str, content: Any) -> Any:
    """A copy with `content` for the placeholder. Only text can stand inside a longer string."""
    if isinstance(value, Mapping):
        return {key: filled(item, placeholder, content) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, placeholder, content) for item in value]
    if not isinstance(value, str) or placeholder not in value:
        return value
    return content if value == placeholder else value.replace(placeholder, content)


def checked_url(url: str) -> str:
    """The URL is printed and recorded. A refusal does not repeat it."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole or re.search(r"[\s\0-\x1f]", url):
        raise Refusal("write the URL as https://HOST[:PORT]/PATH, without spaces")
    if "@" in parts.netloc:
        raise Refusal(
            "the URL holds credentials, which would be recorded. Put USER:PASSWORD in an "
            "environment variable, and set token_env=VARIABLE and auth=basic"
        )
    if "?" in url or "#" in url:
        raise Refusal(
            "end the URL before the ? or #, since it is recorded and a query string may hold a "
            "secret. Set query.NAME=VALUE instead, or for a secret query.NAME={token} and "
            "token_env=VARIABLE"
        )
    return url


def _field_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


_Plain = BeforeValidator(plain)
_Fields = dict[str, Annotated[str, BeforeValidator(_field_text)]]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Transport(BaseModel):
    """How requests travel. The answers do not depend on it, so a run may resume with another."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    token_env: str | None = None
    """The environment variable that holds the token."""
    auth: Annotated[Literal["bearer", "basic"], _Plain] = "bearer"
    rate: Annotated[float, Field(gt=0, allow_inf_nan=True)] = 20
    """Requests a second, retries included."""
    connections: Annotated[int, Field(ge=1, le=256)] = 4
    batch: PositiveInt | None = None
    """Images in one request, where the format allows several."""
    binary: bool | None = None
    """Open Inference's binary tensors. By default they are used if the server lists them."""
    timeout: _Seconds = 20
    """For a whole request, up to the last byte of its reply."""
    retries: Annotated[NonNegativeInt, Field(le=100)] = 8
    backoff: _Seconds = 0.25
    """The wait before the first retry. It doubles four times."""
    patience: _Seconds = 10
    """How long the server may answer nothing before it is suspected to be down."""
    max_wait: _Seconds = 120
    """The longest Retry-After that is sat out."""
    max_reply: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 16
    """Megabytes."""


class Settings(Transport):
    url: str
    name: str | None = None
    preset: str = "json"
    headers: _Fields = {}
    query: _Fields = {}
    body: dict[str, JsonValue] = {}
    """JSON with a placeholder for the images, or the form fields beside an upload."""
    upload: str | None = None
    """The form field that takes the image file."""
    encoding: Annotated[Literal["base64", "tensor"], _Plain] = "base64"
    datatype: Annotated[Literal["fp16", "fp32", "fp64", "uint8", "bytes"] | None, _Plain] = None
    input: str | None = None
    output: str | None = None
    scores: str | None = None
    """Where the reply holds them: keys and indices between dots, and * for every item."""
    labels: str | None = None
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1
    """What the scores are divided by."""

    @field_validator("headers", "query", "body")
    @classmethod
    def _spells_out_no_token(cls, table: dict[str, Any]) -> dict[str, Any]:
        for key, text in texts(table):
            if _SECRET_NAME.search(key) and TOKEN not in text:
                raise ValueError(
                    f"'{key}' looks like a secret. Write {TOKEN} in its place, and name the "
                    "environment variable that holds it with token_env"
                )
        return table

    @field_validator("headers")
    @classmethod
    def _are_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        for key, text in headers.items():
            if not re.fullmatch(r"[\w.-]+", key, re.ASCII) or not text.isprintable():
                raise ValueError(f"{key!r} needs a plain name, and a value on one line")
        return headers

    @model_validator(mode="after")
    def _token_has_a_source(self) -> Self:
        if self.places_token and not self.token_env:
            raise ValueError(f"{TOKEN} needs token_env, the environment variable that holds it")
        return self

    @property
    def places_token(self) -> bool:
        return holds([self.headers, self.query, self.body], TOKEN)

    def meaning(self) -> dict[str, Any]:
        """The settings on which the answers can depend."""
        return self.model_dump(exclude={"name", *Transport.model_fields}, exclude_defaults=True)
