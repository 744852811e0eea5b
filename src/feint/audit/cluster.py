"""Cohorts on Ray workers. The driver alone writes the run folder."""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from feint.audit.engagement import Engagement
from feint.audit.request import Request
from feint.audit.runner import pending_spans
from feint.audit.store import Store
from feint.audit.worker import Hub, Worker
from feint.core.console import note
from feint.core.errors import Halt, Refusal, describe
from feint.engine.line import Allowance

_MOST_DEATHS = 3
"""Of the workers that one group of images is given to."""
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextlib.contextmanager
def connected(address: str | None, workers: int | None) -> Iterator[Any]:
    """Ray, on the caller's own connection, the named cluster, or a new one on loopback."""
    if address is None:
        # Ray reads these as it is imported. Without the first it listens on every interface.
        os.environ.update(_ON_LOOPBACK | dict(os.environ))
    try:
        import ray
    except ImportError:
        raise Refusal("--workers and --ray need Ray: pip install 'feint[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    local = {"num_cpus": workers, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        if address:
            ray.init(address, logging_level="error")
        else:
            # Ray's API server asks cloud metadata addresses where it runs, even with its usage
            # statistics and its dashboard off. Nothing here needs it, and no setting leaves it out.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init("local", logging_level="error", **local)
    except (ConnectionError, ValueError) as error:
        raise Refusal(f"no Ray cluster at '{address}' ({describe(error)})") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def run_on_cluster(
    ray: Any,
    request: Request,
    engagements: Sequence[Engagement],
    store: Store,
    allowance: Allowance | None,
) -> None:
    plan, resources = engagements[0].plan, ray.cluster_resources()
    gpus = 0 if str(plan.options.device) == "cpu" else int(resources.get("GPU", 0))
    count = plan.options.workers or gpus or int(resources.get("CPU", 1))
    # Each worker needs a connection of its own, and the endpoint's limit is for all together.
    count = min([count, *(v.remote.connections for v in plan.victims if v.remote)])
    waiting = collections.deque(
        (span, 0) for span in pending_spans(plan, store.done, allowance, count)
    )
    cores = resources.get("CPU", 1) if plan.options.ray else os.cpu_count() or 1
    needs = {"num_cpus": min(1, resources.get("CPU", 1) / count), "num_gpus": min(1, gpus / count)}
    hub = ray.remote(num_cpus=0)(Hub).remote(allowance)
    orders = ray.put((request, plan.manifest()["settings"], [one.learned() for one in engagements]))
    kind = ray.remote(**needs)(Worker)

    def hire() -> Any:
        return kind.remote(
            orders, hub, allowance is not None, 1 / count, max(1, int(cores / count))
        )

    idle = [hire() for _ in range(min(count, len(waiting)))]
    busy: dict[Any, tuple[Any, list[int], int]] = {}
    stop: Exception | None = None
    try:
        while busy or (waiting and not stop):
            while idle and waiting and not stop:
                worker, (places, deaths) = idle.pop(), waiting.popleft()
                names = {plan.pictures.chosen.items[place].name for place in places}
                done = {key for key in store.done if key[0] in names}
                busy[worker.run.remote(places, done)] = worker, places, deaths
            finished, _ = ray.wait([*busy], timeout=0.2)
            _collect(ray.get(hub.drain.remote()), store)
            for call in finished:
                worker, places, deaths = busy.pop(call)
                try:
                    error = ray.get(call)
                except ray.exceptions.RayActorError as death:
                    note("A worker died. Its unfinished images go to a new one.")
                    waiting.appendleft((places, deaths + 1))
                    error, worker = None, hire()
                    if deaths + 1 == _MOST_DEATHS:
                        error = Halt(f"workers keep dying: {describe(death)}")
                idle.append(worker)
                if error and not stop:
                    stop = error
                    hub.stop.remote()
    finally:
        for worker in idle + [worker for worker, _, _ in busy.values()]:
            ray.kill(worker)
    if stop:
        raise stop


def _collect(events: Sequence[tuple[str, tuple[Any, ...]]], store: Store) -> None:
    for method, arguments in events:
        getattr(store, method)(*arguments)
    store.tell("on workers")
