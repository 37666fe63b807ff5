"""A table of file names and labels beside a folder."""

import json
import re

import pytest
from helpers import assert_one_epoch, config_for, numbers_of
from tabular import assert_captioned, caption_of, in_order, numbered_rows, write_label_table

from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source

AS_PEOPLE_SAVE_IT = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "a byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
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
        (lambda text: text + "\nimg_1.jpg,", "row 104: its label is missing"),
        (lambda text: text + "\nimg_1.jpg,n/a", "row 104: .*'n/a' is not a number"),
        (lambda text: re.sub(r",\d", ",", text), "column label .* is empty"),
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
