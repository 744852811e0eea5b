"""Single requests to one server: paced, bounded in time and size, and sorted when they fail."""

import asyncio
import email.utils
import ipaddress
import re
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

import aiohttp

from feint.core.errors import Halt
from feint.models.endpoints.credentials import Credentials
from feint.models.endpoints.settings import Settings

_BURST = 0.1
"""Seconds' worth of the rate that may go out at once."""
_ERROR_BYTES = 50_000


class Failure(Exception):
    """A request that gave no answer. The text holds no secret."""

    def __init__(
        self, text: str, kind: Literal["unsent", "busy", "passing", "lasting"], status: int = 0
    ) -> None:
        super().__init__(text)
        self.kind, self.status = kind, status


@dataclass(frozen=True)
class Message:
    """A request, or a reply."""

    content: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)


class Link:
    """It is made, used and closed in one event loop."""

    def __init__(self, settings: Settings, share: float) -> None:
        self._settings, self._interval = settings, 1 / (settings.rate * share)
        self._due = self._paused_until = 0.0
        self._queue = asyncio.Lock()
        parts = urlsplit(settings.url)
        direct = is_local(settings.url) or urllib.request.proxy_bypass(parts.netloc)
        self._proxy = None if direct else urllib.request.getproxies().get(parts.scheme)
        self.credentials = Credentials(settings, urlsplit(self._proxy or "").password)
        self._query = self.credentials.fill(settings.query)
        self._session = aiohttp.ClientSession(
            # Callers bound the connections. Many servers drop an idle one after five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={
                "Accept": "application/json",
                "Accept-Encoding": "identity",
                "User-Agent": "feint",
            },
        )

    async def close(self) -> None:
        await self._session.close()

    async def turn(self) -> None:
        """Wait until the rate limit, and any Retry-After, allow one more request."""
        async with self._queue:
            while (wait := max(self._due - _BURST, self._paused_until) - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._due = max(self._due, time.monotonic()) + self._interval
            await asyncio.sleep(0)  # The last request leaves before the next is prepared.

    async def exchange(self, url: str, request: Message, timeout: float) -> Message:
        """A POST, or without content a GET. Raises Halt where no request could fare better."""
        try:
            async with self._session.request(
                "GET" if request.content is None else "POST",
                url,
                params=self._query,
                data=request.content,
                headers={**request.headers, **self.credentials.headers},
                proxy=self._proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(timeout, connect=timeout / 2, ceil_threshold=1e9),
            ) as response:
                if response.status >= 300:
                    raise await self._rejection(response)
                return Message(await self._read(response), response.headers)
        except aiohttp.ClientConnectorCertificateError as error:
            raise Halt(
                f"the certificate of {url} is not trusted ({error.certificate_error}): if it is "
                "your own, name its authority's file in SSL_CERT_FILE"
            ) from None
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
            aiohttp.InvalidURL,
        ) as error:
            raise Failure(self._told(error), "unsent") from None
        except TimeoutError:
            raise Failure(
                f"no whole reply within the timeout of {timeout:g} s", "passing"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise Failure(self._told(error), "passing") from None

    def _told(self, error: Exception) -> str:
        return self.credentials.safe(f"{type(error).__name__}: {error}")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        limit = self._settings.max_reply * 1e6
        if (response.content_length or 0) <= limit:
            content = await _start_of(response, limit)
            if len(content) <= limit:
                return content
        raise Failure(
            f"the reply is larger than the limit of {limit / 1e6:g} MB: lower batch, or raise "
            "max_reply",
            "lasting",
        )

    async def _rejection(self, response: aiohttp.ClientResponse) -> Exception:
        status, settings = response.status, self._settings
        if status < 400:
            place = re.split("[?#]", response.headers.get("Location", "another address"))[0]
            return Halt(
                f"{settings.url} redirects to {self.credentials.safe(place)}. Redirects are not "
                "followed, since images and the token would go with them: if you trust that "
                "address, give it as the URL"
            )
        said = (await _start_of(response, _ERROR_BYTES)).decode(errors="replace")
        text = f"HTTP {status} {self.credentials.safe(said)}".strip()
        # TorchServe answers a bad or expired token with 400.
        expired = settings.preset == "torchserve" and status == 400 and "token" in said.lower()
        if status in (401, 402, 403, 407) or expired:
            advice = (
                f"Check the token in {settings.token_env}, and its quota"
                if settings.token_env
                else "No token was sent: export one, and name its variable with token_env"
            )
            return Halt(f"{settings.url} refused access ({text}). {advice}")
        if status in (408, 429) or (status >= 500 and status not in (501, 505)):
            wait = _retry_after(response.headers.get("Retry-After", ""))
            if wait > settings.max_wait:
                return Halt(
                    f"{settings.url} asks for a pause of {wait:.0f} s ({text}), and max_wait is "
                    f"{settings.max_wait:g} s"
                )
            self._paused_until = max(self._paused_until, time.monotonic() + wait)
            return Failure(text, "busy" if status == 429 or wait else "passing", status)
        return Failure(text, "lasting", status)


async def _start_of(response: aiohttp.ClientResponse, limit: float) -> bytes:
    """The whole body, or just over `limit` bytes of it."""
    content = bytearray()
    while len(content) <= limit and (chunk := await response.content.readany()):
        content += chunk
    return bytes(content)


def _retry_after(value: str) -> float:
    """Seconds from a number or an HTTP date, and 0 from anything else."""
    if re.fullmatch(r"\d+(\.\d+)?", value, re.ASCII):
        return float(value)
    try:
        return max(email.utils.parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except ValueError, OverflowError:
        return 0


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
