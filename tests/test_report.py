import base64
import csv
import html
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toys import Likeness, Whole, pictures, png

import feint
from feint import report
from feint.audit.report.words import percent

CLASSES = ["<script>document.title='run'</script>", "=1+1", "../x", '"><img src=x onerror=a()>']
PARTS = ["verdict", "queries", "classes", "gallery", "untested", "preflight", "repeat"]


def text(page, part=None):
    """What a reader sees of the page, or of one part."""
    source = page if isinstance(page, str) else page.read_text("utf-8")
    if part:
        source = re.search(rf'<section id="{part}">.*?</section>', source, re.S)[0]
    source = re.sub(r"<(style|head)>.*?</\1>", "", source, flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source)).split())


def parts(page):
    return re.findall(r'<section id="(\w+)"', page.read_text("utf-8"))


def released(folder, rows, attacks=("square",), expected=None, side=8):
    """A folder as the first release wrote it. Each row is `(image, attack, status, fields)`."""
    model = {
        "name": "net",
        "source": None,
        "fingerprint": "0",
        "classes": None,
        "preprocessing": {},
    }
    settings = {
        "command": "attack", "eps": 8 / 255, "norm": "linf", "queries": 1000, "target": None,
        "effort": 1.0, "seed": 0, "size": None, "channels": 3,
        "images": {"source": "photos", "count": len(rows) // len(attacks), "fingerprint": "0"},
        "attacks": {name: {} for name in attacks}, "victims": [model], "surrogates": [],
        "surrogate_data": None, "surrogate_sets": [None],
    }  # fmt: skip
    manifest = {"feint_format": 1, "settings": settings, "white_box": [], "versions": {}}
    (folder / "images").mkdir(parents=True)
    (folder / "manifest.json").write_text(
        json.dumps(manifest | {"expected_rows": expected or len(rows)})
    )
    files = {"clean_file": "images/clean.png", "adversarial_file": "images/changed.png"}
    for seed, file in enumerate(files.values()):
        noise = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(noise).save(folder / file, compress_level=0)
    lines = (
        {"image": str(image), "attack": attack, "victim": "net", "status": status, "label": 0}
        | (files | {"prediction": 1, "queries": 5} if status == "fooled" else {})
        | fields
        for image, attack, status, fields in rows
    )
    (folder / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def square(*statuses):
    return [(image, "square", status, {}) for image, status in enumerate(statuses)]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A real run, whose model, classes and files have names that mean something elsewhere."""
    root, images = tmp_path_factory.mktemp("hostile"), pictures(6)
    (root / "photos").mkdir()
    names = ["<script>.png", "=1+1.png", "../x.png", "@sum(1).png", "a\"b',&amp;.png", "é -1.png"]
    with (root / "photos/labels.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(
            [("file", "label"), *zip(names, Whole()(images).argmax(1).tolist(), strict=True)]
        )
    for name, image in zip(names, (images * 255).round().byte(), strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(root / "photos" / name)
    model = feint.Model(Whole(), "</title><b>net", CLASSES)
    options = {"attack": ["square", "rays"], "eps": "48/255", "queries": 200, "out": root / "a/run"}
    return feint.attack(model, root / "photos/labels.csv", **options)


def test_the_verdict_is_the_worst_case_for_each_image(tmp_path):
    first = ["fooled", "resisted", "resisted", "resisted", "clean_error"]
    second = ["resisted", "fooled", "resisted", "resisted", "clean_error"]
    rows = square(*first) + [(image, "rays", status, {}) for image, status in enumerate(second)]
    page = report(released(tmp_path, rows, ["square", "rays"]))
    assert page == tmp_path / "report.html" and parts(page) == PARTS
    assert text(page).startswith(
        "net was fooled on 2 of 4 attacked images by changes of at most 8/"
    )
    assert "Clean accuracy 80% 95% interval 38–96%" in text(page, "verdict")
    assert "Robust accuracy 40% 95% interval 12–77%" in text(page, "verdict")
    assert "Attack success 50% 95% interval 15–85%" in text(page, "verdict")
    assert "no proof of robustness" in text(page, "verdict")
    assert "no record of a preflight" in text(page, "preflight")


@pytest.mark.parametrize(
    ("statuses", "expected", "words"),
    [
        (["error"] * 3, 3, "There is no verdict on net: no image could be attacked (3 failed)"),
        (["clean_error", "skipped"], 2, "There is no verdict on net"),
        ([], 3, "Unfinished, so far: There is no verdict"),
        (["resisted"], 3, "Unfinished, so far: net was fooled on none of 1"),
        (["resisted", "error"], 2, "; 1 image failed and could not be judged"),
    ],
)
def test_a_broken_run_does_not_read_as_robust(tmp_path, statuses, expected, words):
    page = report(released(tmp_path, square(*statuses), expected=expected))
    assert words in re.search("<h1>(.*)</h1>", page.read_text("utf-8"))[1]
    assert ("Robust accuracy" in text(page, "verdict")) == ("resisted" in statuses)
    assert words in text(feint.Run.open(tmp_path)._repr_html_())


def test_only_none_and_all_read_as_0_and_100():
    shown = [percent(rate) for rate in (0, 0.0001, 0.004, 0.5, 0.996, 0.9999, 1)]
    assert shown == ["0%", "0.01%", "0.4%", "50%", "99.6%", "99.99%", "100%"]


def test_the_curve_steps_where_images_fell(tmp_path):
    costs = [(0, "fooled", 10), (1, "fooled", 100), (2, "resisted", 1000), (3, "resisted", 1000)]
    rows = [(image, "square", status, {"queries": cost}) for image, status, cost in costs]
    source = report(released(tmp_path, rows)).read_text("utf-8")
    assert "1 query 0% 10 queries 25% 100 queries 50% 1,000 queries 50%" in text(source, "queries")
    line = re.search(r'd="M([\d.]+) ([\d.]+)((?:H[\d.]+V[\d.]+)+)"', source)
    steps = np.array(re.findall(r"H([\d.]+)V([\d.]+)", line[3]), float) - np.array(
        line.group(1, 2), float
    )
    assert steps[:, 0] / steps[-1, 0] == pytest.approx([1 / 3, 2 / 3, 1], abs=0.01)
    assert steps[:, 1] / steps[-1, 1] == pytest.approx([0.5, 1, 1], abs=0.01)


def test_the_weakest_class_comes_first(tmp_path):
    outcomes = [(3, "resisted"), (7, "fooled"), (7, "fooled"), (5, "fooled"), (5, "resisted")]
    rows = [(i, "square", status, {"label": label}) for i, (label, status) in enumerate(outcomes)]
    table = text(report(released(tmp_path, rows)), "classes")
    assert re.findall(r"(\d) (\d) 100% (\d+)%", table) == [
        ("7", "2", "0"), ("5", "2", "50"), ("3", "1", "100"),
    ]  # fmt: skip


def test_the_gallery_shows_the_saved_files_and_their_difference(hostile, tmp_path):
    page = report(hostile, tmp_path / "page.html")
    shown = re.findall(r'src="data:image/png;base64,([^"]+)"', page.read_text("utf-8"))
    clean, changed, difference = (png(io.BytesIO(base64.b64decode(one))) for one in shown[:3])
    row = next(
        row
        for row in hostile.rows
        if row.adversarial_file and png(hostile.path / row.adversarial_file).equal(changed)
    )
    assert png(hostile.path / row.clean_file).equal(clean)
    gain = 127 // (changed - clean).abs().max()
    assert (difference - 128 - gain * (changed - clean)).abs().max() <= 1
    for words in (row.image, CLASSES[row.label], CLASSES[row.prediction], "square", "rays"):
        assert words in text(page, "gallery")


@pytest.mark.parametrize("file", ["../private.png", "images/absent.png", "results.jsonl"])
def test_a_row_cannot_pull_another_file_into_the_page(tmp_path, file):
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    rows = [(0, "square", "fooled", {"adversarial_file": file})]
    page = report(released(tmp_path / "run", rows))
    assert page.read_text("utf-8").count("data:image/") == 1
    assert "cannot be read" in text(page, "gallery")


def test_several_radii_give_a_curve(fresh):
    run = feint.attack(Whole(), pictures(8), eps="1/255,8/255,64/255", queries=60, out=fresh())
    page = run.path / "report.html"
    assert parts(page)[:3] == ["verdict", "radii", "queries"]
    shown = re.findall(r"(\d+)/255 (\d+)% \(", text(page, "radii"))
    held = [
        sum(row.status == "resisted" for row in run.rows if row.eps == pytest.approx(level / 255))
        for level in (1, 8, 64)
    ]
    assert held[0] > held[2]
    assert shown == [(x, f"{100 * n / 8:.0f}") for x, n in zip(("1", "8", "64"), held, strict=True)]
    assert f"fooled on {8 - held[2]} of 8" in text(page, "verdict")
    assert "no labels" in text(page, "verdict")


def test_a_transfer_run_has_a_matrix_without_white_box_pairs_in_the_verdict(fresh):
    near = feint.Model(Likeness(), "near")
    victims = [feint.Model(Whole(), "whole"), near]
    options = {"surrogate": near, "attack": "fgsm", "eps": "8/255", "out": fresh()}
    run = feint.transfer(pictures(8), victim=victims, **options)
    page = report(run)
    assert parts(page)[:4] == ["verdict", "classes", "transfer", "gallery"]
    fooled = [sum(r.status == "fooled" and r.victim == v.name for r in run.rows) for v in victims]
    assert re.findall(r"(\d) of 8(, white-box)?", text(page, "transfer")) == [
        (str(fooled[0]), ""), (str(fooled[1]), ", white-box"),
    ]  # fmt: skip
    assert "no verdict on near" in text(page, "verdict")


@pytest.mark.parametrize(
    ("mode", "label"), [("through", "queried through"), ("afterwards", "applied afterwards")]
)
def test_a_defence_is_labelled_with_its_mode(fresh, mode, label):
    images = pictures(8)
    options = {"defence": "bit-depth", "defence_mode": mode, "queries": 20, "out": fresh()}
    page = report(feint.attack(Whole(), images, Whole()(images).argmax(1), **options))
    assert label in text(page, "verdict") and "Defended clean accuracy" in text(page, "verdict")
    assert ("flatter" in text(page, "untested")) == (mode == "afterwards")


def test_runs_side_by_side(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = released(tmp_path / "old", square("fooled", "resisted"))
    new = released(tmp_path / "new", square("fooled", "fooled"))
    page = report([old, new])
    assert page == Path("report.html") and "like for like" not in text(page)
    assert text(page).startswith("Accuracy under attack runs from 0% for new to 50% for old")
    other = released(tmp_path / "other", [(0, "rays", "fooled", {})], ["rays"])
    assert "differ in their attacks" in text(report([old, other]))


def test_the_page_stays_small(tmp_path):
    attacks = ["auto", "square"]
    rows = [
        (f"{'folder/' * 20}{i}.png", attack, "fooled", {"label": i, "queries": i % 1000 + 1})
        for i in range(10_000)
        for attack in attacks
    ]
    page = report(released(tmp_path, rows, attacks, side=1000))
    assert "10,000 of 10,000" in text(page, "verdict") and "data:image/" in page.read_text("utf-8")
    assert page.stat().st_size < 10_000_000


def test_names_stay_text_in_the_page_the_paths_and_the_csv(hostile, tmp_path):
    page = report(hostile, tmp_path / "page.html", csv=tmp_path / "rows.csv")
    for source in (page.read_text("utf-8"), hostile._repr_html_()):
        assert not re.search("<script|<b>net|<img src=x", source)
    assert [path.name for path in hostile.path.parent.iterdir()] == ["run"]
    assert all(re.fullmatch(r"[\w.-]+", path.name) for path in hostile.path.rglob("*"))
    with (tmp_path / "rows.csv").open(newline="", encoding="utf-8") as stream:
        lines = list(csv.DictReader(stream))
    assert not any(cell.startswith(tuple("=+-@")) for line in lines for cell in line.values())
    assert [
        (x["image"].lstrip("'"), x["label_name"].lstrip("'"), x["status"], int(x["queries"]))
        for x in lines
    ] == [(row.image, CLASSES[row.label], row.status, row.queries) for row in hostile.rows]


def test_bad_destinations_are_refused_and_the_run_is_kept(tmp_path):
    run = released(tmp_path / "run", square("fooled"))
    before = (run / "results.jsonl").read_bytes()
    for files in ({"out": run / "results.jsonl"}, {"csv": run / "manifest.json"}, {"out": run}):
        with pytest.raises(feint.Refusal):
            report(run, **files)
    with pytest.raises(feint.Refusal, match="not a run folder"):
        report(tmp_path)
    assert (run / "results.jsonl").read_bytes() == before and feint.Run.open(run).complete


def test_a_report_needs_no_torch(hostile, tmp_path):
    code = "import sys, feint; feint.report(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, hostile.path, tmp_path / "page.html"], check=True)


def test_chromium_shows_the_page_offline_wide_and_narrow(hostile, tmp_path):
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (program := next(filter(None, programs), None)):
        pytest.skip("no Chromium on PATH: .ci/browser installs one")
    from playwright.sync_api import sync_playwright

    file, requests, complaints = report(hostile, tmp_path / "page.html"), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(file.as_uri())
        assert page.title() == "feint: </title><b>net" and not page.locator("script").count()
        assert page.inner_text("body").startswith("</title><b>net was fooled on")
        for name in {CLASSES[row.label] for row in hostile.rows} | {"<script>.png", "../x.png"}:
            assert name in page.inner_text("body")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert widths and set(widths) == {12}
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert not complaints


def test_the_documented_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parent.parent / "docs/reports.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], {})
    assert "bit-depth" in text(Path("comparison.html"), "verdict")
    assert len(Path("rows.csv").read_text("utf-8").splitlines()) == 1 + 24
