"""A table of file names and labels beside a folder."""

import json
import re

import pytest
from helpers import assert_one_epoch, config_for, numbers_of
from PIL import Image
from tabular import assert_captioned, caption_of, in_order, numbered_rows, write_label_table

from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source

AS_PEOPLE_SAVE_IT = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "a byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "Excel's line for the separator": lambda text: "sep=;\n" + text.replace(",", ";"),
    "spaces between the cells": lambda text: text.replace(",", " "),
    "capitals": str.upper,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,\n", 3) + "\n\n",
    "spaces and quotes": lambda text: "\n".join('"{}", {} '.format(*line.split(",")) for line in text.split("\n")),
    "exponents": lambda text: re.sub(r",(\d)", r",\1.00E+00", text),
    "no endings": lambda text: text.replace(".jpg", ""),
    "paths": lambda text: text.replace("img_", "images\\img_"),
    "an index": lambda text: "\n".join(f"{place or ''},{line}" for place, line in enumerate(text.split("\n"))),
}


@pytest.fixture
def table(numbered, tmp_path):
    return write_label_table(tmp_path / "contest", numbered)


def samples_of(path, **keywords):
    batches = in_order(path, **keywords)
    return list(zip(numbers_of(batches), (label for _, labels in batches for label in labels.tolist()), strict=True))


@pytest.mark.parametrize("way", AS_PEOPLE_SAVE_IT)
def test_it_gives_the_same_samples_however_it_was_saved(table, numbered, way):
    table.write_bytes(AS_PEOPLE_SAVE_IT[way](table.read_text()).encode())
    assert samples_of(table) == [(number, label) for number, _, label in numbered_rows(numbered)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "Training set\n" + text, "no title above it"),
        (lambda text: "Training set,\n" + text, "no title above it"),
        (lambda text: text.partition("\n")[2], "has no header"),
        (
            lambda text: text.replace("file", "fichier é").encode("cp1252").decode("utf-8", "surrogateescape"),
            "not UTF-8",
        ),
        (lambda text: text + "\nimg_999.jpg,1", r"train\.csv, row 104: .*img_999\.jpg is not in"),
        (lambda text: text + '\n\nimg_1.jpg,"Hi" he said', "row 104, a cell begins with a quotation mark"),
        (lambda text: text + "\nimg_1.jpg,", "row 104: its label is missing"),
        (lambda text: text + "\nimg_1.jpg,n/a", "row 104: .*'n/a' is not a number"),
        (lambda text: re.sub(r",\d", ",", text), "column label .* is empty"),
        (lambda text: re.sub(r",(\d)", r',"\1,000.0"', text), "thousands separator"),
        (lambda text: "file,label\nimg_1.jpg,cat\nimg_2.jpg,cat.", "differ only in"),
        (lambda text: "", "train.csv"),
    ],
)
def test_what_cannot_be_read_is_named(table, change, message):
    table.write_bytes(change(table.read_text()).encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=message):
        open_source(table, Cache())


def test_bad_rows_can_be_skipped_and_are_counted(table):
    table.write_text(table.read_text() + "\nimg_999.jpg,1\nimg_1.jpg,")
    assert_one_epoch(make_loader(table, config_for("torch", layout="decoded"), skip_bad=True))
    assert "2 rows of 105 left out" in open_source(table, Cache(), skip_bad=True).notes[0]


def test_json_lines_with_class_names_and_captions(table, numbered):
    rows = [
        {"id": f"img_{n}", "label": f"class{label}", "caption": caption_of(n)}
        for n, _, label in numbered_rows(numbered)
    ]
    (path := table.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    assert_one_epoch(make_loader(path, config_for("webdataset"), classes="class0,class4"), [0, 4])
    assert_captioned(make_loader(path, config_for("torchdata", layout="decoded"), columns="id,caption"))


def test_another_table_takes_the_class_numbers_of_the_tuned_one(table):
    from speedtune.sources.resolve import Opener

    table.write_text("file,kind\nimg_1.jpg,ant\nimg_2.jpg,bee")
    table.with_name("val.csv").write_text("file,kind\nimg_3.jpg,bee")
    opener = Opener.of(table, Cache())
    assert opener.for_other_data(table.with_name("val.csv")).open(like=opener.open()).labels.tolist() == [1]


def test_the_images_may_be_elsewhere(table, tmp_path):
    (table.parent / "images").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="--images"):
        open_source(table, Cache())
    assert_one_epoch(make_loader(table, config_for("torch"), data_dir=tmp_path / "elsewhere"))


def write(root, files, table, name="labels.csv"):
    """Write images whose width is their position among the files, counted from 1."""
    for width, file in enumerate(files, 1):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (width, 2)).save(root / file)
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(table if isinstance(table, str) else "\n".join(map(json.dumps, table)))
    return root / name


def read(path, **keywords):
    return [(image.width, *rest) for batch in in_order(path, collate_fn=list, **keywords) for image, *rest in batch]


@pytest.mark.parametrize("ending", [".jpg", ""])
def test_several_rows_for_each_image(ending, tmp_path):
    rows = [(name, f"{word} {name}") for name in "ab" for word in ("one", "two", "three")]
    text = "image,caption\n" + "".join(f"{name}{ending},{caption}\n" for name, caption in rows)
    path = write(tmp_path, ["Images/a.jpg", "Images/b.jpg"], text)
    assert read(path) == [(1 + (name == "b"), caption) for name, caption in rows]


def test_images_spread_over_folders_at_any_depth(tmp_path):
    files = ["part_1/a.jpg", "part_1/b.jpg", "part_2/c.gif", "more/deep/down/d.tga", "masks/a.png"]
    assert read(write(tmp_path, files, "id,label\na,0\nb,1\nc,2\nd,3")) == [(1, 0), (2, 1), (3, 2), (4, 3)]


def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path):
    files = ["images/a.jpg", "images/b.jpg", "images/c.jpg", "masks/a.png", "masks/d.png"]
    with pytest.raises(InputError, match=r"row 4: .*d is not in"):
        read(write(tmp_path, files, "id,label\na,0\nb,1\nc,2\nd,3"))
    with pytest.raises(InputError, match=r"row 2: .*images/d\.png is not in"):
        read(write(tmp_path, files, "id,label\nimages/a.jpg,0\nimages/d.png,3"))


def test_names_that_repeat_in_class_folders_are_ambiguous(tmp_path):
    path = write(tmp_path, ["cat/a.jpg", "cat/b.jpg", "dog/a.jpg"], "file,label\na.jpg,cat\nb.jpg,cat\na.jpg,dog")
    with pytest.raises(InputError, match=r"are in .*cat and .*dog"):
        read(path)


@pytest.mark.parametrize(
    "prefix",
    [
        "{root}/set/img/",
        "file://{root}/set/img/",
        "../set/img/",
        "./img//",
        "set/img/",
        "/kaggle/input/set/img/",
        "C:\\Users\\me\\set\\IMG\\",
        "renamed/",
    ],
)
def test_paths_written_in_any_usual_way(prefix, tmp_path):
    text = "path,label\n" + "".join(f"{prefix.format(root=tmp_path)}{name}.jpg,{n}\n" for n, name in enumerate("ab"))
    assert read(write(tmp_path / "set", ["img/a.jpg", "img/b.jpg"], text)) == [(1, 0), (2, 1)]


@pytest.mark.parametrize("prefix", ["{root}/img/", "../img/"])
def test_paths_that_lead_out_of_the_tables_folder(prefix, tmp_path):
    text = f"path,label\n{prefix.format(root=tmp_path)}a.jpg,7"
    assert read(write(tmp_path, ["img/a.jpg"], text, "tables/labels.csv")) == [(1, 7)]


def test_unicode_forms_make_no_difference(tmp_path):
    path = write(tmp_path, ["e\u0301.jpg", "\u00f1.jpg"], "file,label\n\u00e9.jpg,caf\u00e9\nn\u0303.jpg,cafe\u0301")
    assert read(path) == [(1, 0), (2, 0)]


@pytest.mark.parametrize(
    "values", [["007", "1e3"], [" a ", ""], [1.0, 2.0], [True, False], [2**62 + 1, 3], [1, "a"], [[1.0], {"a": None}]]
)
def test_json_values_keep_their_types(values, tmp_path):
    rows = [{"file_name": f"{name}.png", "text": value} for name, value in zip("ab", values, strict=True)]
    assert repr([value for _, value in read(write(tmp_path, ["a.png", "b.png"], rows, "t.jsonl"))]) == repr(values)


def test_digits_in_a_csv_can_be_text(tmp_path):
    path = write(tmp_path, ["a.png", "b.png"], "file,plate,text,ok\na.png,007,01,True\nb.png,1e3,02,false")
    assert read(path, columns="file,plate:text,text,ok") == [(1, "007", "01", True), (2, "1e3", "02", False)]
    assert read(path, columns="file,plate") == [(1, 7), (2, 1000)]


def test_a_folder_is_read_through_its_metadata_file(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / "a" / split, ["0.png"], [{"file_name": "0.png", "note": split}], "metadata.jsonl")
    write(
        tmp_path / "b",
        ["train/0.png", "test/0.png"],
        "file_name,note\ntrain/0.png,train\ntest/0.png,test",
        "metadata.csv",
    )
    for root in (tmp_path / "a", tmp_path / "b"):
        assert [read(root, split=split)[0][1] for split in (None, "test")] == ["train", "test"]
        assert len(read(root)) == 1


def test_a_column_has_one_type_in_every_batch(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"file": "a.jpg", "age": age}) + "\n" for age in (1, 0.1)))
    assert in_order(tmp_path / "a.jsonl")[0][1].tolist() == [1.0, 0.1]
    (tmp_path / "a.csv").write_text("file,label,age\na.jpg,TRUE,1\na.jpg,FALSE,2\n")
    assert in_order(tmp_path / "a.csv", columns="file,label,age")[0][1].tolist() == [True, False]
