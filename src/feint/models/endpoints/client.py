"""Getting an answer for every image: retries, and telling a bad image from a dead server.

A request that keeps failing proves nothing by itself. So an image that the server has answered
before is sent again as a control. If that is answered, the fault is the image's; if not, the run
halts, and no image is blamed for the server.
"""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feint.core.answers import Answer
from feint.core.errors import Halt, Refusal
from feint.models.endpoints.link import Failure, Link, Message
from feint.models.endpoints.settings import Settings
from feint.models.endpoints.wire import Array, Format, Misfit, parse

_LEAST_TRIES = 3
"""Before a server is given up, however long each try took."""
_BATCH, _BATCH_VALUES = 32, 1_000_000
"""The most images, and numbers, in a request by default."""


@dataclass
class Call:
    """One call of the model, as far as it has come."""

    format: Format
    images: Array
    spare: float
    """How many images may be sent beyond each one's first time."""
    replies: dict[int, Answer] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    sent: list[int] = field(init=False)
    stop: Exception | None = None
    """What ended the call. Requests that were waiting for a slot raise it too, and stay unsent."""

    def __post_init__(self) -> None:
        self.sent = [0] * len(self.images)

    def bill(self, rows: list[int]) -> None:
        if self.stop:
            raise self.stop
        again = sum(self.sent[row] > 0 for row in rows)
        if again > self.spare:
            raise Halt("one more retry would pass --max-total-queries: raise it to go on")
        self.spare -= again
        for row in rows:
            self.sent[row] += 1

    def refund(self, rows: list[int]) -> None:
        for row in rows:
            self.sent[row] -= 1
            self.spare += self.sent[row] > 0


class Client:
    """It is made, used and closed in one event loop. Calls may overlap."""

    def __init__(self, settings: Settings, share: float, connections: int) -> None:
        self._settings, self.link = settings, Link(settings, share)
        # A request keeps its slot while it backs off, so that an ailing server gets fewer.
        self._slots, self._checking = asyncio.Semaphore(connections), asyncio.Lock()
        self._batch = settings.batch or _BATCH
        self._largest = 0
        """The most images that were answered in one request."""
        self._jitter = random.Random()
        self._control: Array | None = None
        """The last image that was answered."""
        self._asked = self._answered = -math.inf
        """When that was sent, and when its answer came."""

    async def fetch(self, url: str) -> Any:
        """The JSON at a URL, or None if the server has none there."""

        async def get() -> Any:
            await self.link.turn()
            reply = await self.link.exchange(url, Message(), self._settings.timeout / 2)
            return self._decoded(parse, reply.content)

        try:
            return await self._insist(get, iter(range(self._settings.retries + 1)))
        except Failure as failure:
            if failure.kind == "lasting":
                return None
            raise self._down(failure) from None

    async def answer(self, call: Call) -> None:
        size = self._batch if call.format.batches else 1
        if not self._settings.batch:
            size = max(1, min(size, _BATCH_VALUES // call.images[0].size))
        count = len(call.images)
        parts = np.array_split(np.arange(count), math.ceil(count / size))
        await _together(self._settle(call, rows.tolist(), 0) for rows in parts)

    async def _settle(self, call: Call, rows: list[int], used: int) -> None:
        """Give each row an answer or a fault. `used` tries are already spent on them."""
        async with self._slots:
            try:
                failure, used = await self._persist(call, rows, used)
            except Exception as error:
                call.stop = error
                raise
        if failure is None:
            return
        if len(rows) == 1:
            call.faults[rows[0]] = f"the endpoint fails on this image: {failure}"
            return
        await _together(self._settle(call, [row], used) for row in rows)
        suspect = failure.kind == "lasting" or len(rows) > self._largest
        if suspect and all(row in call.replies for row in rows):
            self._batch = min(self._batch, len(rows) // 2)  # Only its size was wrong.

    async def _persist(self, call: Call, rows: list[int], used: int) -> tuple[Failure | None, int]:
        """Retry until they are answered, a batch had better be split, or an image is at fault."""
        settings, began, strikes, checked = self._settings, time.monotonic(), 0, False
        controls = iter(range(settings.retries + 1))
        while True:
            used += 1
            try:
                answers = await self._send(call, rows, call.images[rows], settings.timeout)
                call.replies.update(zip(rows, answers, strict=True))
                return None, used
            except Failure as error:
                failure = error
            strikes += failure.kind in ("passing", "lasting")
            last = used > settings.retries or failure.kind == "lasting"
            silent = time.monotonic() - max(began, self._answered) > settings.patience
            if failure.kind == "unsent" and (last or silent or self._never_there(used)):
                raise self._down(failure)
            if last and not strikes:
                raise self._down(failure)
            if len(rows) > 1 and strikes and (last or silent or strikes > 1):
                return failure, used
            if last or (silent and failure.kind == "passing" and not checked):
                await self._check(call, rows, failure, controls)
                checked = True
            if last:
                return failure, used
            await self._back_off(used)

    async def _check(
        self, call: Call, rows: list[int], failure: Failure, tries: Iterator[int]
    ) -> None:
        """Raise unless the server answers a request that is made after this failure."""
        failed = time.monotonic()
        async with self._checking:
            if self._asked > failed:
                return
            image, timeout = np.zeros_like(call.images[rows]), self._settings.timeout
            usual = 0.0
            if self._control is not None:
                image, usual = self._control, self._answered - self._asked
            timeout = min(timeout, max(timeout / 4, 4 * usual, 1))
            try:
                await self._insist(lambda: self._send(call, rows, image, timeout), tries)
            except Failure as again:
                if again.kind == "lasting" and self._control is None:
                    told = failure if failure.kind == "lasting" else again
                    raise Refusal(
                        f"{call.format.url} gave no usable answer for input of shape "
                        f"{list(image.shape)}, as preset {self._settings.preset}: {told}"
                    ) from None
                raise self._down(failure if failure.kind == again.kind else again) from None

    async def _insist[T](self, attempt: Callable[[], Awaitable[T]], tries: Iterator[int]) -> T:
        """Repeat a request that a working server would answer, for as long as patience lasts."""
        began, failure = time.monotonic(), Failure("too many requests failed", "passing")
        for made, _ in zip(itertools.count(), tries):
            if made:
                await self._back_off(made)
            try:
                return await attempt()
            except Failure as error:
                failure = error
            tired = made + 1 >= _LEAST_TRIES and time.monotonic() - began > self._settings.patience
            absent = failure.kind == "unsent" and self._never_there(made + 1)
            if failure.kind == "lasting" or absent or (tired and failure.kind != "busy"):
                break
        raise failure

    async def _send(
        self, call: Call, rows: list[int], images: Array, timeout: float
    ) -> list[Answer]:
        """One request, which is billed to `rows` unless it is known not to have left."""
        await self.link.turn()
        request = call.format.request(images, self.link.credentials)
        call.bill(rows)
        asked = time.monotonic()
        try:
            reply = await self.link.exchange(call.format.url, request, timeout)
        except Failure as failure:
            if failure.kind == "unsent":
                call.refund(rows)
            raise
        answers = self._decoded(call.format.answers, reply, len(images))
        self._control, self._asked, self._answered = images[:1], asked, time.monotonic()
        self._largest = max(self._largest, len(images))
        return answers

    def _decoded[T](self, decode: Callable[..., T], *arguments: Any) -> T:
        try:
            return decode(*arguments)
        except (ValueError, RecursionError) as error:
            text = self.link.credentials.safe(str(error))
            if not isinstance(error, Misfit):
                raise Failure(text, "passing") from None
            # Once a reply has fitted, the settings are right and the server has slipped.
            kind: Any = "lasting" if self._control is None else "passing"
            raise Failure(f"the reply does not fit: {text}", kind) from None

    async def _back_off(self, tries: int) -> None:
        longest = self._settings.backoff * 2 ** min(tries - 1, 4)
        await asyncio.sleep(longest * self._jitter.uniform(0.5, 1))

    def _never_there(self, tries: int) -> bool:
        return self._control is None and tries >= _LEAST_TRIES

    def _down(self, failure: Failure) -> Halt:
        url = self._settings.url
        if failure.kind == "busy":
            return Halt(f"{url} stays too busy ({failure}): lower rate or connections")
        return Halt(f"{url} does not answer ({failure}): check the URL, and that the server is up")


async def _together(jobs: Iterable[Any]) -> None:
    """The first exception cancels the other jobs, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
