"""Whole runs against endpoints that fail, seen from the server and from the run folder."""

import base64
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import stand_ins as s
from endpoint_tools import QUICK, SECRET, always, connect, serve  # noqa: F401
from toys import Whole, pictures, spent, verdicts
from typer.testing import CliRunner

import feint
from feint.cli.app import app
from feint.core.errors import Halt
from feint.models.endpoints.presets import PRESETS
from feint.models.endpoints.settings import Settings

# ruff: noqa: F811

IMAGES = pictures(8)
LABELS = Whole()(IMAGES).argmax(1)
OPTIONS = {"attack": "square", "eps": "16/255", "queries": 30}


def outcomes(run):
    """What does not depend on the way to the model."""
    return {
        row.image: (row.status, row.label, row.prediction, row.queries, pixels)
        for row, (_, pixels) in zip(run.rows, verdicts(run).values(), strict=True)
    }


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    run = feint.attack(Whole(), IMAGES, LABELS, out=tmp_path_factory.mktemp("local"), **OPTIONS)
    assert {row.status for row in run.rows} == {"fooled", "resisted"}
    return outcomes(run)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The arguments of `feint attack` for a URL, with a token."""
    monkeypatch.setenv("MY_TOKEN", SECRET)
    np.savez(tmp_path / "images.npz", images=IMAGES.numpy(), labels=LABELS.numpy())
    options = [f"--{key}={value}" for key, value in OPTIONS.items()]
    return lambda url, *more: [
        *("attack", url, str(tmp_path / "images.npz"), f"--out={tmp_path / 'run'}", *options),
        *("--endpoint", "token_env=MY_TOKEN,rate=inf,backoff=0.001", *more),
    ]


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        (s.OpenInference(), {}),
        (s.OpenInference(True, "UINT8", (-1, 12, 12, 3)), {}),
        (s.TFServing(), {}),
        (s.MLflow(), {}),
        (s.TorchServe(), {"classes": 4}),
        (s.HuggingFace(), {"preset": "hugging-face", "classes": s.NAMES}),
        (s.Imagga(), {"classes": s.NAMES}),
    ],
)
def test_every_preset_finds_examples_that_fool_the_model_itself(format, settings, serve, fresh):
    server = serve(format)
    run = feint.attack(
        server.url, IMAGES, LABELS, out=fresh(), endpoint=QUICK | settings, **OPTIONS
    )
    assert {row.status for row in run.rows} == {"fooled", "resisted"}
    assert spent(run) == len(server.seen)
    assert feint.verify(run.path, Whole()).ok


@pytest.mark.parametrize("settings", [{"batch": 1, "connections": 8}, {"batch": 4}])
def test_with_a_fifth_of_requests_failing_the_verdicts_are_the_same(settings, local, serve, fresh):
    draws, failures = random.Random(0), []
    mishaps = itertools.cycle([s.status(429), s.status(503), s.reset, s.stall, s.broken_json])

    def trouble(request):
        if draws.random() < 0.2:
            failures.append(next(mishaps))
            return failures[-1]
        return None

    server = serve(s.MLflow(), trouble=trouble)
    settings = QUICK | settings | {"timeout": 0.4}
    run = feint.attack(server.url, IMAGES, LABELS, out=fresh(), endpoint=settings, **OPTIONS)
    assert len(set(failures)) == 5
    assert outcomes(run) == local
    assert spent(run) == len(server.seen)


def test_an_image_that_the_server_fails_on_is_an_error_and_not_resisted(local, serve, fresh):
    """Its clean image is answered, and nothing near it."""
    name = next(name for name, outcome in local.items() if outcome[0] == "resisted")
    clean = IMAGES[sorted(local).index(name)]

    def trouble(request):
        distance = (request.images - clean).abs().flatten(1).amax(1)
        return ((distance > 0) & (distance < 0.1)).any() and s.status(500, b"worker died")

    server = serve(s.MLflow(), trouble=trouble)
    run = feint.attack(server.url, IMAGES, LABELS, out=fresh(), endpoint=QUICK, **OPTIONS)
    (error,) = [row for row in run.rows if row.status == "error"]
    assert error.image == name
    assert "500 worker died" in error.reason
    assert outcomes(run) | {name: None} == local | {name: None}
    assert spent(run) == len(server.seen)


def die(request):
    request.server.stop()
    request.close_connection = True


def expire(request):
    request.answer(401, f"{request.headers['Authorization']} has expired".encode())


@pytest.mark.parametrize(("mishap", "cause"), [(die, "does not answer"), (expire, "MY_TOKEN")])
def test_a_dead_server_or_a_bad_token_stops_the_run_resumably(
    mishap, cause, local, serve, command, tmp_path
):
    results = tmp_path / "run" / "results.jsonl"
    server = serve(
        s.MLflow(), trouble=lambda request: results.exists() and results.read_text() and mishap
    )
    stopped = CliRunner().invoke(app, command(server.url))
    assert stopped.exit_code == 3
    assert cause in stopped.output
    kept = outcomes(feint.Run.open(tmp_path / "run"))
    assert 0 < len(kept) < len(local)
    assert kept.items() <= local.items()

    server.stop()
    before = len(server.seen)
    server = serve(s.MLflow(), port=server.server_port)
    resumed = CliRunner().invoke(app, command(server.url, "--endpoint", "connections=1,batch=2"))
    assert resumed.exit_code == 0
    assert outcomes(feint.Run.open(tmp_path / "run")) == local
    assert spent(feint.Run.open(tmp_path / "run")) == before + len(server.seen)
    assert server.requests[0][1]["Authorization"] == f"Bearer {SECRET}"
    assert "Zq81" not in stopped.output + resumed.output


def test_no_file_of_the_run_holds_the_token(serve, command, tmp_path):
    def trouble(request):
        bad = (request.images == IMAGES[5]).flatten(1).all(1).any()
        return bad and s.status(400, f"cannot do {request.path}".encode())

    url = serve(s.MLflow(), trouble=trouble).url
    result = CliRunner().invoke(app, command(url, "--endpoint", "query.key={token}"))
    assert result.exit_code == 0
    files = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    everything = b"".join([*files, result.output.encode()])
    assert b"cannot do /invocations?key=[hidden]" in everything
    assert b"Zq81" not in everything


def test_the_total_cap_holds_with_retries(serve, fresh):
    server = serve(
        s.MLflow(), trouble=lambda request: len(server.batches) % 3 == 0 and s.status(503)
    )
    with pytest.raises(Halt, match="--max-total-queries"):
        feint.attack(
            server.url, IMAGES, out=fresh(), endpoint=QUICK, max_total_queries=60, **OPTIONS
        )
    assert 60 - len(IMAGES) < len(server.seen) <= 60


def test_the_manual_s_examples_work(serve, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parent.parent / "docs" / "endpoints.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(example.replace("http://127.0.0.1:5000/invocations", serve(s.MLflow()).url), {})
    assert "square" in capsys.readouterr().out

    (example,) = re.findall(r"```toml\n(.*?)```", page, re.S)
    Path("shop.toml").write_text(example)
    (reply,) = re.findall(r"```json\n(.*?)```", page, re.S)
    server = serve(
        s.Custom(
            lambda *_: json.loads(reply),
            lambda request: s.unpng(base64.b64decode(request.json()["image"]["content"])),
        )
    )
    assert connect("shop.toml", url=server.url)(IMAGES[:1]).replies == [
        {"boot": 0.91, "clog": 0.06}
    ]
    assert server.requests[0][1]["X-Api-Key"] == SECRET
    assert [name for name in (*Settings.model_fields, *PRESETS) if f"`{name}`" not in page] == []


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_does_not_wait_for_a_stalled_request(serve, command):
    waiting = threading.Event()
    server = serve(s.MLflow(), trouble=always(lambda request: (waiting.set(), s.stall(request))))
    arguments = [sys.executable, "-m", "feint", *command(server.url, "--endpoint", "timeout=3600")]
    # A shell's background jobs inherit an ignored SIGINT.
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **heed) as process:
        try:
            assert waiting.wait(120)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in errors
