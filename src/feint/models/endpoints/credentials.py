"""The token: read from the environment, put into requests, and kept out of every message."""

import base64
import os
import re
from typing import Any
from urllib.parse import quote_plus

from feint.core.errors import Refusal
from feint.models.endpoints.settings import TOKEN, Settings, filled

_RUN = 6
"""So many characters in a row that a secret also has are hidden, as servers echo parts of it."""
_SHOWN = 400
_NUMBERS = re.compile(r"(?:[-+.,\de\s\[\]]|\\n){100,}")
"""A server may repeat the whole input before it says what is wrong with it."""


class Credentials:
    def __init__(self, settings: Settings, proxy_password: str | None = None) -> None:
        self._token = _read(settings.token_env) if settings.token_env else ""
        encoded = base64.b64encode(self._token.encode()).decode()
        self.headers: dict[str, str] = self.fill(settings.headers)
        if self._token and not settings.places_token:
            basic = settings.auth == "basic"
            self.headers["Authorization"] = f"Basic {encoded}" if basic else f"Bearer {self._token}"
        spellings = (encoded, quote_plus(self._token), *self._token.split(":"), proxy_password)
        self._runs = {
            secret[start : start + _RUN]
            for secret in filter(None, spellings)
            for start in range(max(len(secret) - _RUN, 0) + 1)
        }

    def fill(self, template: Any) -> Any:
        return filled(template, TOKEN, self._token)

    def safe(self, text: str) -> str:
        """Someone else's text as one short printable line, without the token."""
        text = _NUMBERS.sub(" ... ", text)
        text = "".join(c if c.isprintable() else " " for c in text[: 4 * _SHOWN])
        letters = list(text)
        for run in self._runs:
            for match in re.finditer(f"(?={re.escape(run)})", text):
                letters[match.start() : match.start() + len(run)] = "\0" * len(run)
        return " ".join(re.sub("\0+", "[hidden]", "".join(letters)).split())[:_SHOWN]


def _read(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token:
        # Someone who gave the token itself, in place of a name, must not find it in a log.
        named = f" {variable}" if re.fullmatch(r"[A-Z]+(_[A-Z]+)*\d?", variable) else ""
        raise Refusal(
            f"the environment variable{named} that token_env names is not set: export the token "
            "in it. token_env takes the variable's name, not its value"
        )
    if not (token.isascii() and token.isprintable()):
        raise Refusal(f"{variable} must hold the token alone, as one line of ASCII")
    return token
