"""What earlier releases stored still opens.

`format-1/` was written by commit 8778f04, and `format-2/` by 97c5a7d.
"""

import json
import shutil
from pathlib import Path

import pytest
from toys import Likeness, Whole, pictures

import feint
from feint.attacks.score.difattack import DifAttack

STORED = Path(__file__).parent / "format-1"
OPTIONS = {"eps": "24/255", "queries": 40}
WEIGHTS = "tests/format-1/weights.safetensors"
DIGEST = "8da9bf511c7684efb95b8b04"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED, tmp_path / "tests/format-1")


def test_a_run_opens_whole(copy):
    run = feint.Run.open(copy / "run")
    stored = json.loads((copy / "run/summary.json").read_text())["results"]
    assert [f.model_dump(mode="json", exclude={"eps"}) for f in run.summary] == stored
    assert feint.verify(run, Whole()).fooling == sum(f["fooled"] for f in stored) > 0
    assert "square" in feint.report(run).read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("run", {"attack": ["square", "auto"], "surrogate": Likeness()}),
        ("difattack", {"attack": f"difattack:weights={WEIGHTS}"}),
    ],
)
def test_a_run_resumes(copy, name, options):
    # Format 1 knew DifAttack's weights by a digest that differs between kinds of CPU.
    manifest, here = copy / name / "manifest.json", DifAttack(weights=WEIGHTS).fingerprint()
    manifest.write_text(manifest.read_text().replace(DIGEST, here["weights"]))
    results = copy / name / "results.jsonl"
    kept = results.read_bytes().splitlines(keepends=True)[0]
    results.write_bytes(kept)
    run = feint.attack(Whole(), pictures(3), out=copy / name, **OPTIONS | options)
    assert run.complete
    assert results.read_bytes().startswith(kept)
    assert feint.verify(run, Whole()).ok


def test_a_format_2_run_opens_whole_and_resumes(tmp_path):
    folder = shutil.copytree(STORED.with_name("format-2"), tmp_path / "run")
    stored, results = feint.Run.open(folder), folder / "results.jsonl"
    assert stored.overview() == json.loads((folder / "summary.json").read_text())
    assert feint.verify(stored, Whole()).fooling > 0
    assert "bit-depth" in feint.report(stored).read_text("utf-8")
    results.write_bytes(b"".join(results.read_bytes().splitlines(keepends=True)[:2]))
    options = {"eps": "4/255,24/255", "queries": 40, "attack": "square", "defence": "bit-depth"}
    resumed = feint.attack(Whole(), pictures(3), out=folder, **options)
    assert resumed.verdicts == stored.verdicts


def test_a_difattack_run_knows_its_weights_on_any_cpu(copy):
    def run(out):
        attack = f"difattack:weights={WEIGHTS}"
        return feint.attack(Whole(), pictures(3), out=out, attack=attack, **OPTIONS)

    def alter(folder, digest):
        manifest = folder / "manifest.json"
        manifest.write_text(manifest.read_text().replace(digest, "other"))

    folder, digests = run(copy / "new").path, DifAttack(weights=WEIGHTS).fingerprint()
    alter(folder, digests["weights"])
    assert run(folder).complete
    alter(folder, digests["trained"])
    alter(copy / "difattack", DIGEST)
    for changed in (folder, copy / "difattack"):
        with pytest.raises(feint.Refusal, match="was other"):
            run(changed)


def test_finished_weights_are_not_trained_again(copy):
    options = {"surrogate": Likeness(), "eps": "16/255", "epochs": 1, "batch_size": 8}
    assert feint.train("difattack:width=1", pictures(8), out=WEIGHTS, **options)["finished"]
    assert Path(WEIGHTS).read_bytes() == (STORED / "weights.safetensors").read_bytes()
