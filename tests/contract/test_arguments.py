"""A DataLoader's arguments, and what is changed between epochs, are followed or refused by name."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from helpers import LIBRARIES, SMALL, Numbers, children, config_for, numbers_of, torch_and
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import InputError, SpeedtuneError, UnsupportedError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.options import arguments_of_a_loader

FAST = {"layout": "decoded", "options": {"engine": "compiled"}}


def assert_alike(ours, theirs):
    assert len(ours) == len(theirs)
    for batch, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(batch, expected)


class Shrinking(ImageFolder):
    def set_epoch(self, epoch):
        self.samples = self.imgs[: 16 - 4 * epoch]


@pytest.mark.parametrize("library", torch_and("webdataset", "squirrel", "dali"))
def test_a_folder_that_shrinks_each_epoch_is_followed(numbered, library):
    dataset = Shrinking(numbered, T.ToTensor())
    dataset.set_epoch(0)
    with make_loader(DataLoader(dataset, 4, shuffle=True), config_for(library, 4, 0)) as loader:
        for epoch in range(3):
            loader.dataset.set_epoch(epoch)
            assert len(loader) == 4 - epoch
            assert sorted(numbers_of(loader)) == list(range(16 - 4 * epoch))


CHANGES = {
    "another transform": lambda own: setattr(own.dataset.dataset, "transform", T.ToTensor()),
    "a step less": lambda own: own.dataset.dataset.transform.transforms.pop(0),
    "another size": lambda own: setattr(own.dataset.dataset.transform.transforms[0], "size", (12, 12)),
    "a label": lambda own: own.dataset.dataset.samples.__setitem__(3, (own.dataset.dataset.samples[3][0], 4)),
    "a target transform": lambda own: setattr(own.dataset.dataset, "target_transform", lambda label: label + 7),
    "another loader": lambda own: setattr(own.dataset.dataset, "loader", lambda path: Image.new("RGB", (9, 9))),
    "other indices": lambda own: own.dataset.indices.reverse(),
    "a file": lambda own: shutil.copy(own.dataset.dataset.samples[9][0], own.dataset.dataset.samples[3][0]),
    "collate_fn": lambda own: setattr(own, "collate_fn", lambda samples: default_collate(samples)[::-1]),
    "the batch size": lambda own: setattr(own.batch_sampler, "batch_size", 3),
    "drop_last": lambda own: setattr(own.batch_sampler, "drop_last", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_epochs_gives_what_the_dataloader_gives(numbered, tmp_path, change):
    folder = ImageFolder(shutil.copytree(numbered, tmp_path / "data"), T.Compose([T.CenterCrop(24), T.ToTensor()]))
    own = DataLoader(Subset(folder, list(range(10))), 4)
    with make_loader(own, config_for("torch", 4, 1, **FAST)) as loader:
        assert_alike(list(loader), before := list(own))
        CHANGES[change](own)
        assert len(loader) == len(own)
        assert_alike(list(loader), after := list(own))
        with pytest.raises(AssertionError):
            assert_alike(before, after)


def test_progressive_resizing_keeps_its_copy(numbered):
    dataset = ImageFolder(numbered, T.Compose([T.RandomResizedCrop(16), T.ToTensor()]))
    with make_loader(dataset, config_for("torch", 4, 0, **FAST)) as loader:
        dataset.transform = T.Compose([T.RandomResizedCrop(28), T.ToTensor()])
        assert (next(iter(loader))[0].shape[-1], loader.config.layout, len(Cache().entries())) == (28, "decoded", 1)


def test_a_transform_assigned_to_the_dataset_of_a_folders_loader_is_followed(numbered):
    with make_loader(numbered, config_for("torch", 4, 0, **FAST), transform=T.ToTensor()) as loader:
        loader.dataset.transform = T.Compose([T.RandomCrop(8), T.ToTensor()])
        assert [next(iter(loader))[0].shape[-1] for _ in range(2)] == [8, 8]


def test_pixels_and_labels_that_are_changed_in_place_are_followed():
    images, labels = torch.zeros(8, 3, 4, 4, dtype=torch.uint8), torch.zeros(8, dtype=torch.int64)
    own = DataLoader(TensorDataset(images, labels), 4)
    with make_loader(own, config_for("torch", 4, 0, **FAST)) as loader:
        list(loader)
        images.numpy()[5, 1, 2, 3], labels[6] = 200, 3
        assert_alike(list(loader), list(own))


@pytest.mark.parametrize("name", arguments_of_a_loader())
def test_no_argument_can_be_assigned_and_then_ignored(name):
    loader = make_loader(DataLoader(Numbers(), 8), config_for("torch", 8, 0))
    with pytest.raises(InputError, match=f"^{name} cannot be changed"):
        setattr(loader, name, 3)
    loader.batch_size = 8


def test_in_order_is_named():
    with pytest.warns(UserWarning, match="does not follow your DataLoader's in_order=False"):
        make_loader(DataLoader(Numbers(), 8, num_workers=2, in_order=False), config_for("torch"))


def stuck(samples):
    time.sleep(25)


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_timeout_ends_the_wait_for_a_worker(numbered, library, warm_host):
    own = DataLoader(ImageFolder(numbered, T.ToTensor()), 8, num_workers=2, timeout=0.3, collate_fn=stuck)
    if library in ("dali", "spdl"):
        with pytest.raises(UnsupportedError, match="your DataLoader's timeout"):
            make_loader(own, config_for(library))
        return
    before = children()
    with make_loader(own, config_for(library, num_workers=0)) as loader:
        with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.3 seconds"):
            next(iter(loader))
        assert children() <= before


THREADED = """
import json, multiprocessing, sys, torch, speedtune
from concurrent.futures import ThreadPoolExecutor
from torch.utils.data import DataLoader, get_worker_info

POOL = ThreadPoolExecutor(1)

class Threaded(torch.utils.data.Dataset):
    def __init__(self): self.epoch = multiprocessing.get_context("spawn").Value("i", 7)
    def __len__(self): return 4
    def __getitem__(self, index):
        assert get_worker_info().dataset is self
        return POOL.submit(int, index).result() + self.epoch.value

if __name__ == "__main__":
    POOL.submit(int).result()
    spawned = {"persistent_workers": True, "timeout": 100, "multiprocessing_context": "spawn"}
    own = DataLoader(Threaded(), 2, num_workers=1, **spawned)
    options = {"reuse": "fixed", "persistent": True}
    loader = speedtune.make_loader(own, speedtune.Config(library="torch", batch_size=2, num_workers=1, options=options))
    first = [batch.tolist() for batch in loader]
    own.dataset.epoch.value = 0
    print(json.dumps([first, [batch.tolist() for batch in loader]]))
"""


@pytest.mark.slow
def test_workers_are_spawned_where_the_user_asks_for_it(tmp_path):
    (script := tmp_path / "train.py").write_text(THREADED)
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == [[[7, 8], [9, 10]], [[0, 1], [2, 3]]]


def test_a_library_that_forks_is_refused_by_name_only_for_the_users_own_code(numbered):
    def own(transform):
        return DataLoader(ImageFolder(numbered, transform), 8, num_workers=1, multiprocessing_context="spawn")

    with pytest.raises(UnsupportedError, match="multiprocessing_context is 'spawn'"):
        make_loader(own(lambda image: 0), config_for("webdataset"))
    assert len(list(make_loader(own(T.ToTensor()), config_for("webdataset")))) == 13


class Drawing(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.rng.integers(10**9)


def test_the_seed_and_a_state_control_a_datasets_own_generator_with_no_workers():
    def loader(seed, workers=0):
        return make_loader(Drawing(), config_for("torch", 2, workers), seed=seed)

    def draws(batches):
        return [batch.tolist() for batch in batches]

    assert draws(loader(1)) == draws(loader(1)) == draws(loader(1, workers=2)) != draws(loader(2))
    first, resumed = loader(1), loader(5)
    next(epoch := iter(first))
    resumed.load_state_dict(first.state_dict())
    assert draws(resumed) == draws(epoch)
    assert first.dataset.rng.random() == np.random.default_rng(0).random()


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def test_a_streams_state_from_its_last_batch_resumes_with_a_whole_epoch():
    loader, resumed = (make_loader(Counting(), config_for("torch", 4, 0)) for _ in range(2))
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[0])
    assert [batch.tolist() for batch in resumed] == [[4, 5, 6, 7]]
    resumed.load_state_dict(states[-1])
    assert [batch.tolist() for batch in resumed] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert resumed.state_dict()["epoch"] == 2


@pytest.mark.slow
def test_without_prepare_a_missing_copy_of_a_dataset_is_an_error_before_any_is_read(home, monkeypatch):
    monkeypatch.setattr(speedtune.Best, "config", config_for("webdataset", 8, 0, layout="decoded"))
    best = speedtune.tune(Numbers(), convert=True, data_version=1, **{**SMALL, "num_workers": 0, "trials": 1})
    shutil.rmtree(home / "cache")
    with pytest.raises(SpeedtuneError, match="prepare=True"):
        best.loader(prepare=False)
    assert Cache().entries() == []


def test_workers_write_on_in_a_file_that_the_dataset_does_not_hold(tmp_path):
    with open(tmp_path / "log", "w+b", buffering=0) as log:
        descriptor = log.fileno()
        own = DataLoader(Numbers(), 8, collate_fn=lambda samples: os.write(descriptor, b"batch "))
        list(make_loader(own, config_for("torch", 8, 2)))
    assert (tmp_path / "log").read_text() == "batch " * 5


def test_tensors_from_inference_mode_are_a_dataset():
    with torch.inference_mode():
        own = DataLoader(TensorDataset(torch.rand(8, 3), torch.arange(8)), 4)
    assert_alike(list(make_loader(own, config_for("torch", 4, 0))), list(own))


def test_lightning_may_seed_its_workers(monkeypatch):
    seeding = pytest.importorskip("lightning.fabric.utilities.data")
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    seeding._auto_add_worker_init_fn(loader := make_loader(DataLoader(Numbers(), 8), config_for("torch", 8, 0)), 0)
    assert len(list(loader)) == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_that_is_made_anew_each_epoch_is_seeded_too(workers):
    loader = make_loader(dataset := Drawing(), config_for("torch", 2, workers))
    draws = []
    for _ in range(2):
        dataset.rng = np.random.default_rng(0)
        draws += torch.cat(list(loader)).tolist()
    assert len(set(draws)) == 16


@pytest.mark.parametrize("first", [None, T.ToTensor()], ids=["none", "another"])
def test_a_transform_that_is_set_before_persistent_workers_start_is_followed(numbered, first):
    own = DataLoader(ImageFolder(numbered, first), 4, num_workers=1, persistent_workers=True)
    with make_loader(own, config_for("torch", 4, 0)) as loader:
        own.dataset.transform = T.Compose([T.CenterCrop(12), T.ToTensor()])
        assert next(iter(loader))[0].shape[-1] == 12


def test_a_change_to_a_dataset_that_classes_chose_from_is_refused(numbered):
    loader = make_loader(dataset := ImageFolder(numbered, T.ToTensor()), config_for("torch", 4, 0), classes=1)
    dataset.transform = T.PILToTensor()
    with pytest.raises(InputError, match="classes or skip_bad"):
        iter(loader)


def test_a_pass_that_is_under_way_outlasts_a_change(numbered):
    with make_loader(dataset := ImageFolder(numbered, T.ToTensor()), config_for("torch", 32, 0, **FAST)) as loader:
        next(begun := iter(loader))
        waiting, dataset.transform = iter(loader), T.Compose([T.RandomCrop(8), T.ToTensor()])
        assert next(iter(loader))[0].shape[-1] == 8
        assert [[images.shape[-1] for images, _ in each] for each in (begun, waiting)] == [[32] * 3, [8] * 4]
    assert all(Cache().remove(entry.name) for entry in Cache().entries())


def test_another_array_of_indices_is_followed_and_a_generator_that_is_seeded_again_is_named():
    own = DataLoader(Numbers(), 2, sampler=np.array([3, 1]))
    loader = make_loader(own, config_for("torch", 2, 0))
    own.batch_sampler.sampler = np.array([5, 4])
    assert next(iter(loader))[0][:, 0].tolist() == [5, 4]
    own = DataLoader(Numbers(), 8, shuffle=True, generator=torch.Generator())
    list(loader := make_loader(own, config_for("torch", 8, 0)))
    own.generator.manual_seed(1)
    with pytest.warns(UserWarning, match="generator is read only once"):
        iter(loader)
