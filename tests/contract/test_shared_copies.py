"""Folds share one copy, and a changed file costs no more than itself."""

import os
import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_one_epoch, config_for, further, numbers_of
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import make_loader
from speedtune.batches.contents import Contents
from speedtune.cache.store import Cache
from speedtune.testing.pictures import COUNT, label_of

PACK = config_for("torch", num_workers=0, layout="decoded")


@pytest.fixture
def folder(numbered, tmp_path):
    return shutil.copytree(numbered, tmp_path / "data")


@pytest.fixture
def written(monkeypatch):
    """The samples that conversions have read."""
    counts, read = [], Contents.read
    monkeypatch.setattr(Contents, "read", lambda self, some: counts.append(len(some)) or read(self, some))
    return counts


def add_like(original, path):
    """Write a file with the pixels of another, and with bytes that no other file has."""
    path.write_bytes(original.read_bytes() + path.name.encode())


def on_disk():
    return sum({file.stat().st_ino: file.stat().st_size for file in Cache().root.rglob("samples.bin")}.values())


def read(data, config=PACK, **keywords):
    with make_loader(data, config, shuffle=False, **keywords) as loader:
        batches = list(loader)
    return numbers_of(batches), [label for _, labels in batches for label in labels.tolist()]


@pytest.mark.parametrize(
    ("library", "layout"),
    [("torch", "decoded"), ("torchdata", "encoded")]
    + [pytest.param(name, "decoded", marks=pytest.mark.slow) for name in ("dali", "ffcv")]
    + [further(name, "decoded") for name in ("deeplake", "litdata")],
)
def test_five_folds_and_their_validation_sets_make_one_copy(numbered, written, library, layout):
    parent, order = ImageFolder(numbered, T.ToTensor()), np.random.default_rng(0).permutation(COUNT)
    for fold in np.array_split(order, 5):
        for rows in (np.setdiff1d(order, fold).tolist(), fold.tolist()):
            assert read(Subset(parent, rows), config_for(library, layout=layout)) == (rows, list(map(label_of, rows)))
    (entry,) = Cache().entries()
    assert sum(written) <= COUNT + 1
    assert not on_disk() or entry.size < 1.2 * on_disk()
    assert_one_epoch(make_loader(numbered, config_for(library, layout=layout), prepare=False))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("speedtune.libraries.shared.shards._MOST_SAMPLES", 10)


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_folds_read_the_shards_of_their_dataset(numbered, small_shards, workers):
    parent, config = ImageFolder(numbered, T.ToTensor()), config_for("webdataset", num_workers=workers)
    for rows in (list(range(COUNT - 1, 20, -1)), [*range(70), 3, 3]):
        with make_loader(Subset(parent, rows), config, shuffle=True) as loader:
            batches = list(loader)
        assert sorted(numbers_of(batches)) == sorted(rows) != numbers_of(batches)
        assert torch.cat([labels for _, labels in batches]).tolist() == list(map(label_of, numbers_of(batches)))
    assert [entry.about.rpartition(", ")[2] for entry in Cache().entries()] == [f"{COUNT} samples"]


@pytest.mark.parametrize("had_its_own", [False, True])
def test_a_fold_resumes_on_the_shards_that_its_state_had(numbered, small_shards, monkeypatch, had_its_own):
    fold, config = Subset(ImageFolder(numbered, T.ToTensor()), range(20, COUNT)), config_for("webdataset", 8, 0)
    with monkeypatch.context() as patch:
        if had_its_own:
            patch.setattr("speedtune.planning.preparing.parent_of", lambda source: None)
        with make_loader(fold, config, shuffle=True) as first:
            next(batches := iter(first))
            state, rest = first.state_dict(), numbers_of(batches)
    with make_loader(fold, config, shuffle=True) as second:
        second.load_state_dict(state)
        assert numbers_of(second) == rest
    if not had_its_own:
        monkeypatch.setattr("speedtune.planning.preparing.parent_of", lambda source: None)
        with pytest.raises(speedtune.InputError, match="other shards"):
            make_loader(fold, config, shuffle=True).load_state_dict(state)


def test_folds_of_arrays_share_a_copy_too(written):
    parent = TensorDataset(torch.randint(256, (20, 3, 4, 4), dtype=torch.uint8), torch.arange(20))
    for rows in (list(range(15)), list(range(19, 4, -1))):
        images, labels = map(torch.cat, zip(*make_loader(Subset(parent, rows), PACK, shuffle=False), strict=True))
        assert labels.tolist() == rows and torch.equal(images, parent.tensors[0][rows])
    assert (sum(written), len(Cache().entries())) == (20, 1)


def test_added_removed_changed_and_moved_files_cost_only_themselves(folder, written):
    read(folder)
    size, expected = on_disk(), list(range(COUNT))
    add_like(folder / "class0/005.jpg", folder / "class4/999.jpg")
    assert read(folder)[0] == (expected := [*expected, 5])
    (folder / "class0/000.jpg").unlink()
    assert read(folder)[0] == (expected := expected[1:])
    add_like(folder / "class0/007.jpg", folder / "class0/001.jpg")
    assert read(folder)[0] == [7, *expected[1:]]
    (folder / "a new first class").mkdir()
    assert read(folder)[1][0] == 1
    assert written == [COUNT, 1, 1]
    assert (on_disk(), len(Cache().entries())) == (size // COUNT * (COUNT + 2), 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["decoded", "encoded"])
@pytest.mark.parametrize(
    "transform", [None, T.Compose([T.Lambda(lambda image: image), T.ToTensor()])], ids=["own", "user"]
)
def test_changed_files_cost_ffcv_only_themselves_too(folder, written, layout, transform):
    def assert_as_the_folder():
        config = config_for("ffcv", layout=layout)
        assert read(folder, config, transform=transform) == read(folder, config_for("torch", 8, 0, layout="source"))

    assert_as_the_folder()
    Image.open(folder / "class0/005.jpg").save(folder / "class2/999.png")
    assert_as_the_folder()
    (folder / "class0/000.jpg").unlink()
    add_like(folder / "class0/007.jpg", folder / "class0/001.jpg")
    assert_as_the_folder()
    (folder / "a new first class").mkdir()
    assert_as_the_folder()
    assert (written, len(Cache().entries())) == ([COUNT, 1, 1], 1)


def test_a_copy_that_is_mostly_outdated_is_written_anew(folder):
    read(folder)
    size = on_disk()
    for path in sorted(folder.glob("*/*"))[:60]:
        add_like(path, path)
    read(folder)
    assert (on_disk(), len(Cache().entries())) == (size, 1)


def test_touched_and_duplicated_files_cost_nothing(folder, written):
    expected = read(folder)[0]
    for path in folder.glob("*/*"):
        os.utime(path, ns=(1, 1))
    shutil.copy(folder / "class0/005.jpg", folder / "class4/999.jpg")
    assert (read(folder)[0], written) == ([*expected, 5], [COUNT])


@pytest.mark.parametrize("library", ["torch", "webdataset"])
@pytest.mark.parametrize("given", [lambda folder: folder, lambda folder: ImageFolder(folder, T.ToTensor())])
def test_a_superseded_copy_goes_when_its_last_loader_closes(folder, library, given):
    config = config_for(library, layout="decoded")
    with make_loader(given(folder), config) as old:
        add_like(folder / "class0/005.jpg", folder / "class4/999.jpg")
        make_loader(given(folder), config).close()
        assert len(Cache().entries()) == 2
        assert_one_epoch(old)
    assert [entry.about.rpartition(", ")[2] for entry in Cache().entries()] == [f"{COUNT + 1} samples"]


def test_folds_in_another_format_do_not_supersede_each_other(numbered):
    for rows in (range(80), range(20, COUNT)):
        dataset = ImageFolder(numbered, T.ToTensor())
        dataset.samples = [dataset.samples[row] for row in rows]
        make_loader(dataset, config_for("webdataset")).close()
    assert len(Cache().entries()) == 2


def test_files_of_another_folder_with_the_same_names_sizes_and_times_are_not_taken(tmp_path):
    for level, count in ((0, 3), (255, 2)):
        (root := tmp_path / str(level) / "class").mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (4, 4), (level,) * 3).save(root / f"{number}.bmp")
            os.utime(root / f"{number}.bmp", ns=(0, 0))
        ((images, _),) = make_loader(root.parent, PACK)
        assert images.unique().tolist() == [level / 255]


@pytest.mark.parametrize("library", ["torch", pytest.param("ffcv", marks=pytest.mark.slow)])
def test_damage_in_a_shared_part_is_noticed_and_not_taken_over(folder, library):
    read(folder, config := config_for(library, num_workers=0, layout="decoded"))
    add_like(folder / "class0/005.jpg", folder / "class4/999.jpg")
    expected = read(folder, config)
    (part,) = Cache().root.glob("*/data/parts/*/data/samples.*")
    part.write_bytes(bytes(part.stat().st_size))
    with pytest.warns(UserWarning, match="damaged"):
        assert read(folder, config) == read(folder, config) == expected
    assert not list(Cache().root.glob("*/data/parts"))


def test_the_smallest_of_many_parts_is_watched_too(folder):
    for added in range(6):
        for number in range(6 - added):
            add_like(folder / "class0/005.jpg", folder / f"class4/9{added}{number}.jpg")
        expected = read(folder)[0]
    with make_loader(folder, PACK, shuffle=False) as loader, pytest.warns(UserWarning, match="damaged"):
        list(loader)
        first = next(epoch := iter(loader))
        os.truncate(min(Cache().root.rglob("samples.bin"), key=os.path.getsize), 0)
        assert numbers_of([first, *epoch]) == expected


def test_without_hard_links_it_writes_everything(folder, written, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    read(folder)
    monkeypatch.setattr(os, "link", refuse)
    add_like(folder / "class0/005.jpg", folder / "class4/999.jpg")
    assert read(folder)[0][-1] == 5
    assert (sum(written), len(Cache().entries())) == (2 * COUNT + 1, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_a_search_removes_the_losing_copies_that_it_made_and_no_other(numbered):
    make_loader(numbered, config_for("webdataset", layout="encoded")).close()
    (before,) = Cache().entries()
    best = speedtune.tune(numbered, **{**SMALL, "libraries": "torch,webdataset", "num_workers": 0, "trials": 6})
    assert {entry.name for entry in Cache().entries()} == {before.name, best._record.copy} - {None}


@pytest.mark.slow
@pytest.mark.last
def test_a_search_on_a_fold_converts_its_parent_for_a_format_that_cannot_be_added_to(numbered):
    parent, search = (
        ImageFolder(numbered, T.ToTensor()),
        {**SMALL, "libraries": "deeplake", "num_workers": 0, "trials": 2},
    )
    config_for("deeplake")
    best = speedtune.tune(Subset(parent, range(20, COUNT)), **search)
    assert numbers_of(best.loader(shuffle=False)) == list(range(20, COUNT))
    assert numbers_of(best.loader(data=Subset(parent, range(20)), shuffle=False)) == list(range(20))
    assert [entry.about.rpartition(", ")[2] for entry in Cache().entries()] == [f"{COUNT} samples"]
