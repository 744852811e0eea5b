"""Every form of the same images gives the same pixels and labels."""

import io
import json
import os
import struct
import tracemalloc
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pytest
import torch
import torchvision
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


def test_every_format_and_colour_mode(tmp_path):
    picture = to_picture(PIXELS[0])
    picture.save(tmp_path / "a.WebP", lossless=True)
    picture.save(tmp_path / "b.Bmp")
    picture.save(tmp_path / "c.tiff", compression="tiff_lzw")
    picture.convert("CMYK").save(tmp_path / "d.TIF")
    picture.convert("RGBA").save(tmp_path / "e.png")
    picture.save(tmp_path / "f.jpg", "PNG")
    palette = Image.fromarray(np.arange(144, dtype=np.uint8).reshape(12, 12))
    palette.putpalette(picture.tobytes())
    palette.save(tmp_path / "g.png")
    items = Inputs().read(tmp_path).items
    assert [torch.equal(item.pixels(None, 3), PIXELS[0]) for item in items] == [True] * 7

    exif = Image.Exif()
    exif[0x0112] = 6
    for mode in ("RGB", "CMYK"):
        wide = Image.new("RGB", (32, 16), (200, 40, 90))
        wide.paste((0, 0, 0), (0, 0, 16, 16))
        wide.convert(mode).save(tmp_path / "h.JPEG", quality=100, subsampling=0, exif=exif)
        pixels = Inputs().read(tmp_path / "h.JPEG").items[0].pixels(None, 3)
        assert pixels.shape == (3, 32, 16)
        assert pixels[:, 4, 8].max() <= 2
        assert pixels[:, 28, 8].tolist() == pytest.approx([200, 40, 90], abs=2)


def test_stray_files_and_equal_names(tmp_path, fresh):
    root = tmp_path / "set"
    for name in ("0/x.png", "1/x.png", "1/deep/x.png", "1/._x.png", ".git/x.png", "0/x.heic"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(to_png(PIXELS[len(name) % 6]))
    (root / "labels.csv").touch()
    (root / "0/cut.png").write_bytes(to_png(PIXELS[0])[:200])
    (root / "0/empty.png").touch()
    images = Inputs().read(root)
    assert "1 .heic" in images.notes[0]
    assert "--labels" in images.notes[1]
    run = feint.attack(Whole(), root, attack="square", queries=1, out=fresh())
    assert {row.image: row.status == "error" for row in run.rows} == {
        "0/cut.png": True,
        "0/empty.png": True,
        "0/x.png": False,
        "1/x.png": False,
        "1/deep/x.png": False,
    }


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has such files")
def test_names_that_are_no_text_and_files_that_never_end(tmp_path, fresh):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / os.fsdecode(b"caf\xe9.png")).write_bytes(to_png(PIXELS[0]))
    os.mkfifo(tmp_path / "set/pipe.png")
    run = feint.attack(Whole(), tmp_path / "set", attack="square", queries=1, out=fresh())
    assert {r.image: r.status == "error" for r in run.rows} == {
        "caf\\xe9.png": False,
        "pipe.png": True,
    }


@pytest.mark.parametrize(
    ("side", "size", "message"),
    [(11_000, 8, "120,000,000"), (60_000, 8, "120,000,000"), (5_000, None, "--size")],
)
def test_the_pixel_limits_are_read_from_the_header(tmp_path, fresh, side, size, message):
    """The file has almost no pixel data, so that decoding it would fail in another way."""
    content = bytearray(to_png(PIXELS[0]))
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(feint.Refusal, match=message):
        feint.attack(Whole(), tmp_path / "huge.png", attack="square", size=size, out=fresh())


def listing(header="file,label", row="é {i}.PNG,{label}", end="\n"):
    rows = [row.format(i=i, label=label) for i, label in enumerate(LABELS)]
    return end.join([header, *rows, ""])


SAVED = {
    "semicolons": listing("file;label", "é {i}.PNG;{label}").encode(),
    "bars": listing("file | label", "é {i}.PNG | {label}").encode(),
    "unicode text": listing("file\tlabel", "é {i}.PNG\t{label}", "\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + listing()).encode("utf-16-be"),
    "old Mac": listing(end="\r").encode(),
    "doubled returns": listing(end="\r\r\n").encode(),
    "quoted": listing('"File", "Label"', '"é {i}.PNG", "{label}"').encode("utf-8-sig"),
    "sep line": listing("sep=;\nfile;label", "é {i}.PNG;{label}").encode("utf-8-sig"),
    "title": listing("Cats, dogs, and more;;\n;;\n;FILE;LABEL", ";é {i}.PNG;{label}").encode(),
    "title like a column": listing("Image\n\nfilename,class").encode(),
    "empty rows": listing("\n,\nfile,label,,", "é {i}.PNG,{label},,\n,,,\n").encode(),
    "floats": listing(row="é {i}.PNG,{label}.0").encode(),
    "decimal commas": listing("file;label", "é {i}.PNG;{label},00").encode(),
    "decomposed": unicodedata.normalize("NFD", listing()).encode(),
    "other case": listing(row="É {i}.png,{label}").encode(),
    "row numbers": listing(",label,file,note", '{i},{label},é {i}.PNG,"a;b\nc"').encode(),
    "two headers": (listing() + "file,label\n").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_table_is_the_clean_table(folder, form):
    table = folder / "labels.CSV"
    table.write_text(listing(), "utf-8")
    clean = Inputs().read(table).record()
    table.write_bytes(SAVED[form])
    assert Inputs().read(table).record() == clean
    check(folder, table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (listing().encode("cp1252"), "not UTF-8 text .see line 2"),
        (b"\r\n,\r\n", "empty|no header"),
        (listing("").encode(), "no header"),
        (listing("file,label,Label", "é {i}.PNG,{label},0").encode(), "2 columns are called"),
        (listing(row="é {i}.PNG,tench, Tinca tinca").encode(), "line 2 .* 3 cells"),
        (listing(row='é {i}.PNG,"{label}').encode(), "quotation mark"),
        ((listing() + ",3").encode(), "line 8 .* no file"),
        ((listing() + "é 0.PNG,1").encode(), "2 times"),
        ((listing() + "é 0,1").encode(), "lists one file as"),
        ((listing() + "twin,1").encode(), "twin.jpg or twin.png"),
    ],
)
def test_a_table_in_doubt_is_refused_with_the_cause(folder, content, message):
    (folder / "twin.png").touch()
    (folder / "twin.jpg").touch()
    (folder / "labels.csv").write_bytes(content)
    with pytest.raises(feint.Refusal, match=message):
        Inputs().read(folder / "labels.csv")


def test_names_in_a_table_find_their_files(tmp_path):
    place = tmp_path / "images" / unicodedata.normalize("NFD", "Été")
    place.mkdir(parents=True)
    for index, pixels in enumerate(PIXELS):
        (place / f"{index + 1:04}.png").write_bytes(to_png(pixels))
    rows = [f"images\\été\\{index + 1},{label}" for index, label in enumerate(LABELS)]
    (tmp_path / "t.csv").write_text("\n".join(["file,label", *rows]), "utf-8")
    check(tmp_path / "t.csv")
    check(tmp_path / "images", tmp_path / "t.csv")


def test_arrays_on_disk(tmp_path):
    last = PIXELS.permute(0, 2, 3, 1).numpy()
    path = tmp_path / "set.npz"
    for array in (last, np.asfortranarray(last), (last / 255).astype(">f8")):
        for save in (np.savez, np.savez_compressed):
            save(path, Y=np.array(LABELS)[:, None], X=array)
            check(path)
    np.savez(path, x_test=last, y_test=LABELS)
    check(path, file_column="x_test", label_column="y_test")
    np.save(tmp_path / "set.npy", last)
    check(tmp_path / "set.npy", LABELS)
    np.savez(path, images=np.array([last[0], last[0, :5], None], dtype=object))
    with pytest.raises(feint.Refusal, match="not loaded"):
        check(path)


@pytest.mark.parametrize("kind", ["npz", "compressed", "parquet"])
def test_large_files_stream(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("feint.data.parquet._IN_MEMORY", 2**16)
    array = np.random.default_rng(0).integers(0, 256, (400, 64, 64, 3), dtype=np.uint8)
    path = tmp_path / ("set.parquet" if kind == "parquet" else "set.npz")
    if kind == "parquet":
        files = [io.BytesIO() for _ in array]
        for pixels, file in zip(array, files, strict=True):
            Image.fromarray(pixels).save(file, "BMP")
        parquet.write_table(pa.table({"image": [file.getvalue() for file in files]}), path)
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(path, images=array)
    tracemalloc.start()
    images = Inputs().read(path)
    images.record()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 3
    for index in (399, 7):
        assert np.array_equal(images.items[index].pixels(None, 3).permute(1, 2, 0), array[index])


def test_paths_records_and_pairs_in_lists(folder):
    check(sorted(folder.glob("*.PNG")), LABELS)
    check([{"image": to_picture(p), "label": n} for p, n in zip(PIXELS, LABELS, strict=True)])
    check([[pixels, label] for pixels, label in zip(PIXELS, LABELS, strict=True)])
    with pytest.raises(feint.Refusal, match=r"its \.dataset"):
        check(torch.utils.data.DataLoader(PIXELS))
    with pytest.raises(feint.Refusal, match="two arguments"):
        check((PIXELS, LABELS))
    assert torch.equal(Inputs().read(to_picture(PIXELS[0])).items[0].pixels(None, 3), PIXELS[0])


def test_a_dataset_with_a_corrupt_file(tmp_path, fresh):
    for name in ("a", "b"):
        (tmp_path / "set" / name).mkdir(parents=True)
        (tmp_path / "set" / name / "x.png").write_bytes(to_png(PIXELS[0]) if name == "a" else b"?")
    for transform in (None, int):
        dataset = torchvision.datasets.ImageFolder(tmp_path / "set", target_transform=transform)
        run = feint.attack(Whole(classes=2), dataset, attack="square", queries=1, out=fresh())
        assert {r.image: r.status == "error" for r in run.rows} == {"00000": False, "00001": True}
