"""A label reaches the class that it names, or the user is told."""

import unicodedata

import pytest
import torch
import torchvision
from toys import Whole, pictures

import feint
from feint.audit.labels import Labelling
from feint.core.classes import Classes, imagenet
from feint.data.images import ImageSet, Item, to_png
from feint.data.reading import read_images
from feint.models.victim import Victim

PNG = to_png((pictures(1)[0] * 255).byte())


def labelled(images, classes, target=None):
    """Each image's class, and the note, for a victim that has already answered."""
    victim = Victim(feint.Model(Whole(), "m", classes=classes), torch.device("cpu"))
    victim.feedback = "scores" if classes else "label"
    labelling = Labelling(victim, images, target)
    return [labelling.given(item) for item in images.items], labelling.note or ""


def table(*labels, stored=None):
    return ImageSet([Item(str(i), bytes, label) for i, label in enumerate(labels)], "set", stored)


@pytest.fixture
def folders(fresh):
    def make(*names):
        root = fresh()
        for name in names:
            (root / name).mkdir(parents=True)
            (root / name / "x.png").write_bytes(PNG)
        return root

    return make


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["Sea_Lion", "kitty", 0], ["ant", "sea lion", "cat, kitty"], [1, 2, 0]),
        ([unicodedata.normalize("NFD", "CAFÉ")], ["tea", "café"], [1]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["cat"], ["cat, wild", "cat"], [1]),
        (["dog"], ["0 cat", "1 dog"], [1]),
        (["n01443537", "tench"], ["n01440764 tench, Tinca", "n01443537 goldfish"], [1, 0]),
        (["n02085620-Chihuahua", "n03126707 crane"], "imagenet", [151, 517]),
        (["n03417042", "n01440764"], 1000, [569, 0]),
        ([7, 3], ["3", "7"], [1, 0]),
        ([747, "A320"], ["A320", "747"], [1, 0]),
    ],
)
def test_names(labels, classes, expected):
    assert labelled(table(*labels), classes) == (expected, "")


@pytest.mark.parametrize(
    ("images", "classes", "message"),
    [
        (table("Smith, Jane"), ["Smith, John", "Lee"], "does not name"),
        (table("crane"), "imagenet", "134 .* or 517"),
        (table("cta"), ["cat", "dog"], "is it 'cat'"),
        (table("cat", "dog"), 3, "--classes"),
        (table("cat"), None, "--classes"),
        (table("cat", "dog", 1), None, "--classes"),
        (table(2, stored=["cat", "dog", "plane"]), ["airplane", "cat", "dog"], "'plane'"),
        (table(0, 1, stored=["cat", "dog"]), 10, "--classes"),
    ],
)
def test_names_in_doubt_are_refused(images, classes, message):
    with pytest.raises(feint.Refusal, match=message):
        labelled(images, classes)


@pytest.mark.parametrize(
    ("images", "classes", "expected", "note"),
    [
        (table("Dog", "cat", "dog"), 2, [1, 0, 1], "sorted order"),
        (table("c1", "c0"), None, [1, 0], "sorted order"),
        (table("n01443537"), None, [1], "ImageNet"),
        (table(0, 1, stored=["Katze", "Hund"]), ["cat", "dog"], [0, 1], "same index"),
        (table(1, 2), ["1", "2", "3"], [1, 2], "as class indices"),
        (table(1, None), 2, [1, None], "1 of 2 images have no label"),
    ],
)
def test_an_assumption_is_said(images, classes, expected, note):
    found, said = labelled(images, classes)
    assert found == expected
    assert note in said


def test_numbered_folders(folders):
    order = sorted(map(str, range(11)))
    images = read_images(folders(*order))
    assert labelled(images, order) == (list(range(11)), "")
    found, note = labelled(images, 11)
    assert found == [*map(int, order)]
    assert "0, 1, 10, 2" in note
    assert labelled(read_images(folders("007", "010")), ["010", "007"]) == ([1, 0], "")
    assert labelled(read_images(folders("1", "2", "cat")), 3)[0] == [0, 1, 2]


def test_splits_are_not_classes(folders):
    with pytest.raises(feint.Refusal, match="give one of them"):
        labelled(read_images(folders("train/cat", "val/cat")), 2)


def test_a_datasets_indices_count_through_its_own_names(folders):
    root = folders("n01443537", "n03417042")
    dataset = torchvision.datasets.ImageFolder(root)
    assert labelled(read_images(dataset), 1000)[0] == [1, 569]
    assert labelled(read_images(torch.utils.data.Subset(dataset, [1])), "imagenet")[0] == [569]
    assert labelled(read_images(dataset, [1, 0]), "imagenet")[0] == [1, 0]
    mapped = torchvision.datasets.ImageFolder(root, target_transform=[1, 569].__getitem__)
    assert labelled(read_images(mapped), "imagenet")[0] == [1, 569]
    assert labelled(read_images(torchvision.datasets.ImageFolder(folders("207", "9"))), 1000)[
        0
    ] == [
        207,
        9,
    ]


def test_long_lists_in_one_order_match_despite_repeats_but_not_swaps():
    titles = [imagenet().title(index) for index in range(1000)]
    assert imagenet().positions(titles) == list(range(1000))
    titles[0], titles[1] = titles[1], titles[0]
    assert imagenet().positions(titles)[:3] == [1, 0, 2]
    own = Classes(tuple(f"class {n}" for n in range(30)))
    assert own.positions([*own.names[:28], "class 29", "other"])[28:] == [29, -1]


def test_targets_from_a_column(tmp_path, fresh):
    names, model = ["ant", "bee", "cat", "dog"], Whole()
    order = model(pictures()).argsort(1, descending=True).tolist()
    rows = ["File;Label;Target"]
    for index, (pixels, (first, second, *_)) in enumerate(zip(pictures(), order, strict=True)):
        (tmp_path / f"{index}.png").write_bytes(to_png((pixels * 255).round().byte()))
        rows.append(f"{index};{names[first].upper()};{names[second] if index else ''}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    table = tmp_path / "t.csv"
    run = feint.attack(model, table, classes=names, attack="square", queries=1, out=fresh())
    rows = sorted(run.rows, key=lambda row: row.image)
    assert [row.target for row in rows] == [None, *(ranks[1] for ranks in order[1:])]
    assert rows[0].status == "skipped"


def test_a_model_that_answers_with_names(fresh):
    names, model = ["zebra", "Sea lion", "ant, emmet", "moth"], Whole()
    truth = model(pictures()).argmax(1).tolist()

    def tags(pixels):
        return [dict(zip(names, row, strict=True)) for row in model(pixels).softmax(1).tolist()]

    typed = [["ZEBRA", "sea_lion", "emmet", "moth"][label] for label in truth]
    options = {"attack": "square", "queries": 1}
    run = feint.attack(tags, pictures(), typed, out=fresh(), **options)
    assert run.summary[0].clean_accuracy == 1
    with pytest.raises(feint.Refusal, match="answers with names"):
        feint.attack(tags, pictures(), truth, out=fresh(), **options)
