"""Every wire format against a stand-in, and the settings that describe one."""

import base64
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import stand_ins as s
import torch
from endpoint_tools import as_bytes, connect, serve  # noqa: F401
from toys import SHAPE, Whole, pictures

from feint import Refusal
from feint.core.answers import Remote
from feint.models.endpoints import is_endpoint, open_endpoint

# ruff: noqa: F811

IMAGES = pictures(5)
LOGITS = Whole()(IMAGES).detach().numpy()


def top(count, names=range(4)):
    return [{names[i]: p for i, p in s.best(row[None], count)} for row in LOGITS]


FORMATS = {
    "v2": (s.OpenInference(), {}, LOGITS),
    "v2 binary": (s.OpenInference(binary=True), {}, LOGITS),
    "v2 uint8 nhwc": (s.OpenInference(True, "UINT8", (-1, 12, 12, 3)), {}, LOGITS),
    "v2 one at a time": (s.OpenInference(shape=(1, *SHAPE)), {}, LOGITS),
    "v2 no batch axis": (s.OpenInference(shape=SHAPE), {}, LOGITS),
    "v2 files": (s.OpenInference(False, "BYTES", (-1, 1)), {}, LOGITS),
    "v2 binary files": (s.OpenInference(True, "BYTES", (-1,)), {}, LOGITS),
    "v2 no metadata": (s.OpenInference(described=False), {"input": "pixels"}, LOGITS),
    "v2 labels": (s.OpenInference(binary=True), {"output": "label"}, LOGITS.argmax(1)),
    "tf-serving": (s.TFServing(), {}, LOGITS),
    "mlflow": (s.MLflow(), {}, LOGITS),
    "torchserve": (s.TorchServe(), {}, top(3)),
    "hugging-face": (s.HuggingFace(), {"preset": "HuggingFace"}, top(4, s.NAMES)),
    "hugging-face top 2": (
        s.HuggingFace(),
        {"preset": "hugging-face", "body.parameters.top_k": "2"},
        top(2, s.NAMES),
    ),
    "imagga": (s.Imagga(), {}, top(3, s.NAMES)),
    "json with a data URL": (
        s.Custom(
            lambda logits, _: {"out": [{"p": logits[0].tolist()}]},
            lambda request: s.unpng(base64.b64decode(request.json()["in"][0]["url"].split(",")[1])),
        ),
        {"body": {"in": [{"url": "data:image/png;base64,{image}"}]}, "scores": "out.0.p"},
        LOGITS,
    ),
    "json with batches": (
        s.Custom(
            lambda logits, _: [{"is": s.NAMES[row.argmax()]} for row in logits],
            lambda request: np.concatenate(
                [s.unpng(base64.b64decode(text)) for text in request.json()["all"]]
            ),
        ),
        {"body.all": "{images}", "labels": "*.is"},
        [s.NAMES[label] for label in LOGITS.argmax(1)],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_images_arrive_unchanged_and_answers_come_back_in_order(name, serve):
    format, settings, expected = FORMATS[name]
    server = serve(format)
    ask = connect(server, **settings)
    assert not server.seen
    answers = ask(IMAGES)
    assert as_bytes(server.seen) == as_bytes(IMAGES)
    assert (answers.sent, answers.faults) == ([1] * 5, {})
    assert answers.replies == [pytest.approx(reply) for reply in expected]
    assert isinstance(ask.model.function, Remote)
    assert ask.model.outputs == ("tags" if name == "imagga" else None)


def test_one_path_of_a_preset_can_be_changed_alone(serve):
    reply = {"result": {"tags": [{"confidence": 50, "tag": {"de": "Katze"}}]}}
    format = s.Custom(lambda *_: reply, s.Imagga().images)
    ask = connect(serve(format), preset="imagga", labels="result.tags.*.tag.de")
    assert ask(IMAGES[:1]).replies == [{"Katze": 0.5}]


def test_metadata_gives_the_size(serve):
    model = connect(serve(s.OpenInference(shape=(-1, 12, 16, 3)))).model
    assert (model.size, model.channels, model.layout) == ((12, 16), 3, "nhwc")


def test_a_grey_image_stays_grey(serve):
    grey = pictures(2, (1, 12, 12))
    server = serve(s.TorchServe(), Whole((1, 12, 12)))
    connect(server)(grey)
    assert as_bytes(server.seen) == as_bytes(grey)


def test_a_tensor_is_sent_as_the_server_wants_it_prepared(serve):
    server = serve(s.MLflow())
    connect(server, range="0,255", mean=100, std=50)(IMAGES)
    assert torch.allclose(torch.stack(server.seen), (IMAGES * 255 - 100) / 50, atol=1e-5)


@pytest.mark.parametrize(
    ("reply", "settings", "expected"),
    [
        ("cat", {}, "cat"),
        ([2], {}, 2),
        (0.25, {}, [0.25]),
        ({"p": 1}, {"scores": "p"}, [1.0]),
        ({"id": 2.0}, {"labels": "id"}, 2),
        ([[0.1, 0.9]], {}, [0.1, 0.9]),
        ([0.1, math.nan, None], {}, [0.1, math.nan, math.nan]),
        ({"class": "cat", "p": 80}, {"labels": "class", "scores": "p", "scale": 100}, {"cat": 0.8}),
        (
            {"l": ["crane", "cat", "crane"], "s": [0.5, 0.3, 0.1]},
            {"labels": "l", "scores": "s"},
            {"crane": 0.5, "cat": 0.3},
        ),
        ({"label": 0.6, "tin": 0.3, "jar": 0.1}, {}, {"label": 0.6, "tin": 0.3, "jar": 0.1}),
        ([], {"labels": "*.l", "scores": "*.s", "outputs": "tags"}, {}),
    ],
)
def test_replies_of_every_shape(reply, settings, expected, serve):
    ask = connect(serve(s.Custom(lambda *_: reply)), preset="json", **settings)
    assert ask(IMAGES[:1]).replies == [pytest.approx(expected, nan_ok=True)]


@pytest.mark.parametrize(
    ("reply", "settings", "cause"),
    [
        ({"class": 3, "probability": 0.9}, {}, "set scores and labels"),
        ({"prediction": 0.9}, {}, "set scores and labels"),
        ([{"label": "cat", "score": 0.9}], {}, "set scores and labels"),
        ([[0.1, 0.9], [0.2, 0.8]], {}, "not one image's scores"),
        ({}, {}, "not one image's scores"),
        ([], {"labels": "*.l", "scores": "*.s"}, "not one image's scores"),
        ({"result": [0.1, 0.9]}, {"scores": "results"}, "finds no 'results' in .*\"result\""),
        ({"l": ["a"], "s": [0.5, 0.3]}, {"labels": "l", "scores": "s"}, "1 labels for 2 scores"),
        ({"l": None}, {"labels": "l"}, "null is not a label"),
    ],
)
def test_a_reply_that_could_be_misread_is_refused(reply, settings, cause, serve):
    server = serve(s.Custom(lambda *_: reply))
    with pytest.raises(Refusal, match=cause):
        connect(server, preset="json", **settings)(IMAGES[:1])
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    ("format", "settings", "cause"),
    [
        (s.HuggingFace(), {}, "Set preset to one of open-inference"),
        (s.MLflow(), {"preset": "sagemaker"}, "no preset 'sagemaker'"),
        (s.MLflow(), {"speed": 3}, "no setting 'speed'"),
        (s.MLflow(), {"rate": 0}, "rate: .*greater than 0"),
        (s.MLflow(), {"rate": "nan"}, "rate: .*greater than 0"),
        (s.MLflow(), {"output": "logits"}, "for open-inference"),
        (s.MLflow(), {"datatype": "uint8", "mean": 0.5}, "only grey levels"),
        (s.TorchServe(), {"mean": 0.5}, "PNG files .* leave out mean"),
        (s.TorchServe(), {"body.top": 5}, "body needs {image}"),
        (s.TorchServe(), {"headers.X-A": "b\r\nX-C: d"}, "one line"),
        (s.TorchServe(), {"headers.X-Key": "{token}"}, "needs token_env"),
        (s.OpenInference(), {"output": "probs"}, "set output .* 'logits'"),
        (s.OpenInference(shape=(8, *SHAPE)), {}, "only batches of 8"),
        (s.OpenInference(datatype="BOOL"), {}, "cannot hold an image"),
    ],
)
def test_bad_settings_are_refused_before_any_image_is_sent(format, settings, cause, serve):
    server = serve(format)
    with pytest.raises(Refusal, match=cause):
        connect(server, **settings)
    assert not server.seen


def test_only_what_can_change_the_answers_is_in_the_record():
    def record(**settings):
        return open_endpoint("http://127.0.0.1:9/invocations", settings).record()

    moved = {"rate": 3, "connections": 1, "timeout": 5, "retries": 0, "batch": 2, "auth": "basic"}
    assert record(**moved) == record(preset="MLflow") == record()
    for change in ({"query.version": 2}, {"scores": "predictions.*.p"}, {"layout": "nhwc"}):
        assert record(**change) != record()


def test_recognising_an_endpoint_imports_nothing_heavy():
    assert all(map(is_endpoint, ["HTTPS://a/b.py:c", "http://a", "my model.TOML"]))
    assert not any(map(is_endpoint, ["timm:resnet18", "http.py:net", "toml.onnx"]))
    code = (
        "import sys, feint.models.endpoints; sys.exit(bool({'torch', 'aiohttp'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


TOML = """\
# Café's classifier
url = "URL"
preset = "json"
encoding = "tensor"
layout = "nhwc"
mean = [0.5, 0.5, 0.5]
classes = "names.txt"
scores = "predictions"
max_reply = 2

[body]
instances = "{images}"
"""


def saved(tmp_path, server, content, name="model.toml"):
    (tmp_path / "names.txt").write_text("\n".join(s.NAMES))
    content = content(TOML.replace("URL", server.url))
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


SAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.strip,
    "blank lines and indents": lambda text: text.replace("\n", " \t\n\n  "),
    "single quotes": lambda text: text.replace('"', "'"),
    "hyphens": lambda text: text.replace("max_reply", "max-reply"),
    "letter case": lambda text: (
        text.replace("url", "URL")
        .replace("[body]", "[Body]")
        .replace('preset = "json"', 'Preset = "JSON"')
        .replace("tensor", "Tensor")
        .replace("nhwc", "NHWC")
    ),
    "numbers as text": lambda text: text.replace("[0.5, 0.5, 0.5]", '"0.5,0.5,0.5"'),
    "spaces around the url": lambda text: text.replace('"http', '" http'),
}


@pytest.mark.parametrize("how", SAVINGS)
def test_a_toml_file_as_editors_save_it_gives_the_clean_result(how, serve, tmp_path):
    server = serve(s.TFServing())
    clean = connect(saved(tmp_path, server, str))
    other = connect(saved(tmp_path, server, SAVINGS[how], "Other Model.TOML"))
    assert other.model.record() | {"source": ""} == clean.model.record() | {"source": ""}
    assert list(other.model.classes) == s.NAMES
    assert np.array_equal(other(IMAGES).replies, Whole()(IMAGES - 0.5).detach())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda text: text.encode("cp1252"), "not UTF-8"),
        (lambda text: "Our classifier\n" + text, "line 1.*# before remarks"),
        (lambda text: text.replace('"json"', "“json”"), "line 3.*straight quotes"),
        (lambda text: "binary = False\n" + text, "line 1.*lower case"),
        (lambda text: text.replace("names.txt", r"C:\Users\names.txt"), "line 7.*backslashes"),
        (lambda text: text.replace(" = ", ": "), "line 2.*key = value"),
        (lambda text: 'URL = "http://127.0.0.1:9"\n' + text, "url twice"),
        (lambda text: "[endpoint]\n" + text, "needs a line such as url.*above any"),
        (lambda text: text + "[headers]\nrate = 5", "'rate' is a setting: move it"),
        (lambda text: text + "rate = 5", "'rate' is a setting: move it"),
        (lambda text: text.replace("http://", ""), "write the URL as https://HOST"),
        (lambda text: text.replace("names.txt", "lost.txt"), "lost.txt"),
        (lambda text: "", "needs a line such as url"),
        (lambda text: json.dumps({"url": "x"}), "not TOML"),
        (lambda text: text + "#" * 10**6, "limit of 1 MB"),
    ],
)
def test_a_faulty_toml_file_is_refused_with_its_cause(content, cause, serve, tmp_path):
    with pytest.raises(Refusal, match=rf"model\.toml.*{cause}"):
        connect(saved(tmp_path, serve(s.TFServing()), content))


def test_settings_override_the_file(serve, tmp_path):
    server, other = serve(s.TFServing()), serve(s.TFServing())
    connect(saved(tmp_path, server, str), url=other.url, mean="0", Batch="2")(IMAGES)
    assert not server.requests
    assert as_bytes(other.seen) == as_bytes(IMAGES)
    assert sorted(other.batches) == [1, 2, 2]
