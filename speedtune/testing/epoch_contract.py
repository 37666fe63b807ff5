"""Test a library's epochs: which samples arrive, in what order, and which resources are left afterwards."""

import gc
import random
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil
import pytest
import torch
from torchvision import transforms as T

from speedtune.cache.store import Cache
from speedtune.sources.files import FileSource
from speedtune.sources.resolve import open_source
from speedtune.testing.awkward_samples import assert_same
from speedtune.testing.contract import Build, Contract, Folder, on_every_reader
from speedtune.testing.pictures import CLASSES, COUNT, label_of, numbers_in

_AUGMENT = T.Compose([T.RandomCrop(12, padding=2), T.RandomHorizontalFlip(), T.ToTensor()])


def _numbers(batches: Iterable[Any]) -> list[int]:
    return [number for images, _ in batches for number in numbers_in(images)]


def _resources() -> np.ndarray:
    gc.collect()
    process = psutil.Process()
    return np.array([process.num_fds(), threading.active_count(), len(process.children(recursive=True))])


class EpochContract(Contract):
    """The tests of sample order, resuming, ranks, cleanup, and damaged or changed files."""

    @pytest.mark.parametrize(("workers", "prefetch"), [(0, 1), (1, 1), (3, 4)])
    def test_each_sample_arrives_once_in_full_batches(
        self, build: Build, folder: Folder, workers: int, prefetch: int
    ) -> None:
        loader = build(folder("numbered"), 8, workers, prefetch)
        for _ in range(2):
            batches = list(loader)  # Keeping all batches exposes a reused buffer.
            assert [len(labels) for _, labels in batches] == [8] * 12 + [7]
            assert len(loader) == len(batches)
            assert sorted(_numbers(batches)) == list(range(COUNT))
            for images, labels in batches:
                assert (images.dtype, images.shape[1:], labels.dtype) == (torch.float32, (3, 32, 32), torch.int64)
                assert images.is_contiguous()
                assert labels.tolist() == [label_of(number) for number in numbers_in(images)]
        assert (len(loader.dataset), loader.batch_size) == (COUNT, 8)

    def test_drop_last_drops_only_the_short_batch(self, build: Build, folder: Folder) -> None:
        loader = build(folder("numbered"), 10, 2, drop_last=True)
        numbers = _numbers(loader)
        assert len(loader) == 10
        assert len(numbers) == len(set(numbers)) == 100

    def test_a_batch_larger_than_the_data(self, build: Build, folder: Folder) -> None:
        assert [len(labels) for _, labels in build(folder("numbered"), 200, 2)] == [COUNT]
        assert list(build(folder("numbered"), 200, 2, drop_last=True)) == []

    @pytest.mark.parametrize("workers", [0, 3])
    def test_unshuffled_order_is_the_sources(self, build: Build, folder: Folder, workers: int) -> None:
        loader = build(folder("numbered"), 8, workers, shuffle=False)
        assert _numbers(loader) == _numbers(loader) == list(range(COUNT))

    def test_shuffling_mixes_classes_differs_by_epoch_and_repeats_by_seed(self, build: Build, folder: Folder) -> None:
        loader, twin, other = (build(folder("numbered"), 16, 2, seed=seed) for seed in (1, 1, 2))
        first, second = list(loader), list(loader)
        assert np.mean([len(set(labels.tolist())) for _, labels in first[:-1]]) > CLASSES - 1
        assert {frozenset(_numbers([batch])) for batch in first}.isdisjoint(frozenset(_numbers([b])) for b in second)
        assert [_numbers(twin), _numbers(twin)] == [_numbers(first), _numbers(second)]
        assert _numbers(other) != _numbers(first)
        loader.set_epoch(0)
        assert _numbers(loader) == _numbers(first)

    @on_every_reader
    def test_a_state_resumes_with_the_batches_of_an_unbroken_run(self, build: Build, folder: Folder) -> None:
        loader = build(folder("numbered"), 8, 2, transform=_AUGMENT)
        list(loader)
        batches = iter(loader)
        for _ in range(5):
            next(batches)
        state = loader.state_dict()
        expected = [*batches, *loader]
        resumed = build(folder("numbered"), 8, 2, transform=_AUGMENT)
        resumed.load_state_dict(state)
        assert_same([*resumed, *resumed], expected)

    @pytest.mark.parametrize("pad", [True, False])
    def test_ranks_get_disjoint_shares(
        self, build: Build, folder: Folder, monkeypatch: pytest.MonkeyPatch, pad: bool
    ) -> None:
        loaders = [build(folder("numbered"), 5, 2, pad=pad) for _ in range(4)]
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
        shares = []
        for rank, loader in enumerate(loaders):
            monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            shares.append(_numbers(loader))
        assert [len(share) for share in shares] == [26, 26, 26, 26 if pad else 25]
        assert {number for share in shares for number in share} == set(range(COUNT))

    def test_two_loaders_and_two_passes_can_be_alive_together(self, build: Build, folder: Folder) -> None:
        train, validation = build(folder("numbered"), 8, 2), build(folder("numbered"), 8, 2, shuffle=False)
        passes = zip(*zip(train, validation, train, strict=True), strict=True)
        assert [sorted(_numbers(batches)) for batches in passes] == [list(range(COUNT))] * 3

    @on_every_reader
    def test_abandoned_iterators_free_workers_threads_and_files(self, build: Build, folder: Folder) -> None:
        with build(folder("numbered"), 4, 2) as first:
            list(first)  # What a library sets up once per process is not a leak.
        before = _resources()
        loader = build(folder("numbered"), 4, 2, 4)
        for _ in range(3):
            next(iter(loader))
        list(loader)
        kept = iter(loader)
        next(kept)
        loader.close()
        deadline = time.monotonic() + 10
        while (_resources() > before).any() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (_resources() <= before).all(), f"files, threads, children: {before} before, {_resources()} after"

    def test_the_callers_process_is_left_as_it_was(self, build: Build, folder: Folder) -> None:
        def state() -> object:
            threads = [torch.get_num_threads()]
            (later := threading.Thread(target=lambda: threads.append(torch.get_num_threads()))).start()
            later.join()
            return threads, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # type: ignore[index]

        before = state()
        for workers in (0, 1):
            with build(folder("numbered"), 8, workers, transform=_AUGMENT, seed=0) as loader:
                list(loader)
        assert state() == before

    @on_every_reader
    def test_a_damaged_image_is_an_error_and_never_a_gap(
        self, build: Build, folder: Folder, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        """Damage the image after speedtune's own check, so that the library is the first to meet the damage."""
        root, cache = shutil.copytree(folder("numbered"), tmp_path / "data"), Cache(tmp_path / "cache")
        damaged = root / "class2" / "050.jpg"
        damaged.write_bytes(content := damaged.read_bytes() + b"No other test has made a copy of this content.")
        survey = cast(FileSource, open_source(root, cache)).survey(cache)
        monkeypatch.setattr(FileSource, "survey", lambda source, cache: survey)
        damaged.write_bytes(content[: content.index(b"\xff\xda") + 16])  # This keeps the header and cuts the pixels.
        with pytest.raises(Exception, match=r"050\.jpg"):
            list(build(root, 8, 2))

    def test_a_changed_file_is_never_served_from_an_old_copy(
        self, build: Build, folder: Folder, tmp_path: Path
    ) -> None:
        root = shutil.copytree(folder("numbered"), tmp_path / "data")
        list(build(root))
        (root / "class0" / "000.jpg").rename(root / "class4" / "000.jpg")
        labels = {
            n: label for images, y in build(root) for n, label in zip(numbers_in(images), y.tolist(), strict=True)
        }
        assert labels[0] == 4
