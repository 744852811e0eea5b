import re
from pathlib import Path

import feint

DOCS = Path(__file__).parent.parent / "docs"


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "usage.md").read_text("utf-8"), re.S)
    exec(example, {})
    assert "square" in capsys.readouterr().out


def test_every_attack_is_documented():
    page = (DOCS / "attacks.md").read_text("utf-8")
    assert [entry.name for entry in feint.list() if f"`{entry.name}`" not in page] == []
