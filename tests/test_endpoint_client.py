"""How the client treats a server that is slow, failing or hostile, and how it keeps a token."""

import asyncio
import base64
import email.utils
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_ins as s
from endpoint_tools import SECRET, always, connect, first, serve  # noqa: F401
from toys import Whole, pictures

from feint import Refusal
from feint.core.errors import Halt
from feint.models.endpoints import open_endpoint

# ruff: noqa: F811

IMAGES = pictures(8)
BEST = Whole()(IMAGES).argmax(1).tolist()
MISHAPS = {
    "429": s.status(429),
    "500": s.status(500),
    "503": s.status(503, Retry_After="soon"),
    "reset": s.reset,
    "stall": s.stall,
    "trickle": s.trickle,
    "cut short": s.cut_short,
    "broken JSON": s.broken_json,
    "endless nesting": s.status(200, b"[" * 100_000),
}


def labels(answers):
    return [
        reply if reply is None else max(reply, key=reply.get)
        if isinstance(reply, dict) else int(reply.argmax())
        for reply in answers.replies
    ]  # fmt: skip


def poisoned(mishap):
    """Trouble for any request that holds image 3."""
    return lambda request: (request.images == IMAGES[3]).flatten(1).all(1).any() and mishap


@pytest.mark.parametrize("name", MISHAPS)
def test_a_failed_request_is_repeated_and_counted(name, serve):
    server = serve(s.MLflow(), trouble=first(MISHAPS[name]))
    answers = connect(server, timeout=0.5)(IMAGES)
    assert labels(answers) == BEST
    assert min(answers.sent) >= 2
    assert sum(answers.sent) == len(server.seen)


@pytest.mark.parametrize("format", [s.MLflow(), s.TorchServe()])
@pytest.mark.parametrize("mishap", [s.status(400), s.status(503), s.reset, s.broken_json, s.flood])
def test_an_image_that_alone_keeps_failing_is_a_fault(format, mishap, serve):
    server = serve(format, trouble=poisoned(mishap))
    ask = connect(server, retries=3, max_reply=0.1)
    answers = ask(IMAGES)
    assert labels(answers) == [*BEST[:3], None, *BEST[4:]]
    assert list(answers.faults) == [3]
    assert sum(answers.sent) == len(server.seen)
    assert max(answers.sent) <= ask.model.function.requests(1)


def test_a_first_image_that_fails_is_told_from_a_failing_server(serve):
    answers = connect(serve(s.MLflow(), trouble=poisoned(s.status(400, b"too dark"))))(IMAGES[3:4])
    assert "400 too dark" in answers.faults[0]


@pytest.mark.parametrize(
    "mishap", [s.status(400), s.status(404), s.status(429), s.status(503), s.reset, s.stall]
)
def test_a_server_that_breaks_midway_halts_and_no_image_is_blamed(mishap, serve):
    server = serve(s.TorchServe(), trouble=lambda request: len(server.seen) > 4 and mishap)
    limits = {"timeout": 0.5, "patience": 0.1} if mishap is s.stall else {}
    ask = connect(server, connections=1, retries=2, **limits)
    with pytest.raises(Halt, match=r"does not answer|too busy") as halt:
        ask(IMAGES)
    assert sum(halt.value.sent) == len(server.seen) <= 4 + ask.model.function.requests(1)


def test_requests_that_reach_no_server_are_not_counted(serve):
    server = serve(s.MLflow())
    server.stop()
    with pytest.raises(Halt, match="does not answer") as halt:
        connect(server)(IMAGES)
    assert halt.value.sent == [0] * 8


@pytest.mark.parametrize("code", [413, 500])
def test_a_batch_that_is_too_large_shrinks_for_good(code, serve):
    server = serve(s.MLflow(), trouble=lambda request: len(request.images) > 2 and s.status(code))
    ask = connect(server)
    calls = [ask(IMAGES) for _ in range(3)]
    assert [labels(answers) for answers in calls] == [BEST] * 3
    assert calls[-1].sent == [1] * 8


@pytest.mark.parametrize("allowance", [7, 8, 15, 16, 23, 24])
def test_the_allowance_is_never_passed(allowance, serve):
    server = serve(s.MLflow(), trouble=first(s.status(429), s.status(429)))
    ask = connect(server)
    ask.model.function.allowance = allowance
    if allowance < 24:
        with pytest.raises(Halt, match="--max-total-queries") as halt:
            ask(IMAGES)
        assert sum(halt.value.sent or []) == len(server.seen)
    else:
        assert labels(ask(IMAGES)) == BEST
    assert len(server.seen) == allowance // 8 * 8


@pytest.mark.parametrize("share", [1, 0.5])
def test_connections_are_filled_bounded_and_reused(share, serve):
    """The server answers only when as many requests wait as are allowed."""
    full = threading.Barrier(int(4 * share), timeout=20)
    server = serve(s.TorchServe(), lambda pixels: (full.wait(), Whole()(pixels))[1])
    ask = connect(server, connections=4, retries=0)
    ask.model.function.share(share)
    with ThreadPoolExecutor(3) as callers:
        assert [labels(answers) for answers in callers.map(ask, [IMAGES] * 3)] == [BEST] * 3
    assert len(server.sockets) == full.parties


@pytest.mark.parametrize(("settings", "share", "least"), [({}, 1, 0.25), ({"rate": 40}, 0.25, 0.6)])
def test_the_rate_is_limited_by_default_and_shared(settings, share, least, serve):
    """A lower bound on the time holds on a machine of any speed."""
    function = open_endpoint(serve(s.TorchServe()).url, settings).function
    function.share(share)
    began = time.monotonic()
    function(IMAGES)
    assert time.monotonic() - began >= least


@pytest.mark.parametrize("dated", [False, True])
def test_nothing_is_sent_before_retry_after_has_passed(dated, serve):
    arrivals = []

    def trouble(request):
        arrivals.append(time.time())
        value = email.utils.formatdate(arrivals[0] + 1.5, usegmt=True) if dated else "0.5"
        return len(arrivals) == 1 and s.status(503, Retry_After=value)

    assert labels(connect(serve(s.TorchServe(), trouble=trouble), connections=1)(IMAGES)) == BEST
    assert arrivals[1] - arrivals[0] >= 0.49


def test_a_retry_after_beyond_the_limit_halts(serve):
    server = serve(s.MLflow(), trouble=always(s.status(429, Retry_After=3600)))
    with pytest.raises(Halt, match="pause of 3600 s"):
        connect(server)(IMAGES)
    assert len(server.requests) == 1


@pytest.mark.parametrize("mishap", [s.flood, s.status(200, b"", Content_Length=10**12), s.bomb])
def test_a_reply_past_the_limit_is_refused(mishap, serve):
    server = serve(s.MLflow(), trouble=always(mishap))
    with pytest.raises(Refusal, match="limit of 16 MB"):
        connect(server)(IMAGES[:1])
    assert len(server.requests) == 2


def test_it_works_inside_an_event_loop_and_after_closing(serve):
    ask = connect(serve(s.MLflow()))

    async def cell():
        return labels(ask(IMAGES))

    assert asyncio.run(cell()) == BEST
    ask.model.function.close()
    assert labels(ask(IMAGES)) == BEST


def test_a_local_server_is_not_reached_through_a_proxy(serve, monkeypatch):
    proxy = serve(s.MLflow())
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", "")
    assert labels(connect(serve(s.MLflow()))(IMAGES)) == BEST
    assert not proxy.sockets


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", f"{SECRET}\r\n")
    return {"token_env": "MY_TOKEN"}


@pytest.mark.parametrize(
    ("settings", "header", "value"),
    [
        ({}, "Authorization", f"Bearer {SECRET}"),
        ({"auth": "Basic"}, "Authorization", f"Basic {base64.b64encode(SECRET.encode()).decode()}"),
        ({"headers.X-Api-Key": "{token}"}, "X-Api-Key", SECRET),
        ({"query.key": "{token}"}, "Authorization", None),
    ],
)
def test_the_token_reaches_the_server_and_nothing_else(settings, header, value, token, serve):
    server = serve(s.MLflow())
    ask = connect(server, **settings, **token)
    ask(IMAGES)
    ((path, headers),) = server.requests
    assert headers[header] == value
    assert ("key=sk-Zq81xVb7" in path) == (value is None)
    pickled = pickle.dumps(ask.model)
    assert b"Zq81xVb7" not in pickled + repr([ask.model, ask.model.record()]).encode()
    assert labels(pickle.loads(pickled).function(IMAGES)) == BEST


@pytest.mark.parametrize("code", [200, 307, 400, 401, 403, 429, 503])
@pytest.mark.parametrize("settings", [{}, {"auth": "basic"}, {"query.key": "{token}"}])
def test_a_token_that_the_server_echoes_is_hidden(code, settings, token, serve):
    def echo(request):
        said = f"\x1b[2Jwhat is {request.headers['Authorization']} {request.path} {SECRET[:12]}..."
        request.answer(code, said.encode(), Location=f"/what/{SECRET}")

    with pytest.raises((Halt, Refusal), match=r"what.*\[hidden\]") as stop:
        connect(serve(s.MLflow(), trouble=always(echo)), retries=1, **settings, **token)(IMAGES[:1])
    shown = str(stop.value)
    for part in ("Zq81", "Lm42", "Tw9c", base64.b64encode(SECRET.encode()).decode()[:8], "\x1b"):
        assert part not in shown


@pytest.mark.parametrize(
    ("format", "mishap"),
    [(s.MLflow(), s.status(401)), (s.TorchServe(), s.status(400, b"Token Authorization failed"))],
)
def test_a_bad_token_halts_at_the_first_request(format, mishap, token, serve):
    server = serve(format, trouble=always(mishap))
    with pytest.raises(Halt, match="Check the token in MY_TOKEN"):
        connect(server, connections=1, **token)(IMAGES)
    assert len(server.requests) == 1


@pytest.mark.parametrize("code", [301, 302, 307, 308])
def test_a_redirect_is_not_followed(code, token, serve):
    other = serve(s.MLflow())
    with pytest.raises(Halt, match=f"redirects to {other.url}"):
        connect(serve(s.MLflow(), trouble=always(s.status(code, Location=other.url))), **token)(
            IMAGES
        )
    assert not other.sockets


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        ("http://me:Zq81xVb7@127.0.0.1:9/invocations", {}, "auth=basic"),
        ("http://me:Zq81xVb7/x@127.0.0.1:9/invocations", {}, "write the URL as"),
        ("http://127.0.0.1:9/invocations?k=Zq81xVb7", {}, "query.NAME={token}"),
        ("http://127.0.0.1:9/classify?k=Zq81xVb7", {}, "query.NAME={token}"),
        ("http://127.0.0.1:9/invocations", {"token": SECRET}, "token_env"),
        ("http://127.0.0.1:9/invocations", {"api_key": SECRET}, "no setting 'api_key'"),
        ("http://127.0.0.1:9/invocations", {"token_env": SECRET}, "name, not its value"),
        ("http://127.0.0.1:9/invocations", {"token_env": "UNSET_TOKEN"}, "UNSET_TOKEN .* not set"),
        ("http://127.0.0.1:9/invocations", {"query.api_key": SECRET}, "looks like a secret"),
        ("http://127.0.0.1:9/invocations", {"body.login.password": SECRET}, "looks like a secret"),
        ("http://127.0.0.1:9/invocations", {"headers.Authorization": SECRET}, "like a secret"),
    ],
)
def test_a_secret_outside_the_environment_is_refused_and_not_repeated(url, settings, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        open_endpoint(url, settings)
    assert "Zq81" not in str(refusal.value)
