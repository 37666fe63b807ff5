"""What torch documents of `DataLoader`, argument by argument: the same observations with and without `enable()`."""

import collections
import copy
import dataclasses
import io
import itertools
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import assert_one_epoch, config_for, paired
from observing import plainly
from oracle import assert_same, switching
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import speedtune
from speedtune.adapters import fast_path
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope, nearest_scope

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kernels")]
Pair = collections.namedtuple("Pair", "row number")


def decoded(number):
    """Return a number by way of a PNG file, so that the fast path has a part in every sample."""
    Image.new("L", (4, 4), number % 256).save(file := io.BytesIO(), "PNG")
    return Image.open(file).resize((2, 2)).getpixel((0, 0))


class Rows(data.Dataset):
    def __init__(self, count=50):
        self.values = torch.arange(3.0 * count).reshape(count, 3)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index].sqrt(), decoded(int(index))


class Kinds(Rows):
    def __getitem__(self, index):
        row, number = super().__getitem__(index)
        return {"pair": Pair(row.numpy(), number), "name": f"sample {index}", "large": torch.full((9000,), index / 7)}


class Keyed:
    def __getitem__(self, key):
        return f"{key}{decoded(ord(key))}"


class Batched(Rows):
    def __getitems__(self, indices):
        return [(-self.values[index], decoded(index)) for index in indices]


class Failing(Rows):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def __getitem__(self, index):
        if index == 41:
            raise self.error("no sample 41")
        return super().__getitem__(index)


class Late(Rows):
    def __getitem__(self, index):
        while index == 49 and not os.path.exists(self.signal):
            time.sleep(0.05)
        return super().__getitem__(index)


class ByWorker(Rows):
    tag = None

    def __getitem__(self, index):
        worker = get_worker_info()
        return decoded(index), torch.rand(2), *((worker.id, worker.seed, self.tag) if worker else ())


def tag(number):
    get_worker_info().dataset.tag = 10 * number


class Counting(Rows):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return decoded(index), self.calls


class Shifted(Rows):
    shift = 0

    def __getitem__(self, index):
        return decoded(index) + self.shift


class Stream(data.IterableDataset):
    def __len__(self):
        return 11

    def __iter__(self):
        worker = get_worker_info()
        for number in range(worker.id, 23, worker.num_workers) if worker else range(23):
            yield decoded(number), torch.rand(2)


class Resumable(data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 30:
            self.position += 1
            yield decoded(self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Following:
    """A sampler that follows the training loop, and draws from the global generator as it goes."""

    last = 0

    def __iter__(self):
        for _ in range(40):
            yield (self.last + int(torch.randint(5, ()))) % 50


class Subclass(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield "mine", batch


def epochs(loader, count=3, each=lambda number, batch: None):
    seen = []
    for _ in range(count):
        batches = iter(loader)
        for number in itertools.count():
            try:
                batch = next(batches)
            except StopIteration:
                break
            except Exception as error:
                seen.append((type(error), str(error).splitlines()[0], str(error).strip().splitlines()[-1]))
            else:
                seen.append((plainly(batch), torch.rand(()).item()))
                each(number, batch)
    return seen


def of(dataset=Rows, size=4, **arguments):
    def observe(workers):
        made = {
            name: value() if name.endswith(("sampler", "generator")) else value for name, value in arguments.items()
        }
        loader = DataLoader(dataset(), size, **{"num_workers": workers, **made})
        return epochs(loader), loader.generator and loader.generator.get_state().tolist()

    return observe


def generator():
    return torch.Generator().manual_seed(3)


def broken_off(workers, persistent=False):
    loader = DataLoader(Rows(), 2, True, num_workers=workers, generator=generator(), persistent_workers=persistent)
    return [plainly(list(itertools.islice(loader, count))) for count in (3, 9, 22, 0, 23, 25, 30)]


def two_at_once(workers):
    loader = DataLoader(Rows(), 2, True, num_workers=workers)
    return plainly([*loader, *zip(loader, loader, strict=True)])


def following(workers):
    sampler = Following()
    return epochs(
        DataLoader(Rows(), 2, sampler=sampler, num_workers=workers), 2, lambda n, _: setattr(sampler, "last", n)
    )


def distributed(workers):
    sampler = data.DistributedSampler(Rows(), 2, 1)
    loader = DataLoader(Rows(), 2, sampler=sampler, num_workers=workers)
    return [(sampler.set_epoch(epoch), epochs(loader, 1)) for epoch in range(3)]


def changed(workers, persistent=False, at=None):
    dataset = Shifted()
    loader = DataLoader(dataset, 2, num_workers=workers, persistent_workers=persistent)

    def shift(number=None, batch=None):
        if number == at:
            dataset.shift += 1

    return [(epochs(loader, 1, shift), shift()) for _ in range(4)]


def as_an_object(workers):
    loader = Subclass(Rows(), 4, num_workers=workers)
    before, seen = set(vars(loader)), epochs(loader, 2)
    batches = DataLoader.__iter__(loader)
    with pytest.raises(NotImplementedError):
        pickle.dumps(batches)
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 1
    is_an_iterator = isinstance(batches, data.dataloader._BaseDataLoaderIter) and iter(batches) is batches
    rest = len(list(batches)), next(batches, "ended"), next(batches, "ended")
    twins = epochs(copy.deepcopy(loader), 1), len(pickle.loads(pickle.dumps(loader)))
    return seen, set(vars(loader)) - before, len(loader), len(batches), is_an_iterator, rest, twins


def persistent_processes(workers):
    loader = DataLoader(Rows(), 4, num_workers=workers, persistent_workers=True)
    seen, processes = epochs(loader), list(iter(loader)._workers)
    is_one = iter(loader) is iter(loader)
    del loader
    return seen, is_one, any(each.is_alive() for each in processes)


def timing_out(workers):
    with tempfile.TemporaryDirectory() as folder:
        (dataset := Late()).signal = f"{folder}/go"
        batches = iter(DataLoader(dataset, 2, num_workers=workers, timeout=1))
        seen = plainly(list(itertools.islice(batches, 24)))
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            next(batches)
        os.mkdir(dataset.signal)
        return seen, plainly(list(batches))


def resumed(dataset, workers):
    def loader():
        return StatefulDataLoader(dataset(), 4, shuffle=dataset is Rows, num_workers=workers)

    begun = plainly(list(itertools.islice(first := loader(), 5)))
    (second := loader()).load_state_dict(first.state_dict())
    return begun, epochs(second, 2)


def profiled(workers):
    loader = DataLoader(Rows(), 5, num_workers=workers)
    list(loader)
    with torch.autograd.profiler.profile() as profile:
        list(loader)
    return [event.name for event in profile.function_events if "DataLoader" in event.name]


WITH_AND_WITHOUT_WORKERS = {
    "shuffle and generator": of(shuffle=True, generator=generator),
    "shuffle and drop_last": of(shuffle=True, drop_last=True, pin_memory=True),
    "sampler": of(sampler=lambda: data.WeightedRandomSampler(range(1, 51), 30)),
    "sampler with replacement": of(sampler=lambda: data.RandomSampler(range(50), True, 70, generator())),
    "sampler that follows the loop": following,
    "DistributedSampler": distributed,
    "sampler of keys": of(Keyed, sampler=lambda: list("abcdefghijklmnopqrstuvwxyz")),
    "batch_sampler": of(size=1, batch_sampler=lambda: [list(range(n, 2 * n)) for n in range(1, 20)]),
    "batch_size=None": of(Kinds, None, sampler=lambda: range(12)),
    "default_collate": of(Kinds),
    "collate_fn": of(collate_fn=lambda samples: (len(samples), samples[::-1])),
    "__getitems__": of(Batched),
    "TensorDataset": of(lambda: data.TensorDataset(torch.arange(50.0), torch.eye(50)) + Rows(), None, shuffle=True),
    "an error": of(lambda: Failing(KeyError)),
    "worker_init_fn and get_worker_info": of(ByWorker, worker_init_fn=tag),
    "a loop that breaks off": broken_off,
    "two iterators": two_at_once,
    "a change between epochs": changed,
    "a change within an epoch": lambda workers: changed(workers, at=12),
    "subclass, attributes and copies": as_an_object,
    "profiler": profiled,
}
STATEFUL = {
    "a dataset that counts its calls": of(Counting),
    "IterableDataset": of(Stream, drop_last=True),
    "IterableDataset with no batches": of(Stream, None),
    "StatefulDataLoader": partial(resumed, Rows),
    "a stateful stream": partial(resumed, Resumable),
}
WITH_WORKERS = {
    "prefetch_factor": of(shuffle=True, prefetch_factor=1),
    "multiprocessing_context": of(multiprocessing_context="fork"),
    "timeout": timing_out,
    "persistent_workers": persistent_processes,
    "persistent_workers and a break": lambda workers: broken_off(workers, True),
    "persistent_workers and a change": lambda workers: changed(workers, True),
    "persistent_workers and a stream": of(Stream, persistent_workers=True),
    "in_order=False": lambda workers: sorted(
        n for _, numbers in DataLoader(Rows(), 4, num_workers=2, in_order=False) for n in numbers.tolist()
    ),
}
CASES = [
    *paired(list(WITH_AND_WITHOUT_WORKERS), [2, 0]),
    *((name, workers) for name in STATEFUL for workers in (0, 2)),
    *((name, 2) for name in WITH_WORKERS),
]


@pytest.mark.parametrize(("name", "workers"), CASES)
def test_it_behaves_as_torch_documents(name, workers):
    assert_same(partial((WITH_AND_WITHOUT_WORKERS | STATEFUL | WITH_WORKERS)[name], workers), "decode")


def test_a_stop_iteration_of_the_dataset_ends_the_epoch():
    assert_same(lambda: [plainly(list(DataLoader(Failing(StopIteration), 4))) for _ in range(2)], "decode")


def test_an_error_that_cannot_be_assigned_to_reaches_its_handler():
    frozen = dataclasses.make_dataclass("Corrupt", ["reason"], bases=(Exception,), frozen=True)
    assert_same(lambda: epochs(DataLoader(Failing(frozen), 4)), "decode")


def test_disable_leaves_torch_and_pillow_as_they_were():
    def state():
        holders = DataLoader, data.dataloader._BaseDataLoaderIter, Image.Image
        return [dict(vars(each)) for each in holders], Image.Image.resize.__code__, Image.Image.im.fget.__code__

    before = state()
    with switching():
        list(DataLoader(Rows(), 2))
        loader = DataLoader(Rows(), 2, num_workers=1, persistent_workers=True)
        batches = iter(loader)
        begun = list(itertools.islice(batches, 8))
    assert state() == before
    assert plainly([*begun, *batches]) == plainly(list(loader)) == plainly(list(DataLoader(Rows(), 2)))


def test_stats_count_samples_and_split_the_waiting():
    with speedtune.enable():
        for _ in (loader := DataLoader(Rows(), 4, num_workers=1)):
            time.sleep(0.01)
        stats = loader.stats()
    assert (stats.samples, set(stats.stages)) == (50, {"plan", "start", "load", "tuning"})
    assert stats.seconds - stats.waiting_seconds >= 0.13


def test_an_untested_torch_is_left_alone(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    with speedtune.enable():
        assert not hasattr(DataLoader, "stats")
    assert "not among the tested versions" in capsys.readouterr().err


def test_the_loaders_of_speedtune_itself_are_left_alone(numbered):
    with switching() as counts, speedtune.make_loader(numbered, config_for("torch")) as loader:
        assert_one_epoch(loader)
    assert not counts


def test_a_loader_made_anew_is_recognised_and_validation_is_tuned_apart(capsys):
    with speedtune.enable():
        for _ in range(3):
            list(DataLoader(Rows(), 4, shuffle=True))
            list(DataLoader(Rows(40), 4))
    said = capsys.readouterr().err
    assert ("Rows: 150 samples" in said, "Rows (loader 2): 120 samples" in said) == (True, True), said


def test_an_error_from_a_signal_handler_reaches_the_script():
    def preempt(*_):
        raise LookupError("preempted")

    previous = signal.signal(signal.SIGVTALRM, preempt)
    try:
        with switching([{}]):
            for _ in range(20):
                with pytest.raises(LookupError, match="preempted"):
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
                    list(DataLoader(Rows(50_000), 50))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize(
    "step", ["__enter__", "acquire", "find", "apply", "exchange", "__exit__", "close", "settle", "release", "undo"]
)
def test_an_interrupt_on_the_way_in_or_out_leaves_the_libraries_as_they_were(step):
    calls = Counter()

    def interrupt(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith(("speedtune.adapters", "speedtune.fastpath")):
            calls[name := frame.f_code.co_name] += 1
            if name == step and calls[name] == (5 if step in ("apply", "exchange", "undo") else 1):
                raise KeyboardInterrupt

    before = warnings._showwarnmsg.__code__, Image.Image.resize.__code__
    with switching([{}]):
        next(batches := iter(DataLoader(Rows(), 2)))
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            next(batches)
        sys.setprofile(None)
    assert (warnings._showwarnmsg.__code__, Image.Image.resize.__code__) == before
    assert nearest_scope() is None
    with fast_path(Scope()):
        assert warnings._showwarnmsg.__code__ is not before[0] and Image.Image.resize.__code__ is not before[1]


@pytest.mark.parametrize("target", ["colorsys:rgb_to_hsv", "cmath:phase"])
def test_a_patch_whose_making_was_interrupted_is_made_again(target):
    patch = Patch(target, lambda scope, *arguments, **keywords: "fast", None, always=True)
    with mock.patch.object(patch, "_dispatcher", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pkgutil.resolve_name(target)
        patch.resolve()
    assert patch.resolve()
    patch.apply()
    try:
        assert pkgutil.resolve_name(target)(0, 0, 0) == "fast"
    finally:
        patch.undo()


def test_stats_gives_way_to_an_attribute_that_a_subclass_forwards():
    class Forwarding(DataLoader):
        def __getattr__(self, name):
            return getattr(vars(self).get("dataset"), name)

    (dataset := Rows()).stats = "the dataset's"
    with speedtune.enable():
        assert (Forwarding(dataset).stats, Forwarding(Rows()).stats().samples) == ("the dataset's", 0)
