"""Endpoint benchmarks, against servers that this script starts on 127.0.0.1.

throughput: requests a second to a server that takes 50 ms, as a share of what 16 connections allow.
tagging: DifAttack's API protocol, against a tagging server that answers as Imagga does.
"""

import argparse
import asyncio
import contextlib
import io
import math
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from aiohttp import web
from cases import HUB, NIPS, RUNS, SMALL
from PIL import Image
from run import query_line

import feint
from feint.audit.options import Inputs

LATENCY, CONNECTIONS = 0.05, 16
TAGGER, THRESHOLD = HUB["resnet18"], 7


def slow_server(busy) -> web.Application:
    """Never fooled, so that every image stays in the run. `busy` is [requests, first, last]."""

    async def predict(request: web.Request) -> web.Response:
        busy[1] = busy[1] or time.perf_counter()
        shade = sum((await request.read())[-24:]) / 10**5
        await asyncio.sleep(LATENCY)
        busy[0], busy[2] = busy[0] + 1, time.perf_counter()
        return web.json_response([0.7 + shade, 0.2 - shade, 0.1])

    app = web.Application()
    app.router.add_post("/predictions/slow", predict)
    return app


def tagging_server() -> web.Application:
    """Words with independent confidences, to four decimals, for as many as pass a threshold."""
    import timm

    module = timm.create_model(TAGGER, pretrained=True).eval().to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(module.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    info = timm.data.ImageNetInfo()
    words = [info.index_to_description(index).split(",")[0] for index in range(1000)]

    async def tags(request: web.Request) -> web.Response:
        file = (await request.post())["image"].file
        pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(file.read())))) / 255
        with torch.no_grad():
            logits = module((pixels.permute(2, 0, 1)[None] - mean) / std)[0]
        confidences, indices = (100 * torch.sigmoid((logits - 10) / 2)).sort(descending=True)
        found = [
            {"confidence": round(confidence, 4), "tag": {"en": words[index]}}
            for confidence, index in zip(confidences.tolist(), indices.tolist(), strict=True)
            if confidence >= THRESHOLD
        ]
        return web.json_response({"result": {"tags": found}, "status": {"type": "success"}})

    app = web.Application()
    app.router.add_post("/v2/tags", tags)
    return app


def _serve(listener: socket.socket, make: Callable[..., web.Application], *arguments) -> None:
    web.run_app(make(*arguments), sock=listener, print=None)


@contextlib.contextmanager
def serving(make: Callable[..., web.Application], *arguments, port: int = 0) -> Iterator[str]:
    """The address of a server in a process of its own."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        process = multiprocessing.Process(target=_serve, args=(listener, make, *arguments))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.join()


def throughput(counts: list[int], side: int, seconds: float) -> None:
    """Whole runs of Square, timed by the server from its first request to its last reply."""
    allowed, busy = CONNECTIONS / LATENCY, multiprocessing.RawArray("d", 3)
    with serving(slow_server, busy) as address:
        for count in counts:
            busy[:] = 0, 0, 0
            with tempfile.TemporaryDirectory() as out:
                feint.attack(
                    f"{address}/predictions/slow",
                    torch.randint(256, (count, 3, side, side), dtype=torch.uint8),
                    out=out,
                    attack="square",
                    queries=max(2, round(seconds * allowed / max(count, CONNECTIONS))),
                    surrogate="none",
                    endpoint={"connections": CONNECTIONS, "rate": "inf"},
                )
            requests, first, last = busy
            rate = requests / (last - first)
            # Each step waits for all its replies, so its last round leaves connections idle.
            ceiling = count / (CONNECTIONS * math.ceil(count / CONNECTIONS))
            print(
                f"{count} images at {side} px | {rate:.0f} a second | {rate / allowed:.0%} | "
                f"at most {ceiling:.0%} in whole steps",
                flush=True,
            )


def tagging(attacks: list[str], images: int, port: int) -> None:
    goals = {"remove the top three": {"remove_top": 3}, "runner-up": {"target": "runner-up"}}
    # Without labels, since the paper's goals are about whatever the service sees.
    items = Inputs(**NIPS.options).read(NIPS.path).items[NIPS.half :][:images]
    pixels = torch.stack([item.pixels((224, 224), 3) for item in items])
    with serving(tagging_server, port=port) as address:
        for attack in attacks:
            for goal, options in goals.items():
                run = feint.attack(
                    f"{address}/v2/tags",
                    pixels,
                    out=RUNS / "report" / "tagging" / f"{attack}-{goal}-{images}".replace(" ", "-"),
                    attack=attack,
                    surrogate=SMALL if attack == "auto" else "none",
                    eps="12/255",
                    queries=500,
                    endpoint={"rate": "inf", "timeout": 120},
                    **options,
                )
                print(f"{goal} | {attack} | {query_line(run)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("throughput")
    speed.add_argument("--images", dest="counts", type=int, nargs="+", default=[8, 16, 24, 256])
    speed.add_argument("--side", type=int, default=32)
    speed.add_argument("--seconds", type=float, default=10, help="about so long for each row")
    speed.set_defaults(command=throughput)
    tags = commands.add_parser("tagging")
    tags.add_argument("--attack", dest="attacks", nargs="+", default=["auto", "square"])
    tags.add_argument("--images", type=int, default=10)
    tags.add_argument("--port", type=int, default=8741, help="runs resume only on the same one")
    tags.set_defaults(command=tagging)
    given = vars(parser.parse_args())
    given.pop("command")(**given)


if __name__ == "__main__":
    main()
