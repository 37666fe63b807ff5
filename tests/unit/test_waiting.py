"""Waiting means that training is idle for want of data. The GPU here is a stand-in with a queue, on a made-up clock."""

import queue
import threading
import time
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import speedtune
from speedtune.run import epochs, hooks
from speedtune.run.stragglers import RankWaits


class Gpu:
    now = free_at = 1.0
    busy = 0.0

    def launch(self, seconds):
        self.free_at, self.busy = max(self.free_at, self.now) + seconds, self.busy + seconds

    def query(self):
        return self.now >= self.free_at

    def synchronize(self):
        raise AssertionError("The stream must not be synchronised.")

    def event(self, enable_timing):
        event = SimpleNamespace(record=lambda stream: vars(event).update(at=max(self.now, self.free_at)))
        event.query, event.elapsed_time = lambda: self.now >= event.at, lambda later: 1000 * (later.at - event.at)
        return event


class Slow:
    def __init__(self, wait, count):
        self.wait, self.count = wait, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.wait()
        return index


@pytest.mark.parametrize(("loading", "every"), [(0.03, 50), (0.042, 50), (0.1, 50), (0.03, 1)])
def test_only_the_time_in_which_the_gpu_is_idle_counts(loading, every, monkeypatch):
    gpu = Gpu()
    stand_ins = {"is_initialized": True, "current_device": 0, "device_count": 1, "memory_reserved": 1}
    for name, value in {**stand_ins, "is_current_stream_capturing": False, "current_stream": gpu}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    for module in (epochs, hooks):
        monkeypatch.setattr(module, "perf_counter", lambda: gpu.now)
    loader = DataLoader(Slow(lambda: vars(gpu).update(now=gpu.now + loading), 500))
    with speedtune.enable(watch=True):
        for number, _ in enumerate(loader, 1):
            gpu.launch(0.04)
            gpu.now = gpu.now + 0.004 if number % every else gpu.free_at
        stats = loader.stats()
    assert stats.waiting_seconds / stats.seconds == pytest.approx(1 - gpu.busy / (gpu.now - 1), abs=0.02)


def waiting_share(work):
    loader = DataLoader(Slow(lambda: time.sleep(0.015), 40))
    with speedtune.enable(watch=True):
        work(loader)
        return loader.stats().waiting_seconds / loader.stats().seconds


@pytest.mark.parametrize(("step", "least", "most"), [(0.025, 0, 0.25), (0.002, 0.5, 1)])
def test_a_prefetching_threads_consumer_counts(step, least, most):
    def work(loader):
        batches = queue.Queue(2)
        (producer := threading.Thread(target=lambda: list(map(batches.put, loader)))).start()
        for _ in range(len(loader)):
            batches.get()
            time.sleep(step)
        producer.join()

    assert least <= waiting_share(work) <= most


def test_training_on_another_thread_is_no_prefetching():
    def work(loader):
        (trainer := threading.Thread(target=lambda: [time.sleep(0.002) for _ in loader])).start()
        trainer.join()

    assert waiting_share(work) > 0.5


def test_a_rank_learns_how_long_the_others_held_it_up(monkeypatch, home):
    with ExitStack() as closing:
        ranks = []
        for rank in range(3):
            monkeypatch.setattr("speedtune.run.stragglers.rank_and_world", lambda rank=rank: (rank, 3))
            ranks.append(RankWaits(None, "Photos", closing))
        for step in range(30):
            for waits, late in zip(ranks, (0.25, 0.5, 2), strict=True):
                waits.add(late * (step % 10 == ranks.index(waits)))
        assert ranks[0].for_others() == (7.5, 2)
    assert not list(home.glob("cache/ranks-*"))
