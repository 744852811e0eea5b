"""A user's own attack gets counting, resuming and reporting."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from toys import Observer, Whole, pictures, spent, verdicts

import feint
from feint.attacks import Attack, QueryAttack, TransferAttack
from feint.attacks.score.square import Square

PAGE = (Path(__file__).parent.parent / "docs" / "attacks.md").read_text("utf-8")
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def defined(source=EXAMPLE):
    """The class as a notebook would make it, with no file."""
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return namespace["Lines"]


def run(attack, out, victim=None):
    return feint.attack(victim or Whole(), pictures(), attack=attack, eps=0.1, queries=60, out=out)


def outcomes(result):
    return sorted((row.image, row.status, row.queries) for row in result.rows)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my attacks").mkdir()
    path = tmp_path / "my attacks" / "lines.py"
    path.write_text(EXAMPLE)
    return path


def test_the_documented_example_is_short_and_is_counted(fresh):
    assert len(EXAMPLE.splitlines()) < 30
    victim = Observer(Whole())
    result = run(defined(), fresh(), victim)
    assert spent(result) == len(victim.seen)
    assert result.summary[0].fooled > 0


def test_a_file_and_an_instance_are_the_same_attack(file, fresh):
    from_file = run(f"{file}:Lines:lines=3", fresh())
    assert {row.attack for row in from_file.rows} == {f"{file}:Lines:lines=3"}
    assert outcomes(from_file) == outcomes(run(defined()(lines=3), fresh()))
    assert outcomes(from_file) != outcomes(run(f"{file}:Lines", fresh()))


def test_objects_are_named_by_class_and_settings(fresh):
    result = run([defined(), defined()(lines=3), Square(p=0.5)], fresh())
    assert {row.attack for row in result.rows} == {"Lines", "Lines:lines=3", "square:p=0.5"}


def test_a_file_resumes_in_another_process_until_it_is_edited(file, tmp_path):
    attack, out = f"{file}:Lines", tmp_path / "run"
    script = f"from test_plugins import run; run({attack!r}, {str(out)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
    stored = verdicts(feint.Run.open(out))
    assert verdicts(run(attack, out)) == stored
    file.write_text(EXAMPLE.replace("+ colours", "- colours"))
    with pytest.raises(feint.Refusal, match="class code was"):
        run(attack, out)


HELPED = EXAMPLE.replace("+ colours", "+ scaled(colours)") + (
    "\nSCALE = 0.5\ndef scaled(x): return (lambda y: y * 1)(x) * SCALE"
)


@pytest.mark.parametrize(
    ("old", "new"), [('"rows"', '"other"'), ("SCALE = 0.5", "SCALE = 0.01"), ("y * 1", "y * 2")]
)
def test_a_notebooks_class_resumes_until_it_or_its_helpers_change(old, new, tmp_path):
    out = tmp_path / "run"
    first = verdicts(run(defined(HELPED), out))
    assert verdicts(run(defined(HELPED), out)) == first
    with pytest.raises(feint.Refusal, match="class code was"):
        run(defined(HELPED.replace(old, new)), out)


def test_built_in_attacks_resume_whatever_their_code(fresh):
    manifest = json.loads((run("square", fresh()).path / "manifest.json").read_text())
    assert manifest["settings"]["attacks"] == {"square": {"p": None, "start_from": "random"}}


def test_entry_points_load_on_demand(file, monkeypatch, fresh, capsys):
    package = file.parent / "lines-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: lines\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[feint.attacks]\nmine = lines:Lines\nbroken = absent:Lines\nsquare = lines:Lines\n"
    )
    monkeypatch.syspath_prepend(file.parent)
    run("square", fresh())
    assert "lines" not in sys.modules
    assert outcomes(run("mine:lines=3", fresh())) == outcomes(run(defined()(lines=3), fresh()))
    listed = {entry.name: entry.settings for entry in feint.list()}
    assert listed["mine"] == {"lines": 2}
    assert "p" in listed["square"]
    assert "broken is left out" in capsys.readouterr().err
    del sys.modules["lines"]


def test_a_transfer_attack_plugs_in(fresh):
    class Darker(TransferAttack):
        def craft(self, task):
            return task.project(task.clean - 1)

    def victim(pixels):
        return (pixels.mean((1, 2, 3)) < 0.4).long()

    result = feint.attack(victim, pictures(), attack=Darker, eps=0.3, out=fresh())
    assert {(row.status, row.queries) for row in result.rows} == {("fooled", 1)}


class Unfinished(QueryAttack):
    def start(self, task, ask):
        return task.clean


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("{file}:Absent", "defines no 'Absent'"),
        ("{file}:Needs", "is no attack"),
        ("{file}:Lines:line=3", "no setting 'line'"),
        ("{file}", "FILE.py:Class"),
        ("absent.py:Lines", "absent.py"),
        ("squares:p=0.1", "unknown attack 'squares'"),
        (Unfinished, "must define step"),
        (Attack(), "is no attack"),
        (len, "is no attack"),
    ],
)
def test_mistakes_are_refused_before_any_query(attack, message, file, fresh):
    victim = Observer(Whole())
    with pytest.raises(feint.Refusal, match=re.escape(message)):
        run(attack.format(file=file) if isinstance(attack, str) else attack, fresh(), victim)
    assert not victim.seen
