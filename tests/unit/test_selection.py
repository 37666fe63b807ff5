"""Class filters, bad images, and folders as people have them."""

import os
import shutil
import struct
import unicodedata
import zlib

import pytest
from helpers import LIBRARIES, SMALL, Numbers, config_for, numbers_of
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources import inspection
from speedtune.sources.resolve import Opener, open_source
from speedtune.testing.pictures import COUNT, label_of


@pytest.fixture
def damaged(numbered, tmp_path):
    root = shutil.copytree(numbered, tmp_path / "data")
    (root / "class4" / "101.jpg").write_bytes((root / "class4" / "101.jpg").read_bytes()[:-30])
    (root / "class4" / "102.jpg").write_bytes(b"")
    (root / "class0" / "dangling.jpg").symlink_to("nowhere")
    os.mkfifo(root / "class0" / "pipe.jpg")
    return root


@pytest.mark.parametrize("library", LIBRARIES)
def test_classes_and_skip_bad_leave_the_same_files_out_of_every_library(damaged, library):
    with pytest.raises(InputError, match=r"(?s)4 files.*dangling.*pipe.*101\.jpg: .*truncated.*102\.jpg: it is empty"):
        make_loader(damaged, config_for(library), transform=T.ToTensor())
    loader = make_loader(damaged, config_for(library), classes="class4,class1", skip_bad=True)
    batches = list(loader)
    assert sorted(numbers_of(batches)) == [number for number in range(101) if label_of(number) in (1, 4)]
    assert {label for _, labels in batches for label in labels.tolist()} == {1, 4}
    assert len(loader.dataset) == len(numbers_of(batches))


def test_bad_files_in_other_classes_do_not_matter(damaged):
    assert len(make_loader(damaged, config_for("torch"), classes=2).dataset) == 20


def test_a_dataset_object_is_checked_and_filtered_but_not_changed(damaged):
    dataset = ImageFolder(damaged, T.ToTensor())
    with pytest.raises(InputError, match=r"101\.jpg"):
        make_loader(dataset, config_for("torch"))
    assert sorted(numbers_of(make_loader(dataset, config_for("torch"), skip_bad=True))) == list(range(101))
    assert len(dataset) == COUNT + 2
    for data, message in [(Numbers(), "reads itself"), (DataLoader(dataset, sampler=[0]), "your sampler")]:
        for keywords in ({"skip_bad": True}, {"classes": 1}):
            with pytest.raises(InputError, match=message):
                make_loader(data, config_for("torch"), **keywords)


def test_only_new_and_changed_files_are_checked_again(damaged, numbered, monkeypatch):
    open_source(damaged, Cache(), skip_bad=True)
    shutil.copy(numbered / "class0" / "000.jpg", damaged / "class0" / "001.jpg")
    checked, check = [], inspection._inspect
    monkeypatch.setattr(inspection, "_inspect", lambda *arguments: checked.append(arguments) or check(*arguments))
    assert len(open_source(damaged, Cache(), skip_bad=True)) == 101
    assert len(checked) == 1 + 4


def test_an_image_over_the_pixel_limit_is_refused_from_its_header(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    (tmp_path / "a").mkdir()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0))
    (tmp_path / "a" / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(InputError, match=r"huge\.png: it has over 178,956,970 pixels"):
        make_loader(tmp_path, config_for("torch"))


def test_class_names_as_people_type_them(numbered, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (root := tmp_path / "mes photos").mkdir()
    for name in ["1", "Dog", unicodedata.normalize("NFD", "café"), "dog", "tench, Tinca"]:
        (root / name).symlink_to(numbered / "class0")

    def labels(classes):
        return sorted(set(open_source("~/mes photos", Cache(), classes=classes).labels.tolist()))

    assert [labels("CAFÉ, dog"), labels("tench, Tinca"), labels("1"), labels([1]), labels("4")] == [
        [2, 3],
        [4],
        [0],
        [1],
        [4],
    ]
    for classes, message in [
        ("DOG", "could be any of"),
        ("dgo", "Did you mean 'dog'"),
        (9, "Unknown class"),
        ("", "at least"),
    ]:
        with pytest.raises(InputError, match=message):
            labels(classes)


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_validation_data_gets_the_tuned_class_numbers_and_filter(damaged, numbered, tmp_path):
    keywords = {"classes": "class1,class4", "skip_bad": True}
    best = speedtune.tune(damaged, **keywords, **SMALL)
    assert "102.jpg: it is empty" in str(best)
    assert best._record.first_batch > 0
    with pytest.raises(speedtune.NotTunedError, match="only"):
        speedtune.load_best(damaged, skip_bad=True, transform=T.ToTensor())
    found = eval(str(best).splitlines()[-2].partition(" = ")[2])  # the line to paste
    for name in ("class2", "class4"):
        shutil.copytree(numbered / name, tmp_path / "elsewhere" / name)
    batches = list(found.loader(data=tmp_path / "elsewhere", transform=T.ToTensor(), shuffle=False))
    assert numbers_of(batches) == list(range(83, COUNT))
    assert {label for _, labels in batches for label in labels.tolist()} == {4}
    (tmp_path / "elsewhere" / "class2").rename(tmp_path / "elsewhere" / "zebra")
    with pytest.raises(InputError, match="zebra"):
        found.loader(data=tmp_path / "elsewhere")


@pytest.mark.usefixtures("no_trials")
def test_a_datasets_own_class_numbers_hold_for_filters_and_for_validation_folders(numbered):
    class Sparse(ImageFolder):
        def find_classes(self, directory):
            return ["class1", "class3"], {"class1": 30, "class3": 10}

    tuned = open_source(Sparse(numbered, target_transform=abs), Cache(), classes="class1")
    assert set(tuned.labels.tolist()) == {30}
    with pytest.raises(InputError, match="class0, class2, class4"):
        Opener.of(numbered, Cache()).open(like=tuned)
    tuned.class_to_idx |= {"class0": 1, "class2": 1, "class4": 1}
    other = Opener.of(numbered, Cache()).open(like=tuned)
    assert (list(dict.fromkeys(other.labels.tolist())), other.target_transform) == ([1, 30, 10], abs)
