"""Under `enable()`: faults, changes, what is kept, and what is told."""

import os
import signal
import socket
import time

import numpy as np
import pytest
import torch
from helpers import children, wait_until
from PIL import Image
from switching import Rows, first, plainly, seed_all, switching
from torch.utils.data import DataLoader, Subset, get_worker_info
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune.cache.store import Cache
from speedtune.integrate import iterator, patching
from speedtune.testing.pictures import COUNT, numbers_in, write_numbered

pytestmark = pytest.mark.slow
AUGMENT = T.Compose([T.Resize((32, 32)), T.ColorJitter(0.1), T.ToTensor()])


def lines(capsys, part):
    return [line for line in capsys.readouterr().err.splitlines() if part in line]


def copies(settings):
    return [each for each in settings if each.layout == "decoded"][:1]


class Fragile(Rows):
    """Goes wrong in a loader with four workers."""

    def __getitem__(self, index):
        if index == 33 and get_worker_info().num_workers == 4:
            if self.fault == "hang":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(3600)
            os.kill(os.getpid(), signal.SIGKILL) if self.fault == "die" else 1 / 0
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("fault", "reason"), [("die", "exited unexpectedly"), ("hang", "gave no batch"), ("raise", "ZeroDivisionError")]
)
def test_after_a_fault_the_loaders_own_iterator_goes_on_at_the_same_batch(fault, reason, capsys, monkeypatch):
    monkeypatch.setattr(iterator, "PATIENCE", 1.0)
    (dataset := Fragile()).fault, others = fault, children()
    loader = DataLoader(dataset, 2, num_workers=2)
    stock = plainly(list(loader))
    with switching(first) as used:
        assert [plainly(list(loader)) for _ in range(2)] == [stock, stock]
    assert any(used[:16])
    assert not any(used[17:])
    (line,) = lines(capsys, "goes on from the same batch")
    assert reason in line
    wait_until(lambda: children() <= others, 20)


def test_an_error_from_a_signal_handler_reaches_the_script(capsys):
    class Slow(Rows):
        def __getitem__(self, index):
            if index == 40:
                os.kill(os.getppid(), signal.SIGUSR1)
                time.sleep(0.3)
            return super().__getitem__(index)

    def preempt(*_):
        raise LookupError("preempted")

    before = signal.signal(signal.SIGUSR1, preempt)
    try:
        with switching(first) as used, pytest.raises(LookupError, match="preempted"):
            list(DataLoader(Slow(), 2, num_workers=1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert used[-1]
    assert not lines(capsys, "goes on")


def test_a_connection_of_the_dataset_is_never_used_by_another_process(capsys):
    class Remote(Rows):
        def __getitem__(self, index):
            self.ours.send(b"%d " % index)
            return index

    dataset = Remote()
    dataset.ours, theirs = socket.socketpair()
    with dataset.ours, theirs, switching() as used:
        assert torch.cat(list(DataLoader(dataset, 5))).tolist() == list(range(50))
        assert list(map(int, theirs.recv(9999).split())) == list(range(50))
    assert not any(used)


def test_a_job_with_no_random_step_gets_the_same_bits(numbered):
    loader = DataLoader(ImageFolder(numbered, T.Compose([T.Resize((9, 9)), T.ToTensor(), T.Normalize(0.4, 0.3)])), 4)
    stock = plainly(list(loader))
    with switching(copy=True) as used:
        assert [plainly(list(loader)) for _ in range(2)] == [stock, stock]
    assert any(each and each.options.get("reuse") == "fixed" for each in used)


def test_each_way_gives_the_images_that_the_sampler_names_with_fresh_draws(numbered):
    noisy = T.Compose([*AUGMENT.transforms, T.RandomErasing(1, scale=(0.01, 0.02), value="random")])
    loader = DataLoader(ImageFolder(numbered, AUGMENT), 4, shuffle=True, num_workers=2)
    seed_all()
    stock = [[(numbers_in(images), labels.tolist()) for images, labels in loader] for _ in range(2)]
    seed_all()
    with switching(lambda settings: [each for each in settings if each.num_workers == 2], copy=True) as used:
        assert [[(numbers_in(images), labels.tolist()) for images, labels in loader] for _ in range(2)] == stock
    assert {(each.layout, each.options.get("engine")) for each in used if each} >= {
        ("decoded", "compiled"),
        ("source", "compiled"),
    }
    same_picture = DataLoader(Subset(ImageFolder(numbered, noisy), [0] * 60), 2, num_workers=2)
    with switching():
        pictures = [image.numpy().tobytes() for _ in range(2) for images, _ in same_picture for image in images]
    assert len(set(pictures)) == 120


def test_an_edited_file_and_a_new_transform_show_in_the_next_epoch(tmp_path):
    dataset = ImageFolder(write_numbered(tmp_path / "pictures"), AUGMENT)
    loader = DataLoader(dataset, 4, num_workers=1)
    with switching(copies, copy=True) as used:
        list(loader)
        assert used[-1].layout == "decoded"
        dataset.transform = T.Compose([T.Resize((12, 12)), *AUGMENT.transforms[1:]])
        assert {images.shape[2] for images, _ in loader} == {12}
        assert used[-1].layout == "decoded"
        Image.new("RGB", (20, 20), "white").save(dataset.samples[-1][0], "PNG")
        assert list(loader)[-1][0][-1].min() > 0.8


def test_loaders_share_one_disk_budget(numbered, home):
    class Large(Rows):
        def __getitem__(self, index):
            time.sleep(0.002)  # or it may be made sooner than it can be read, and then is not kept
            return torch.full((25_000,), float(index + len(self)))

    loaders = [DataLoader(Large(count), 2, num_workers=1) for count in (50, 30)]
    with switching(first, max_disk="6MB") as used:
        for loader in loaders * 2:
            assert [batch[0, 0] for batch in loader] == list(range(len(loader) * 2, len(loader) * 4, 2))
        sizes = [entry.size for entry in Cache().entries()]
    assert used[-1].options["reuse"] == "fixed"
    assert 4e6 < sum(sizes) <= 6e6
    assert not Cache().entries()


def test_a_loader_made_anew_is_recognised_and_validation_is_tuned_apart(numbered, capsys):
    with switching(first) as used:
        for fold in range(3):
            rows = [row for row in range(COUNT) if row % 5 != fold]
            training = DataLoader(Subset(ImageFolder(numbered, AUGMENT), rows), 4, num_workers=1)
            assert len({number for images, _ in training for number in numbers_in(images)}) == len(rows)
            assert used[-1]
            del training
            list(DataLoader(Rows(), 2))
    assert sorted(line.split()[1] for line in lines(capsys, "samples in")) == ["ImageFolder", "Rows"]


def test_stats_count_samples_and_split_the_waiting():
    loader, other = DataLoader(Rows(), 8, num_workers=1), DataLoader(Rows(), None)
    with speedtune.enable(watch=True):
        assert type(iter(loader)) is torch.utils.data.dataloader._MultiProcessingDataLoaderIter
        for _ in (*loader, *other):
            pass
        for _ in loader:
            time.sleep(0.01)
        stats = loader.stats()
        assert (stats.samples, other.stats().samples) == (100, 50)
    assert stats.seconds - stats.waiting_seconds >= 0.07
    assert stats.waiting_seconds == pytest.approx(sum(stats.stages.values()))
    assert min(stats.stages[name] for name in ("plan", "start", "load")) > 0


def test_an_untested_torch_is_left_alone(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with speedtune.enable():
        assert not hasattr(DataLoader, "stats")
        assert not isinstance(iter(DataLoader(Rows())), iterator.TunedIterator)
    (line,) = lines(capsys, "2.99.0")
    assert patching.TESTED_TORCH[-1] in line


def test_the_loaders_of_speedtune_itself_are_left_alone(numbered):
    config = speedtune.Config(library="torch", batch_size=8, num_workers=1)
    with switching() as used, speedtune.make_loader(numbered, config) as loader:
        assert len(list(loader)) == 13
    assert not used


def test_a_job_starts_from_the_result_of_tune():
    class Slow(Rows):
        def __getitem__(self, index):
            time.sleep(0.03)
            return super().__getitem__(index)

    loader = DataLoader(Slow(30), 2, num_workers=1)
    best = speedtune.tune(loader, libraries="torch", num_workers=1, prefetch=2, trials=2, cutoff=0.05)
    with switching(first):
        list(loader)
        stored = patching._session.state_of(loader).tuner.preparation.stored
    assert (stored.winner, stored.is_final, best.config.options["reuse"]) == (best.config, False, "fixed")


def test_a_loader_too_unlike_torchs_is_left_alone(capsys):
    class Uncounted(Rows):
        def __len__(self):
            raise OSError("cannot count")

    with speedtune.enable():
        assert [numbers.item() for _, numbers in DataLoader(Uncounted(), sampler=[3, 1])] == [3, 1]
    assert len(lines(capsys, "cannot count")) == 1


def test_a_file_that_is_open_for_writing_keeps_its_position(tmp_path):
    class Sequential(Rows):
        def __getitem__(self, index):
            self.file.seek(index)
            time.sleep(0.002)
            return self.file.read(1)[0]

    (tmp_path / "data").write_bytes(bytes(range(50)))
    with open(tmp_path / "data", "r+b", buffering=0) as file, switching(first, reuse=False) as used:
        (dataset := Sequential()).file = file
        batches = iter(DataLoader(dataset, 2))
        assert (next(batches).tolist(), file.tell()) == ([0, 1], 2)
        assert torch.cat(list(batches)).tolist() == list(range(2, 50))
    assert used[-1].num_workers > 1


@pytest.mark.parametrize("labels", [list(range(50)), np.arange(50), torch.arange(50)], ids=type)
def test_with_no_workers_a_change_in_place_shows_at_once(labels, monkeypatch):
    class Labelled(Rows):
        def __getitem__(self, index):
            return int(self.labels[index])

    monkeypatch.setattr("speedtune.integrate.changes._LOOKS", 1e-9)
    (dataset := Labelled()).labels = labels
    with switching(first) as used:
        batches = iter(DataLoader(dataset))
        assert [next(batches).item() for _ in range(20)] == list(range(20))
        labels[20] = -1
        assert next(batches).item() == -1
    assert used[-2].num_workers


def test_with_no_workers_what_a_rare_sample_notes_in_the_dataset_is_not_lost():
    class Noting(Rows):
        def __getitem__(self, index):
            if index in (300, 700):
                self.skipped.append(index)
            return index

    (dataset := Noting(800)).skipped = []
    with switching(first, reuse=False) as used:
        assert torch.cat(list(DataLoader(dataset, 20))).tolist() == list(range(800))
    assert (dataset.skipped, used[10].num_workers > 0) == ([300, 700], True)


def test_a_counter_that_shows_only_later_is_left_alone(capsys):
    class Warming(Rows):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return self.calls // 40

    with switching() as used:
        assert torch.cat(list(DataLoader(Warming(), 2, num_workers=1))).tolist() == [0] * 39 + [1] * 11
    assert (any(used), len(lines(capsys, "changes with every call"))) == (False, 1)


SCALE = 1


class Scaled(Rows):
    def __getitem__(self, index):
        return index * SCALE


@pytest.mark.parametrize(("dataset", "is_tuned"), [(Scaled(), False), (Rows(), True)])
def test_forked_workers_stand_in_for_spawned_ones_only_where_no_global_is_read(dataset, is_tuned, monkeypatch):
    monkeypatch.setattr("speedtune.integrate.preparation.starts_by_fork", lambda loader: False)
    with switching(first) as used:
        list(DataLoader(dataset, 2, num_workers=1))
    assert any(used) == is_tuned


def test_the_steps_between_single_batches_count():
    loader = DataLoader(Rows(), 2)
    with speedtune.enable(watch=True):
        for _ in range(12):
            next(iter(loader))
            time.sleep(0.02)
        assert loader.stats().seconds - loader.stats().waiting_seconds >= 0.2
