"""The two kinds of Ray actor: workers, and the hub through which they report and spend."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from feint.audit.engagement import Engagement
from feint.audit.request import Request
from feint.audit.runner import Runner
from feint.audit.summary import Key, Row
from feint.core.errors import Halt, Refusal
from feint.core.files import differences
from feint.engine.line import Allowance

Event = tuple[str, tuple[Any, ...]]
"""A method of the store, and its arguments."""


class Hub:
    def __init__(self, allowance: Allowance | None) -> None:
        self._allowance, self._stopped = allowance, False
        self._events: list[Event] = []

    def take(self, wanted: int) -> int:
        assert self._allowance
        return self._allowance.take(wanted)

    def post(self, event: Event) -> None:
        self._events.append(event)

    def drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def stop(self) -> None:
        self._stopped = True

    def stopped(self) -> bool:
        return self._stopped


@dataclass
class _Link:
    """A worker's sink and purse."""

    hub: Any
    radii: Sequence[float] | None
    done: set[Key]
    asked: float = 0.0

    def add(self, row: Row, *images: bytes) -> None:
        self._call("post", ("add", (row, *images)))
        self.done.update(one.key for one in row.with_larger(self.radii))

    def owe(self, victim: str, image: str | None, queries: int) -> None:
        self._call("post", ("owe", (victim, image, queries)))

    def tell(self, activity: str) -> None:
        if time.monotonic() > self.asked + 0.5:
            self.asked = time.monotonic()
            if self._call("stopped"):
                raise Halt("another worker had to stop")

    def take(self, wanted: int) -> int:
        return self._call("take", wanted)

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        return ray.get(getattr(self.hub, method).remote(*arguments))


class Worker:
    def __init__(
        self, orders: tuple[Request, Any, Any], hub: Any, capped: bool, share: float, threads: int
    ) -> None:
        self._request, self._settings, self._learned = orders
        self._link = _Link(hub, self._settings["radii"], set())
        self._capped, self._share = capped, share
        torch.set_num_threads(threads)

    def run(self, places: list[int], done: set[Key]) -> Halt | Refusal | None:
        """Why the whole run must stop, if it must."""
        self._link.done = done
        try:
            self._runner.run(places)
        except (Halt, Refusal) as error:
            return type(error)(str(error))
        return None

    @functools.cached_property
    def _runner(self) -> Runner:
        plan = self._request.plan()
        theirs, ours = self._settings, plan.manifest()["settings"]
        # A pickled function does not keep its fingerprint, and needs none: it is the same object.
        loaded = [
            (stored, found)
            for kind in ("victims", "surrogates")
            for stored, found in zip(theirs[kind], ours[kind], strict=True)
            if stored["source"]
        ]
        pairs = [*loaded, (theirs["images"], ours["images"])]
        if changed := [text for pair in pairs for text in differences(*pair)]:
            raise Halt(f"a worker finds other files at the same paths ({'; '.join(changed)})")
        engagements = [Engagement(plan, victim) for victim in plan.victims]
        for engagement, learned in zip(engagements, self._learned, strict=True):
            if engagement.victim.remote:
                engagement.victim.remote.share(self._share)
            engagement.adopt(learned)
            engagement.line.purse = self._link if self._capped else None
            engagement.prepare()
        return Runner(engagements, self._link)
