"""An endpoint as a model's function: it blocks, while a thread of its own runs the requests."""

import asyncio
import contextlib
import math
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from torch import Tensor

from feint.core.answers import Answers
from feint.core.errors import Halt
from feint.models.endpoints.client import Call, Client
from feint.models.endpoints.settings import Settings
from feint.models.endpoints.wire import Format, as_sent


class Endpoint:
    """A `Remote`. Threads may call it at once, and it can be pickled, without its token."""

    format: Format

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.allowance: int | None = None
        self._share = 1.0
        self._session: _Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def __call__(self, inputs: Tensor) -> Answers:
        count = len(inputs)
        spare = math.inf if self.allowance is None else self.allowance - count
        if spare < 0:
            raise Halt("the next queries would pass --max-total-queries: raise it to go on")
        images = as_sent(inputs.detach().float().cpu().numpy(), self.format.datatype)
        call = Call(self.format, images, spare)
        try:
            if count:
                self._run(lambda client: client.answer(call))
        except Halt as halt:
            raise Halt(str(halt), call.sent) from None
        return Answers([call.replies.get(row) for row in range(count)], call.sent, call.faults)

    def fetch(self, url: str) -> Any:
        return self._run(lambda client: client.fetch(url))

    @property
    def takes_files(self) -> bool:
        """Whether it is sent PNG files, which the server preprocesses itself."""
        return self.format.datatype == "bytes"

    @property
    def connections(self) -> int:
        return max(1, math.floor(self.settings.connections * self._share + 1e-9))

    @property
    def parallel(self) -> int:
        """Without a stated batch, a request holds at least four images of up to 288 px."""
        return self.connections * ((self.settings.batch or 4) if self.format.batches else 1)

    def requests(self, images: int) -> int:
        """Every try made alone, as many controls, and the batch that was split."""
        return images * (2 * (self.settings.retries + 1) + self.format.batches)

    def share(self, fraction: float) -> None:
        self.close()
        self._share = fraction

    def close(self) -> None:
        """Drop the connections. A later call makes new ones."""
        session, self._session = self._session, None
        if session:
            session.close()

    def _run[T](self, job: Callable[[Client], Awaitable[T]]) -> T:
        with _STARTING:
            if self._session is None:
                self._session = _Session(self.settings, self._share, self.connections)
            session = self._session
        return _wait(session.loop, lambda: job(session.client))


_STARTING = threading.Lock()


class _Session:
    """An event loop apart from the caller's, who may be in one already, as a notebook is."""

    def __init__(self, settings: Settings, share: float, connections: int) -> None:
        async def connect() -> Client:
            return Client(settings, share, connections)

        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_serve, args=[self.loop], daemon=True)
        thread.start()
        try:
            self.client = _wait(self.loop, connect)
        except BaseException:
            self.loop.call_soon_threadsafe(self.loop.stop)
            raise
        self.close = weakref.finalize(self, _stop, self.loop, self.client, thread)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, client: Client, thread: threading.Thread) -> None:
    async def finish() -> None:
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await client.link.close()
        loop.stop()

    asyncio.run_coroutine_threadsafe(finish(), loop)
    if thread is not threading.current_thread():  # The garbage collector may run in either.
        thread.join(2)


def _wait[T](loop: asyncio.AbstractEventLoop, job: Callable[[], Awaitable[T]]) -> T:
    async def run() -> T:
        return await job()

    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        while True:
            # Windows delivers Ctrl-C only between waits.
            with contextlib.suppress(TimeoutError):
                future.exception(0.2)
                break
        return future.result()
    finally:
        future.cancel()
