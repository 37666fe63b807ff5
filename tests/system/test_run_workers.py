"""`tune_workers`, its limits, and the search that follows a job as it changes."""

import os
import resource
import time

import psutil
import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import speedtune
from speedtune.run import tuner, windows, worker_limits
from speedtune.system import machine

MB = 2**20


class Remote:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.01)
        return index, getattr(get_worker_info(), "num_workers", 0)


class RemoteStream(IterableDataset):
    def __iter__(self):
        return map(Remote().__getitem__, range(32))


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(windows, "LEAST_SECONDS", 0.1)
    monkeypatch.setattr("speedtune.run.session.Session._store", lambda *_: None)


def workers_seen(loader, count):
    seen = set()
    for _ in range(count):
        batches = list(loader)
        assert [number for numbers, _ in batches for number in numbers.tolist()] == list(range(2 * len(batches)))
        seen |= {int(batch[1][0]) for batch in batches}
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("own", "persistent"), [(0, False), (1, True)])
def test_workers_are_added_if_asked_and_the_loader_keeps_its_arguments(own, persistent, short_windows):
    with speedtune.enable(tune_workers=True):
        loader = DataLoader(Remote(), 2, num_workers=own, persistent_workers=persistent)
        assert {own, 2} <= workers_seen(loader, 5)
    assert (loader.num_workers, loader.prefetch_factor) == (own, 2 if own else None)


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "is_asked"), [(Remote, False), (RemoteStream, True)])
def test_workers_stay_as_they_are_unless_asked_and_always_for_a_stream(dataset, is_asked, short_windows):
    with speedtune.enable(tune_workers=is_asked):
        assert workers_seen(DataLoader(dataset(), 2, num_workers=1), 4) == {1}


@pytest.mark.parametrize(
    ("scarce", "most"), [(None, 256), ("descriptors", 2 + 5), ("/dev/shm", 2 + 1), ("memory", 2 + 3)]
)
def test_new_workers_take_at_most_half_of_what_is_scarce(scarce, most, monkeypatch):
    descriptors = psutil.Process().num_fds() + 168 if scarce == "descriptors" else 10**6
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (descriptors, descriptors))
    monkeypatch.setattr(machine, "usable_cores", lambda ranks: 64)
    monkeypatch.setattr(machine, "shared_memory", lambda: (64 * MB,) * 2 if scarce == "/dev/shm" else None)
    monkeypatch.setattr(machine, "free_memory", lambda: 800 * MB if scarce == "memory" else 2**50)
    monkeypatch.setattr(worker_limits, "_private_bytes", lambda pids: 100 * MB)
    assert worker_limits.most_workers(2, [os.getpid()], 10 * MB) == most


@pytest.mark.slow
def test_a_job_that_begins_to_wait_is_searched_again(capsys, monkeypatch, short_windows):
    class Disk:
        def __len__(self):
            return 2000

        def __getitem__(self, index):
            time.sleep(0.05 * (index > 100))
            return index

    monkeypatch.setattr(tuner, "_FIRST_PATIENCE", 0.5)
    monkeypatch.setattr(windows, "WAITS", 0.4)  # A busy machine is no waiting.
    with speedtune.enable():
        for number, batch in enumerate(DataLoader(Disk(), num_workers=1)):
            assert batch.item() == number
            time.sleep(0.01)
            if "searched again" in capsys.readouterr().err:
                break
    assert 100 < number < 1000
