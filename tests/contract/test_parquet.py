"""Parquet, Arrow and saved Hugging Face datasets as sources."""

import io
import os

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from helpers import assert_one_epoch, config_for, torch_and
from PIL import Image
from tabular import assert_captioned, columns_of, in_order, write_parquet

from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.sources.tables.parquet import ArrowTable
from speedtune.testing.pictures import COUNT


@pytest.mark.parametrize("library", torch_and("torchdata", "deeplake"))
def test_every_library_serves_images_with_captions(numbered, tmp_path, library):
    path = write_parquet(tmp_path / "data", numbered, ["caption", "image"])
    assert_captioned(make_loader(path, config_for(library, layout="decoded")))


@pytest.mark.parametrize(("library", "workers"), [("torch", 0), ("torch", 2), ("torchdata", 2)])
def test_it_is_read_in_place_and_shuffled(numbered, tmp_path, library, workers):
    with make_loader(write_parquet(tmp_path / "data", numbered), config_for(library, num_workers=workers)) as loader:
        assert loader.config.layout == "source"
        assert assert_one_epoch(loader) != assert_one_epoch(loader)


def test_an_epoch_reads_each_row_group_once(numbered, tmp_path, monkeypatch):
    loader, read, rows = (
        make_loader(write_parquet(tmp_path / "data", numbered), config_for("torch", 8, 0)),
        [],
        ArrowTable.rows,
    )
    monkeypatch.setattr(ArrowTable, "rows", lambda self, chunk, *more: read.append(chunk) or rows(self, chunk, *more))
    assert_one_epoch(loader)
    assert len(read) == len(set(read)) == 5


def test_what_img2dataset_writes(numbered, tmp_path):
    columns = columns_of(numbered)
    others = {"url": [f"https://example.org/{n}" for n in range(COUNT)], "status": ["success"] * COUNT}
    images = [*columns["image"][:70], None, *columns["image"][71:]]
    path = write_parquet(tmp_path / "data", numbered, ["caption", "url", "status", "jpg"], jpg=images, **others)
    (path / "0_stats.json").write_text("{}")
    with pytest.raises(InputError, match=r"1\.parquet, row 10: its jpg is missing"):
        open_source(path, Cache())
    assert len(assert_captioned(make_loader(path, config_for("torch"), skip_bad=True), whole=False)) == COUNT - 1
    assert {
        "Left out: url, status" in note or "1 row of 103" in note
        for note in open_source(path, Cache(), skip_bad=True).notes
    } == {True}
    with pytest.raises(InputError, match=r"downloads nothing.*img2dataset"):
        open_source(write_parquet(tmp_path / "urls", numbered, ["url", "caption"], **others), Cache())


@pytest.mark.slow
def test_hugging_face_datasets(numbered, tmp_path):
    import datasets

    columns, names = columns_of(numbered), [f"class{label}" for label in range(5)]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)})
    whole = datasets.Dataset.from_dict(
        {"image": [{"bytes": each} for each in columns["image"]], "label": columns["label"]}, features
    )
    datasets.DatasetDict(train=whole, test=whole.select(range(9))).save_to_disk(
        tmp_path / "saved", num_shards={"train": 2, "test": 1}
    )
    whole.to_parquet(tmp_path / "hub" / "train-00000-of-00001.parquet")
    whole.select(range(9)).to_parquet(tmp_path / "hub" / "test-00000-of-00001.parquet")
    for path in (tmp_path / "saved", tmp_path / "hub"):
        assert_one_epoch(make_loader(path, config_for("torch"), classes="class1,class3"), [1, 3])
        assert len(open_source(path, Cache(), split="test")) == 9
    assert_one_epoch(make_loader(tmp_path / "saved" / "train", config_for("torchdata", layout="decoded")))


def test_a_table_with_no_image(tmp_path):
    vectors = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    table = {"x": vectors.tolist(), "ids": [[1], [1, 2], [3], [4]], "score": [0.5, 1, 2, 3], "text": list("abcd")}
    pyarrow.feather.write_feather(pyarrow.table(table), tmp_path / "a.arrow")
    ((x, ids, score, text),) = in_order(tmp_path / "a.arrow")
    assert (x.tolist(), score.tolist(), list(text)) == (table["x"], table["score"], table["text"])
    assert [list(each) for each in ids] == table["ids"]
    ((text, x),) = make_loader(
        tmp_path / "a.arrow", config_for("torch", layout="decoded"), columns="text,x", shuffle=False
    )
    assert isinstance(x, torch.Tensor) and list(text) == table["text"]


def test_columns_that_are_ambiguous_or_missing(numbered, tmp_path):
    path = write_parquet(tmp_path / "data", numbered, ["image", "age", "sex"], age=[1] * COUNT, sex=[0] * COUNT)
    with pytest.raises(InputError, match="data, what goes with the image could be age or sex"):
        open_source(path, Cache())
    with pytest.raises(InputError, match=r"'ages'.*age"):
        open_source(path, Cache(), columns="image,ages")
    assert in_order(path, columns="Image,AGE")[0][1].tolist() == [1] * 8
    with pytest.raises(InputError, match="columns applies to"):
        open_source(numbered, Cache(), columns="image")


@pytest.mark.parametrize("damage", ["a page", "the footer"])
def test_a_damaged_file_is_named_or_skipped(numbered, tmp_path, damage):
    path = write_parquet(tmp_path / "data", numbered)
    content = bytearray((path / "1.parquet").read_bytes())
    content[200] ^= 0xFF
    (path / "1.parquet").write_bytes(content if damage == "a page" else content[:-20])
    with pytest.raises(InputError, match=r"1\.parquet, row 0: .*cannot be read"):
        open_source(path, Cache())
    assert sum(len(labels) for _, labels in in_order(path, skip_bad=True)) == (COUNT - 25 if damage == "a page" else 60)


def test_a_file_that_changes_is_indexed_again(numbered, tmp_path):
    path = write_parquet(tmp_path / "data", numbered)
    make_loader(path, config := config_for("torch", layout="decoded")).close()
    write_parquet(path, numbered, label=[4] * COUNT)
    assert {label for _, labels in make_loader(path, config) for label in labels.tolist()} == {4}


def test_files_with_one_name_size_and_time_in_two_folders_are_told_apart(tmp_path):
    for label, folder in enumerate("ab"):
        Image.new("RGB", (4, 4), (255 * label,) * 3).save(image := io.BytesIO(), "BMP")
        (path := tmp_path / folder / "part-0.parquet").parent.mkdir()
        table = pyarrow.table({"image": [image.getvalue()] * 3, "label": [label] * 3})
        pyarrow.parquet.write_table(table, path, compression=None, write_statistics=False)
        os.utime(path, ns=(0, 0))
    data, config = f"{tmp_path}/{{a,b}}/part-0.parquet", config_for("torch", layout="decoded")
    make_loader(data, config).close()
    for label in (0, 1):
        assert [images.unique().tolist() for images, _ in make_loader(data, config, classes=[label])] == [[label]]


def test_one_splits_copy_does_not_supersede_anothers(numbered, tmp_path):
    path, config = write_parquet(tmp_path / "hub", numbered), config_for("webdataset")
    for number, split in enumerate(("train", "test")):
        (path / f"{number}.parquet").rename(path / f"{split}-0.parquet")
    for prepare in (True, False):
        for split in ("train", "test"):
            make_loader(path, config, split=split, prepare=prepare).close()
