import re
from pathlib import Path

import pytest

import feint
from feint.audit.options import Options

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


@pytest.mark.parametrize("page", [DOCS / "api.md", ROOT / "README.md"])
def test_the_python_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    exec(example, {})
    assert feint.Run.open("run").complete


def test_every_attack_is_documented():
    page = (DOCS / "attacks.md").read_text("utf-8")
    assert [entry.name for entry in feint.list() if f"`{entry.name}`" not in page] == []


def test_the_reference_has_every_name_and_option():
    page = (DOCS / "api.md").read_text("utf-8")
    wanted = [f"`feint.{name}" for name in feint.__all__]
    wanted += [f"`{name}`" for name in Options.model_fields]
    assert [text for text in wanted if text not in page] == []


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
