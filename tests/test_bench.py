import csv
import re
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from toys import Likeness, Whole, pictures
from typer.testing import CliRunner

import feint
from feint.audit.bench.grid import trials
from feint.audit.bench.suite import read_suite, shipped, suite_text
from feint.cli.app import app

ROOT = Path(__file__).parent.parent
ZOO = """
import os
import torch
from toys import Likeness, Whole
from feint.core.errors import Halt

def logged(name, model):
    def call(pixels):
        if os.environ.get("STOP") == name:
            raise Halt("the server went away")
        with open(f"{name}.log", "a") as log:
            log.write("." * len(pixels))
        return model(pixels)
    return call

whole, near, far = logged("whole", Whole()), Likeness(), Likeness(seed=2)
other = logged("other", Likeness(seed=3))
labels = lambda pixels: Whole()(pixels).argmax(1)

def fragile(pixels):
    clean = torch.from_numpy(__import__("numpy").load("images.npz")["images"])
    known = (pixels[:, None] - clean).flatten(2).abs().amax(2).amin(1) < 1e-6
    return Whole()(pixels).where(known[:, None], torch.nan)
"""
CASE = """
[cases.toy]
images = "images.npz"
eps = "16/255"
queries = 30
limit = 6
victims = { Whole = "zoo.py:whole" }
surrogates = { Near = "zoo.py:near" }
"""


@pytest.fixture(autouse=True)
def labels(tmp_path, monkeypatch):
    """A folder with the models and 40 images, of which every fifth has a wrong label."""
    monkeypatch.chdir(tmp_path)
    images = pictures(40)
    labels = Whole()(images).argmax(1)
    labels[::5] = (labels[::5] + 1) % 4
    np.savez("images.npz", images=images.numpy(), labels=labels.numpy())
    Path("zoo.py").write_text(ZOO)
    return labels.tolist()


def run(keys, **options):
    Path("suite.toml").write_text(f'{CASE}\n[tables.t]\ncase = "toy"\n{keys}', "utf-8")
    return feint.bench("suite.toml", out="out", **options)


def cells(name="t"):
    with Path(f"out/{name}.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def rows(cell):
    return feint.Run.open(Path("out", cell["run"])).rows


def sent(name="whole"):
    return len(Path(f"{name}.log").read_text()) if Path(f"{name}.log").exists() else 0


def test_each_cell_has_the_figures_of_its_run_and_every_query_is_in_a_run():
    run('attacks = ["square", "auto"]\ngoals = ["untargeted", 1]')
    assert [(c["goal"], c["attack"]) for c in cells()] == [
        (goal, attack) for goal in ("untargeted", "1") for attack in ("square", "auto")
    ]
    for cell in cells():
        attacked = [row for row in rows(cell) if row.status in ("fooled", "resisted")]
        fooled, queries = sum(r.status == "fooled" for r in attacked), [r.queries for r in attacked]
        assert (int(cell["fooled"]), int(cell["attacked"])) == (fooled, len(attacked))
        assert float(cell["success_low"]) <= fooled / len(attacked) <= float(cell["success_high"])
        assert float(cell["mean_queries"]) == pytest.approx(np.mean(queries))
        assert min(queries) <= float(cell["mean_queries_low"]) <= np.mean(queries)
        assert np.mean(queries) <= float(cell["mean_queries_high"]) <= max(queries)
        assert {row.target for row in attacked} == {None if cell["goal"] == "untargeted" else 1}
        for file in ("t.md", "t.tex"):
            assert f") of {len(attacked)} " in Path("out", file).read_text("utf-8")
    assert sent() == sum(r.queries + r.overhead_queries for cell in cells() for r in rows(cell))
    assert len([ElementTree.parse(path) for path in Path("out").glob("t.*.svg")]) == 2


def test_each_victim_is_attacked_with_the_other_models():
    models = '{ A = "zoo.py:near", B = "zoo.py:far", C = "zoo.py:other" }'
    run(f'victims = {models}\nsurrogates = {models}\nonly = ["A", "B"]\nattacks = ["gfcs"]')
    held = {
        cell["victim"]: [
            model["name"]
            for model in feint.Run.open(Path("out", cell["run"])).manifest["settings"]["surrogates"]
        ]
        for cell in cells()
    }
    assert held == {"A": ["zoo.py:far", "zoo.py:other"], "B": ["zoo.py:near", "zoo.py:other"]}


def test_a_stopped_bench_says_so_and_resumes(monkeypatch):
    table = 'victims = { Whole = "zoo.py:whole", Other = "zoo.py:other" }\nattacks = ["square"]'
    monkeypatch.setenv("STOP", "other")
    with pytest.raises(feint.Halt):
        run(table)
    finished, waiting = cells()
    assert waiting["success_rate"] == "" and "stopped" in waiting["problem"]
    before = sent()
    monkeypatch.delenv("STOP")
    assert run(table).missing == 0
    assert cells()[0] == finished and sent() == before


def test_a_network_is_trained_once_for_each_recipe():
    table = """
training_images = "images.npz"
train.difattack = { width = 2, limit = 8, batch_size = 8, epochs = 1, reuse = 2 }
goals = ["untargeted", 1]
queries = 8
attacks = ["difattack", { name = "plain", attack = "difattack", train = { df = false } }]
sweep = { tau = [2, 4] }
"""
    run(table)
    files = {path: path.stat().st_mtime_ns for path in Path("out/weights").iterdir()}
    assert len(files) == 2 and len(cells()) == 8
    assert len({cell["reconstruction_error"] for cell in cells()}) == 2
    assert "reconstruction error" in Path("out/t.md").read_text("utf-8")
    before = sent()
    run(table)
    assert files == {path: path.stat().st_mtime_ns for path in files} and sent() == before


def test_noise_on_a_feature_changes_the_image_only_where_there_is_some(weights):
    run(f"""
queries = 1
limit = 40
eps = "100/255"
attacks = ['feature-noise:weights={weights()}']
sweep = {{ xi = [0, 50] }}
""")
    quiet, loud = cells()
    assert int(quiet["fooled"]) == 0 < int(loud["fooled"])


def test_a_sweep_reaches_the_attack_and_leaves_others_for_comparison():
    run("""
command = "transfer"
victims = { Whole = "zoo.py:whole", Near = "zoo.py:near" }
attacks = ["mi-fgsm", "auto"]
sweep = { steps = [1, 3] }
""")
    found = [c for c in cells() if c["victim"] == "Whole"]
    assert [(c["attack"], c["value"]) for c in found] == [
        ("mi-fgsm", "1"), ("mi-fgsm", "3"), ("auto", ""),
    ]  # fmt: skip
    assert [float(c["mean_surrogate_passes"]) for c in found[:2]] == [1, 3]
    assert {c["victim"] for c in cells() if c["white_box"] == "True"} == {"Near"}
    line = next(x for x in Path("out/t.md").read_text("utf-8").splitlines() if "steps=1" in x)
    black_box, white_box, mean = (text.strip() for text in line.split("|")[3:6])
    assert black_box.startswith(mean) and white_box.endswith("*")


def test_defences_are_columns_with_their_mode():
    run('attacks = ["square"]\ndefences = ["none", "bit-depth"]\ndefence_mode = "afterwards"')
    plain, defended = (feint.Run.open(Path("out", c["run"])).manifest["settings"] for c in cells())
    assert not plain.get("defences") and defended["defences"][0]["name"] == "bit-depth"
    assert defended["defence_mode"] == "afterwards"
    assert "finished examples" in Path("out/t.md").read_text("utf-8")


def test_cells_without_a_result_say_why_and_hold_no_rate():
    result = run("""
victims = { Labels = "zoo.py:labels", Fragile = "zoo.py:fragile", Whole = "zoo.py:whole" }
attacks = ["square"]
""")
    refused, broken, sound = cells()
    assert "only labels" in refused["problem"] and "errors" in broken["problem"]
    assert refused["success_rate"] == broken["success_rate"] == "" != sound["success_rate"]
    assert result.missing == 2
    for file in ("t.md", "t.tex"):
        text = Path("out", file).read_text("utf-8")
        assert text.count("not measured") == 2 and "only labels" in text
    assert len(list(Path("out").glob("*.svg"))) == 1


def test_filters_choose_the_images(labels):
    run('attacks = ["square"]\nexclude = [0, 2]\nlimit = 40\nqueries = 1')
    assert sorted(row.label for row in rows(cells()[0])) == sorted(x for x in labels if x % 2)

    run('attacks = ["square"]\nall_correct = true\none_per_class = true\nqueries = 1')
    chosen = rows(cells()[0])
    assert sorted(row.label for row in chosen) == [0, 1, 2, 3]
    images = pictures(40)[[int(row.image) for row in chosen]]
    for model in (Whole(), Likeness()):
        assert model(images).argmax(1).tolist() == [row.label for row in chosen]


def test_class_folders_keep_their_indices_when_some_are_left_out():
    images = pictures(12)
    for index, (image, label) in enumerate(zip(images, Whole()(images).argmax(1), strict=True)):
        file = Path("photos", ["ant", "bus", "cat", "dog"][label], f"{index}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(file)
    run('images = "photos"\nexclude = ["Bus"]\nlimit = 12\nattacks = ["square"]\nqueries = 1')
    assert {row.label for row in rows(cells()[0])} == {0, 2, 3}
    assert cells()[0]["clean_accuracy"] == "1.0"


def test_a_limit_samples_the_whole_set():
    run('attacks = ["square"]\nskip = 10\nqueries = 1')
    chosen = [int(row.image) for row in rows(cells()[0])]
    assert len(chosen) == 6 and min(chosen) >= 10 and max(chosen) > 20


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('attacks = ["sqaure"]', "unknown attack 'sqaure'"),
        ('attacks = ["square:q=1"]', "no setting 'q'"),
        ('attacks = ["square", "square"]', "listed 2 times"),
        ('attacks = ["difattack"]', "training_images"),
        ('attacks = ["difattack:weights=absent"]', "absent"),
        ('attacks = ["difattack"]\ntraining_images = "absent.npz"', "absent.npz"),
        (
            'attacks = ["difattack"]\ntraining_images = "images.npz"\ntrain.difattack.wide = 1',
            "wide",
        ),
        ('attack = "square"', "under 'attacks'"),
        ('defences = ["jpg"]', "unknown defence"),
        ("eps = 8", "8/255"),
        ('eps = ["2/255", "4/255"]', "sweep"),
        ("querys = 5", "no setting 'querys'"),
        ("sweep = { tau = [2] }", "'tau' is swept"),
        ('attacks = ["mi-fgsm"]\nsweep = { steps = [1, 0] }', "steps"),
        ('exclude = ["bus"]', "no class 'bus'"),
        ('only = ["Hole"]', "'Hole' is not a victim"),
        ('goals = ["per-image"]', "target column"),
        ('images = "absent"', "'absent' does not exist"),
        ('victims = { A = "zoo.py:absent" }', "defines no 'absent'"),
        ('[tables."../x"]\ncase = "toy"', "names its files"),
        ('[tables.v]\ncase = "v"', "no case 'v'"),
        ('[tables.v]\ncase = "v"\n[cases.v]\ncase = "v"', "itself"),
        ("limit = ", "not valid TOML"),
    ],
)
def test_a_fault_in_the_last_table_is_refused_before_any_work(keys, message):
    with pytest.raises(feint.Refusal, match=re.escape(message)):
        run(f'[tables.u]\ncase = "toy"\n{keys}')
    assert not Path("out").exists() and not sent()


def test_another_folder_is_left_alone():
    Path("out").mkdir()
    Path("out/t.md").write_text("mine")
    with pytest.raises(feint.Refusal, match="other files"):
        run("")
    assert Path("out/t.md").read_text() == "mine"


def test_the_scale_lies_over_the_suite_and_the_paths_over_both():
    Path("paths.toml").write_text("\ufeff[cases.toy]\r\nlimit = 3\r\n", "utf-8")
    more = '[tables.u]\ncase = "toy"\n[scales.tiny.cases.toy]\nlimit = 4\nqueries = 2'
    run(f'attacks = ["square"]\n{more}', scale="tiny", paths="paths.toml", table="t*")
    assert (cells()[0]["budget"], len(rows(cells()[0]))) == ("2", 3)
    assert not Path("out/u.csv").exists()
    for options in ({"scale": "huge"}, {"table": "w"}):
        with pytest.raises(feint.Refusal, match="has no"):
            run(more, **options)


def test_names_stay_text():
    run(r"""
title = "<script>alert(1)</script>"
victims = { "=1+1" = "zoo.py:whole", "../x|y" = "zoo.py:other" }
attacks = [{ name = '\input{x} & 5%', attack = "square" }]
""")
    assert [cell["victim"] for cell in cells()] == ["'=1+1", "../x|y"]
    page, latex = (Path("out", file).read_text("utf-8") for file in ("t.md", "t.tex"))
    assert "<script>" not in page and r"../x\|y" in page
    assert r"\textbackslash{}input\{x\} \& 5\%" in latex and "<" not in latex
    texts = {e.text for path in Path("out").glob("*.svg") for e in ElementTree.parse(path).iter()}
    assert r"\input{x} & 5%" in texts
    assert {path.name for path in Path().iterdir() if path.suffix not in (".log", ".toml")} <= {
        "out", "images.npz", "zoo.py", "__pycache__",
    }  # fmt: skip


@pytest.mark.parametrize("scale", [None, "small"])
@pytest.mark.parametrize("name", shipped())
def test_shipped_suites_are_sound_and_have_auto_in_every_table(name, scale):
    paths = ROOT / f"benchmarks/{name}-paths.toml" if scale else None
    for table in read_suite(name, scale, paths).tables.values():
        assert "auto" in {trial.line for trial in trials(table)}


def test_the_command_copies_a_suite_and_names_what_it_lacks():
    Path("copy.toml").write_text(CliRunner().invoke(app, ["bench", "difattack", "--print"]).stdout)
    result = CliRunner().invoke(app, ["bench", "copy.toml", "--table", "table-8"])
    assert result.exit_code == 2 and not Path("bench-copy").exists()
    for words in ("cifar10-test.parquet", "cifar10-train.parquet", "models/cifar10.py", "--paths"):
        assert words in result.output


def test_the_open_set_has_no_vehicles_and_no_surrogate_of_its_own():
    table = read_suite("difattack").tables["table-3"]
    assert len(set(table.exclude)) == 10 and "cifar10-" in table.training_images
    for trial in trials(table):
        assert all("cifar10.py" in text for text in trial.surrogates)
        assert not any(min(trial.victims).lower() in text for text in trial.surrogates)


def test_the_documented_suite_runs():
    page = (ROOT / "docs/suites.md").read_text("utf-8")
    example, paths = re.findall(r"```toml\n(.*?)```", page, re.S)
    Path("suite.toml").write_text(example)
    Path("models.py").write_text(
        "from toys import Likeness\nresnet, vgg, densenet = (Likeness(seed=n) for n in (1, 2, 3))"
    )
    Path("images.npz").rename("test.npz")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert names["result"].sheets and not names["result"].missing
    assert set(tomllib.loads(paths)["cases"]) <= set(
        tomllib.loads(suite_text("difattack"))["cases"]
    )
