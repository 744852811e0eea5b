"""One model in every form that feint loads gives the same verdicts."""

import argparse
import io
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from toys import Whole, convnet, pictures

import feint
from feint.audit.victim_options import VictimOptions, load, reload
from feint.core.classes import class_list, imagenet

CPU, MODEL, PIXELS = torch.device("cpu"), Whole(), pictures()
WEIGHT = MODEL.weight.detach().numpy()
LAST = WEIGHT.reshape(4, 3, 12, 12).transpose(0, 2, 3, 1).reshape(4, -1)


def answer(model, pixels=PIXELS):
    with torch.no_grad():
        output = model.function(model.preprocess(pixels))
    return getattr(output, "logits", output)


def outcomes(model, **options):
    options = {"attack": "square", "eps": 0.1, "queries": 30} | options
    rows = feint.attack(model, PIXELS, **options).rows
    return sorted((row.image, row.status, row.label, row.queries) for row in rows)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    found = outcomes(MODEL, out=tmp_path_factory.mktemp("expected"))
    assert "fooled" in {status for _, status, *_ in found}
    return found


def write_onnx(
    path, batch="n", last=False, whole=False, weight=None, more=(), outputs=None, **save
):
    """`Whole` as a graph. `more` are further nodes, and `outputs` are (name, type, shape)."""
    weight = (LAST if last else WEIGHT) if weight is None else weight
    constants = {"scale": 1 if whole else 255, "grey": 128, "weight": weight.T / 1024}
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["flat"]),
        helper.make_node("Mul", ["flat", "scale"], ["scaled"]),
        helper.make_node("Round", ["scaled"], ["levels"]),
        helper.make_node("Sub", ["levels", "grey"], ["centred"]),
        helper.make_node("MatMul", ["centred", "weight"], ["out"]),
        *more,
    ]
    shape = [batch, 12, 12, 3] if last else [batch, 3, 12, 12]
    kind = TensorProto.UINT8 if whole else TensorProto.FLOAT
    graph = helper.make_graph(
        nodes,
        "whole",
        [helper.make_tensor_value_info("image", kind, shape)],
        [
            helper.make_tensor_value_info(*output)
            for output in outputs or [("out", TensorProto.FLOAT, [batch, 4])]
        ],
        [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path, **save)
    return str(path)


@pytest.mark.parametrize(
    "form", [{}, {"batch": 1}, {"batch": 4}, {"last": True}, {"last": True, "whole": True}]
)
def test_onnx(tmp_path, fresh, expected, form):
    path, out = write_onnx(tmp_path / "a model.ONNX", **form), fresh()
    assert torch.equal(answer(pickle.loads(pickle.dumps(load(path)))), MODEL(PIXELS))
    assert outcomes(path, out=out) == expected
    assert feint.verify(out).ok


def test_onnx_external_data_is_in_the_fingerprint(tmp_path):
    def written(folder, weight):
        (tmp_path / folder).mkdir()
        path = tmp_path / folder / "m.onnx"
        write_onnx(path, weight=weight, save_as_external_data=True, location="m.data")
        return path.read_bytes(), load(path).record()["fingerprint"]

    first, same, other = written("a", WEIGHT), written("b", WEIGHT), written("c", -WEIGHT)
    assert first == same
    assert first[0] == other[0]
    assert first[1] != other[1]


def test_onnx_outputs_are_chosen_or_named(tmp_path):
    scores = "out", TensorProto.FLOAT, ["n", 4]
    label = helper.make_node("ArgMax", ["out"], ["label"], axis=1, keepdims=0)
    path = write_onnx(
        tmp_path / "a.onnx", more=[label], outputs=[("label", TensorProto.INT64, ["n"]), scores]
    )
    assert torch.equal(answer(load(path)), MODEL(PIXELS))
    assert torch.equal(answer(reload(load(f"{path}:label").record(), CPU)), MODEL(PIXELS).argmax(1))

    path = write_onnx(
        tmp_path / "b.onnx", outputs=[("flat", TensorProto.FLOAT, ["n", 432]), scores]
    )
    with pytest.raises(feint.Refusal, match="outputs flat, out"):
        load(path)
    assert torch.equal(answer(load(f"{path}:out")), MODEL(PIXELS))

    top = [
        helper.make_node("Constant", [], ["k"], value_ints=[2]),
        helper.make_node("TopK", ["out", "k"], ["values", "indices"]),
    ]
    outputs = [("values", TensorProto.FLOAT, ["n", 2]), ("indices", TensorProto.INT64, ["n", 2])]
    replies = answer(load(write_onnx(tmp_path / "c.onnx", more=top, outputs=outputs)))
    assert [list(reply) for reply in replies] == MODEL(PIXELS).topk(2).indices.tolist()


def test_a_uint8_input_cannot_be_normalised(tmp_path):
    with pytest.raises(feint.Refusal, match="uint8"):
        load(write_onnx(tmp_path / "m.onnx", whole=True), mean=128)


def export(path, module, batch=None):
    shapes = None if batch else ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (PIXELS[: batch or 2].clone(),), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return str(path)


@pytest.mark.parametrize("batch", [None, 4])
def test_pt2(tmp_path, fresh, expected, batch):
    path, out = export(tmp_path / "m.pt2", MODEL, batch), fresh()
    assert outcomes(path, out=out) == expected
    assert feint.verify(out).ok
    assert torch.equal(answer(pickle.loads(pickle.dumps(load(path)))), MODEL(PIXELS))
    network = convnet().eval()
    path = export(tmp_path / "s.pt2", network, batch)
    for surrogate in (path, network):
        run = feint.attack(
            network, PIXELS, attack="i-fgsm", surrogate=surrogate, eps=0.3, out=fresh()
        )
        assert run.summary[0].fooled >= 5


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_pt2_files_are_never_unpickled(tmp_path):
    trap = io.BytesIO()
    torch.save(Trap(tmp_path / "sprung"), trap)
    with zipfile.ZipFile(export(tmp_path / "m.pt2", MODEL, 2)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def rewritten(changes):
        assert set(changes) <= set(members)
        with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
            for name, content in (members | changes).items():
                archive.writestr(name, content)
        return tmp_path / "m.pt2"

    model = load(rewritten({"m/data/sample_inputs/model.pt": trap.getvalue()}))
    assert torch.equal(answer(model), MODEL(PIXELS))
    config = json.loads(members["m/data/weights/model_weights_config.json"])
    config["config"]["weight"]["use_pickle"] = True
    changes = {
        "m/data/weights/model_weights_config.json": json.dumps(config),
        "m/data/weights/weight_0": trap.getvalue(),
    }
    with pytest.raises(feint.Refusal, match="pickled"):
        load(rewritten(changes))
    assert not (tmp_path / "sprung").exists()


def test_an_export_in_training_mode_is_refused(tmp_path):
    with pytest.raises(feint.Refusal, match=r"model\.eval"):
        load(export(tmp_path / "m.pt2", convnet(), 2))


@pytest.fixture(scope="module")
def trained():
    return timm.create_model("test_resnet", num_classes=3).eval()


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m.state_dict(),
        lambda m: {"state_dict": prefixed("module.", m), "args": argparse.Namespace(lr=1)},
        lambda m: {"model_state_dict": prefixed("_orig_mod.", m), "best": np.float64(0.9)},
        lambda m: {"state_dict": prefixed("backbone.net.", m), "epoch": 3},
    ],
)
def test_checkpoints(tmp_path, trained, wrap):
    torch.save(wrap(trained), tmp_path / "a,b.pth")
    options = VictimOptions(checkpoint=tmp_path / "a,b.pth", size=12, mean=0, std=1)
    model = options.victim("timm:test_resnet", CPU)
    assert (model.classes, model.size) == (3, (12, 12))
    assert torch.equal(answer(model), trained(PIXELS))
    assert reload(json.loads(json.dumps(model.record())), CPU).record() == model.record()


def test_a_robust_checkpoint_brings_its_normaliser(tmp_path, trained):
    mean, std = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), torch.full((3, 1, 1), 0.25)
    weights = prefixed("module.attacker.model.", trained) | prefixed("module.model.", trained)
    for place in ("module.normalizer", "module.attacker.normalize"):
        weights |= {f"{place}.new_mean": mean, f"{place}.new_std": std}
    path = tmp_path / "resnet_linf_eps4.0.ckpt"
    torch.save({"model": weights, "epoch": 90}, path, _use_new_zipfile_serialization=False)
    model = load(f"timm:test_resnet:checkpoint={path},size=12")
    assert torch.equal(answer(model), trained((PIXELS - mean) / std))


def test_checkpoints_that_do_not_fit_are_refused(tmp_path, trained):
    path = tmp_path / "m.pt"
    deeper = trained.state_dict() | {"layer1.1.conv1.weight": torch.zeros(1)}
    for content, message in [
        (trained, "no pickled code"),
        ({"state_dict": trained.state_dict(), "more": Trap(tmp_path / "sprung")}, "no pickled"),
        (convnet().state_dict(), "lacks"),
        (deeper, "no such tensor"),
        ({"epoch": 1, "weights": 2}, "holds epoch, weights"),
    ]:
        torch.save(content, path)
        with pytest.raises(feint.Refusal, match=message):
            load("timm:test_resnet", checkpoint=path)
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(feint.Refusal, match="--checkpoint"):
        load(path)
    with pytest.raises(feint.Refusal, match="goes with timm"):
        load(MODEL, checkpoint=path)


def test_a_torchvision_checkpoint(tmp_path):
    network = torchvision.models.squeezenet1_1(num_classes=3).eval()
    torch.save(network.state_dict(), tmp_path / "m.pth")
    model = load("torchvision:squeezenet1_1", checkpoint=tmp_path / "m.pth", size=32)
    assert (model.classes, model.size) == (3, (32, 32))
    assert torch.equal(answer(model), network(model.preprocess(PIXELS)))


def test_a_grey_transformer_at_its_own_size(tmp_path):
    network = timm.create_model("test_vit", num_classes=2, in_chans=1, img_size=32).eval()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "m.safetensors")
    model = load("timm:test_vit", checkpoint=tmp_path / "m.safetensors", size=32)
    grey = pictures(2, (1, 32, 32))
    assert torch.equal(answer(model, grey), network((grey - 0.5) / 0.5))


def test_a_timm_folder(tmp_path, trained):
    from timm.models._hub import save_for_hf

    save_for_hf(trained, tmp_path, {"label_names": list("xyz")}, safe_serialization=True)
    model = load(tmp_path)
    assert model.classes == ("x", "y", "z")
    assert torch.equal(answer(model), trained(model.preprocess(PIXELS)))


def test_a_transformers_folder(tmp_path, fresh):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[4],
        depths=[1],
        layer_type="basic",
        id2label={1: "b", 0: "a"},
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(tmp_path / "m")
    side = {"height": 12, "width": 12}
    for processor in (
        transformers.MobileViTImageProcessor(size={"shortest_edge": 12}, crop_size=side),
        transformers.ViTImageProcessor(size=side, image_mean=[0.4, 0.5, 0.6], image_std=[0.2] * 3),
    ):
        processor.save_pretrained(tmp_path / "m")
        model = load(f"hf:{tmp_path}/m")
        photos = [Image.fromarray(p) for p in (PIXELS * 255).byte().permute(0, 2, 3, 1).numpy()]
        theirs = processor(photos, return_tensors="pt")["pixel_values"]
        assert torch.allclose(model.preprocess(PIXELS), theirs, atol=1e-4)
    assert (model.classes, model.size) == (("a", "b"), (12, 12))
    assert torch.allclose(answer(model), network(theirs).logits, atol=1e-4)
    folder = str(tmp_path / "m")
    run = feint.attack(folder, PIXELS, attack="fgsm", surrogate=folder, out=fresh())
    assert len(run.rows) == 6
    assert "error" not in {row.status for row in run.rows}

    network.resnet.save_pretrained(tmp_path / "m")
    with pytest.raises(feint.Refusal, match="left random"):
        load(folder)


@pytest.mark.parametrize(
    ("source", "message"),
    [("import sys\nsys.exit(0)", r"ended the program .*line 2"), ("\n\n1 / 0", r"line 3.*Zero")],
)
def test_a_file_that_fails_to_load_says_where(tmp_path, source, message):
    (tmp_path / "m.py").write_text(source)
    with pytest.raises(feint.Refusal, match=message):
        load(f"{tmp_path}/m.py:net")


def test_a_class_is_no_model():
    with pytest.raises(feint.Refusal, match="an instance"):
        load(Whole)


def test_an_endpoint_is_no_surrogate(tmp_path, fresh):
    with pytest.raises(feint.Refusal, match="only be a victim"):
        outcomes(MODEL, surrogate=f"{tmp_path}/absent.toml", out=fresh())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(feint.Refusal, match=r"feint\[hf\]"):
        load("hf:microsoft/resnet-50")


def scores(rows):
    return (np.rint(rows.astype(np.float64) * 255) - 128) @ LAST.T / 1024


class Keras:
    input_shape = (None, 12, 12, 3)

    def __call__(self, batch, training=False):
        return scores(batch.reshape(len(batch), -1))

    predict = __call__

    def get_weights(self):
        return [LAST]


class Estimator:
    def __init__(self, classes=range(4)):
        self.classes_, self.n_features_in_ = np.array(classes), 432

    def predict_proba(self, rows):
        odds = np.exp(scores(rows))
        return odds / odds.sum(1, keepdims=True)

    def predict(self, rows):
        return self.classes_[scores(rows).argmax(1)]


def test_models_that_know_nothing_of_torch(fresh, expected):
    def bytes_bgr(batch):
        return (batch.astype(np.uint8)[..., ::-1].reshape(len(batch), -1) - 128.0) @ LAST.T / 1024

    for model in (
        Keras(),
        Estimator(),
        Estimator().predict_proba,
        lambda batch: scores(batch.transpose(0, 2, 3, 1).reshape(len(batch), -1)),
        feint.Model(bytes_bgr, layout="nhwc", range=(0, 255), channel_order="bgr", numpy=True),
    ):
        assert outcomes(load(model), out=fresh()) == expected
    assert load(Estimator(list("dcba"))).classes == tuple("dcba")
    assert answer(load(Estimator(list("abcd")).predict)) == [
        "abcd"[label] for label in MODEL(PIXELS).argmax(1)
    ]


def test_a_function_that_takes_neither_shows_both_failures(fresh):
    with pytest.raises(feint.Refusal, match=r"NumPy array, ValueError.*tensor, AttributeError"):
        outcomes(load(scores), out=fresh())


def test_options_as_they_are_typed():
    options = VictimOptions(
        mean="[103.9, 116.8,123.7]", std="58", range="0-255", layout="NHWC", channel_order="BGR"
    )
    wanted = (PIXELS.flip(1).permute(0, 2, 3, 1) * 255 - torch.tensor([103.9, 116.8, 123.7])) / 58
    assert torch.equal(options.victim(MODEL, CPU).preprocess(PIXELS), wanted)
    assert torch.equal(feint.Model(MODEL, range="-1,1").preprocess(PIXELS), PIXELS * 2 - 1)
    assert feint.Model(MODEL, mean=torch.zeros(3, 1, 1), size=8).record()["preprocessing"] == {
        **dict.fromkeys(("channels", "std", "range", "layout", "channel_order")),
        "mean": (0, 0, 0),
        "size": (8, 8),
    }
    assert VictimOptions(endpoint=["a=1,b=2", "c=3"]).endpoint == {"a": "1", "b": "2", "c": "3"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "123,117,104"}, "--range 0,255"),
        ({"mean": 0.5, "std": 0.25, "range": "0,255"}, "leave out --range"),
        ({"mean": "0.5,0.5"}, "one for each"),
        ({"std": 0}, "std"),
        ({"range": 255}, "black and white"),
        ({"layout": "chw"}, "nhwc"),
        ({"classes": "absent.txt"}, "no file"),
        ({"classes": {"a", "b"}}, "no order"),
        ({"classes": {1: "a", 2: "b"}}, "index 0"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(options, message):
    with pytest.raises(feint.Refusal, match=message):
        load(MODEL, **options)


def test_class_lists(tmp_path):
    files = {
        "lines.txt": "ant\r\nbée\r\n\r\n".encode("utf-16"),
        "list.json": '["ant", "bée"]'.encode("utf-8-sig"),
        "config.json": '{"id2label": {"1": "bée", "0": "ant"}}'.encode(),
        "indices.json": '{"bée": 1, "ant": 0}'.encode(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for given in (*files, "ant, bée", np.array(["ant", "bée"]), {"bée": 1, "ant": 0}):
        assert class_list(given, tmp_path) == ("ant", "bée")
    assert class_list("ImageNet") == imagenet().names


def test_a_record_rebuilds_the_victim_with_its_options(tmp_path):
    (tmp_path / "m.py").write_text("from test_models import scores\n")
    options = VictimOptions(layout="flat", numpy=True, classes="a,b,c,d", outputs="logits")
    record = json.loads(json.dumps(options.victim(f"{tmp_path}/m.py:scores", CPU).record()))
    again = reload(record, CPU)
    assert json.loads(json.dumps(again.record())) == record
    assert np.array_equal(answer(again), MODEL(PIXELS).detach())
    with pytest.raises(feint.Refusal, match="Python object"):
        reload(load(MODEL).record(), CPU)


@pytest.mark.parametrize("page", ["models.md", "images.md"])
def test_the_manuals_examples_run(tmp_path, monkeypatch, page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    assert examples
    for example in examples:
        exec(example, names := {})
        assert {row.status for row in names["run"].rows} <= {"fooled", "resisted"}


def test_annotations_need_not_resolve(tmp_path):
    file = tmp_path / "typed.py"
    file.write_text(
        "def build() -> Unknown:\n"
        "    def classify(images: np.ndarray) -> Unknown:\n"
        "        return images.reshape(len(images), -1)[:, :3].astype('float32')\n"
        "    return classify\n"
    )
    assert load(f"{file}:build").function(pictures(2)).shape == (2, 3)
