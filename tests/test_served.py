"""One model as a module, as ONNX and behind real servers. `.ci/servers` starts them."""

import os

import pytest
import torch
from served import network
from torch import nn
from toys import pictures

import feint

pytestmark = pytest.mark.skipif(
    "FEINT_TEST_KSERVE" not in os.environ, reason="run .ci/servers, which starts the servers"
)

IMAGES = pictures(40, network.SHAPE)
OPTIONS = {"attack": "square", "eps": "4/255", "queries": 40}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.from_numpy(network.FIRST))
        self.second = nn.Parameter(torch.from_numpy(network.SECOND))

    def forward(self, pixels):
        return ((pixels.flatten(1) - 0.5) @ self.first).tanh() @ self.second


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return feint.attack(Network(), IMAGES, out=tmp_path_factory.mktemp("module"), **OPTIONS)


def assert_agrees(run, reference):
    """No labels are given, so each row's label is the clean answer."""
    clean = {row.image: row.label for row in reference.rows}
    assert {row.image: row.label for row in run.rows} == clean
    assert len(set(clean.values())) > 2
    ((figures,), (expected,)) = run.summary, reference.summary
    assert figures.fooled + figures.resisted == len(IMAGES)
    low, high = expected.success_interval
    assert 0 < low <= figures.success_rate <= high < 1


def test_onnx_agrees_with_the_module(reference, tmp_path):
    file = tmp_path / "network.onnx"
    torch.onnx.export(Network().eval(), (IMAGES[:2],), file, dynamic_shapes=[{0: "batch"}])
    assert_agrees(feint.attack(str(file), IMAGES, out=tmp_path / "run", **OPTIONS), reference)


@pytest.mark.parametrize(
    ("server", "path", "settings"),
    [
        ("KSERVE", "/v2/models/network/infer", {}),
        ("KSERVE", "/v2/models/network", {"binary": True}),
        ("MLFLOW", "/invocations", {}),
    ],
)
def test_a_real_server_agrees_with_the_module(server, path, settings, reference, tmp_path):
    url = os.environ[f"FEINT_TEST_{server}"] + path
    run = feint.attack(url, IMAGES, out=tmp_path, endpoint=settings | {"rate": 1000}, **OPTIONS)
    assert_agrees(run, reference)
    assert feint.verify(tmp_path, Network()).ok


@pytest.mark.parametrize(
    ("server", "path", "settings", "cause"),
    [
        ("KSERVE", "/v2/models/absent", {}, "404.*absent"),
        ("MLFLOW", "/invocations", {"layout": "nhwc"}, "400.*[Ss]hape"),
    ],
)
def test_a_real_server_s_objection_is_shown(server, path, settings, cause, tmp_path):
    url = os.environ[f"FEINT_TEST_{server}"] + path
    with pytest.raises(feint.Refusal, match=cause):
        feint.attack(url, IMAGES, out=tmp_path, endpoint=settings, **OPTIONS)
