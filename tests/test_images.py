"""Every form of the same images gives the same pixels and labels."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from toys import Whole, convnet, pictures

import feint
from feint.audit.options import Inputs
from feint.data.images import to_picture, to_png

PIXELS = (pictures() * 255).round().byte()
LABELS = Whole()(pictures()).argmax(1).tolist()


def check(images, labels=None, **options):
    items = Inputs(**options).read(images, labels).items
    assert torch.equal(torch.stack([item.pixels(None, 3) for item in items]), PIXELS)
    assert [item.label for item in items] == LABELS


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for index, pixels in enumerate(PIXELS):
        (tmp_path / f"pictures/é {index}.PNG").write_bytes(to_png(pixels))
    (tmp_path / "pictures/notes.txt").write_text("stray")
    return tmp_path / "pictures"


def test_memory_and_npz(tmp_path):
    check(pictures(), torch.tensor(LABELS))
    check(PIXELS.permute(0, 2, 3, 1).numpy(), np.array(LABELS))
    check(torch.utils.data.TensorDataset(pictures(), torch.tensor(LABELS)))
    check([(to_picture(pixels), label) for pixels, label in zip(PIXELS, LABELS, strict=True)])
    np.savez(tmp_path / "set.npz", images=PIXELS.numpy(), labels=LABELS)
    check(tmp_path / "set.npz")


def test_csv(folder):
    table = folder.parent / "table.csv"
    lines = [f"pictures/é {index}.PNG,{label}" for index, label in enumerate(LABELS)]
    table.write_text("\r\n".join(["File,LABEL", *lines, ",", ""]), "utf-8-sig")
    check(table)
    table.write_text(
        "\n".join(["Id,True", *(f"é {i},{n + 1}" for i, n in enumerate(LABELS))]), "utf-8"
    )
    columns = {"file_column": "Id", "label_column": "True", "label_base": 1}
    check(table, image_folder=folder, **columns)
    check(folder, table, **columns)
    check(folder.parent, image_folder="pictures", **columns)
    for missing in ("file_column", "label_column"):
        with pytest.raises(feint.Refusal, match=missing.replace("_", "-")):
            check(table, **columns | {missing: None})
    with pytest.raises(feint.Refusal, match="--image-folder"):
        check(table, **columns)


def test_parquet_labels_are_matched_by_name(tmp_path, fresh):
    names = {"info": {"features": {"label": {"names": list("abcd")}}}}
    table = pa.table({"img": [{"bytes": to_png(p), "path": None} for p in PIXELS], "label": LABELS})
    path = tmp_path / "set.parquet"
    parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(names)}), path, 4)
    check(path)
    reverse = feint.Model(lambda x: Whole()(x).flip(1), classes=list("dcba"))
    run = feint.attack(reverse, path, attack="square", queries=1, skip=1, limit=4, out=fresh())
    assert sorted((row.image, 3 - row.label) for row in run.rows) == [
        (f"{i:05}", LABELS[i]) for i in range(1, 5)
    ]


def test_class_folders_are_matched_to_the_models_names(tmp_path, fresh):
    names = ["zebra", "Sea lion", "ant", "moth"]
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        place = tmp_path / "set" / names[label].lower().replace(" ", "_")
        place.mkdir(parents=True, exist_ok=True)
        (place / f"{index}.png").write_bytes(to_png(pixels))
    run = feint.attack(
        Whole(), tmp_path / "set", attack="square", classes=names, queries=1, out=fresh()
    )
    assert run.summary[0].clean_accuracy == 1


def test_mixed_sizes_a_corrupt_file_and_a_run_folder_among_the_images(folder):
    (folder / "broken.jpg").write_bytes(b"not a picture")
    Image.new("L", (20, 9), 90).save(folder / "grey.bmp")
    for _ in range(2):
        run = feint.attack(
            convnet(), folder, attack="square", eps=0.4, queries=20, out=folder / "run"
        )
    assert len(run.rows) == 8
    assert [row.image for row in run.rows if row.status == "error"] == ["broken.jpg"]
    assert run.summary[0].fooled


def test_files_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    to_picture(PIXELS[0]).rotate(90).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(PIXELS[1, 0].numpy().astype(np.uint16) * 257).save(tmp_path / "b.png")
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "c.png")
    turned, deep, clear = (item.pixels(None, 3) for item in Inputs().read(tmp_path).items)
    assert torch.equal(turned, PIXELS[0])
    assert torch.equal(deep, PIXELS[1, :1].expand(3, -1, -1))
    assert (clear == 255).all()
