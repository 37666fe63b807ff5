"""What torch documents of `DataLoader`, argument by argument: the same observations with and without `enable()`."""

import collections
import copy
import itertools
import os
import pickle
import tempfile
import time
import warnings

import pytest
import torch
from helpers import paired
from switching import Rows, plainly, seed_all, switching
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info

pytestmark = pytest.mark.slow
Pair = collections.namedtuple("Pair", "row number")


class Kinds(Rows):
    def __getitem__(self, index):
        row, number = super().__getitem__(index)
        return {"pair": Pair(row.numpy(), number), "name": f"sample {index}", "large": torch.full((9000,), index / 7)}


class Keyed:
    def __getitem__(self, key):
        return f"{key}!"


class Batched(Rows):
    def __getitems__(self, indices):
        return [(-self.values[index], index) for index in indices]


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
        return index, *((worker.id, worker.num_workers, self.tag) if worker else ())


def tag(number):
    get_worker_info().dataset.tag = 10 * number


class Counting(Rows):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls


class Shifted(Rows):
    shift = 0

    def __getitem__(self, index):
        return self.values[index] + self.shift


class Stream(data.IterableDataset):
    def __len__(self):
        return 11

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 23, worker.num_workers) if worker else range(23))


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
    "TensorDataset": of(lambda: data.TensorDataset(torch.arange(50.0), torch.eye(50)), shuffle=True),
    "an error": of(lambda: Failing(KeyError)),
    "worker_init_fn and get_worker_info": of(ByWorker, worker_init_fn=tag),
    "a loop that breaks off": broken_off,
    "two iterators": two_at_once,
    "a change between epochs": changed,
    "a change within an epoch": lambda workers: changed(workers, at=12),
    "subclass, attributes and copies": as_an_object,
    "profiler": profiled,
}
WITH_WORKERS = {
    "prefetch_factor": of(shuffle=True, prefetch_factor=1),
    "multiprocessing_context": of(multiprocessing_context="fork"),
    "timeout": timing_out,
    "persistent_workers": persistent_processes,
    "persistent_workers and a break": lambda workers: broken_off(workers, True),
    "persistent_workers and a change": lambda workers: changed(workers, True),
}
LEFT_ALONE = {
    "a dataset that counts its calls": of(Counting),
    "IterableDataset": of(Stream, drop_last=True),
    "in_order=False": lambda workers: sorted(
        n for _, numbers in DataLoader(Rows(), 4, num_workers=2, in_order=False) for n in numbers.tolist()
    ),
}
CASES = [
    *paired(list(WITH_AND_WITHOUT_WORKERS), [2, 0]),
    *((name, workers) for name in LEFT_ALONE for workers in (0, 2)),
    *((name, 2) for name in WITH_WORKERS),
]


def observed(observe, workers):
    seed_all()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        seen = observe(workers)
    said = [str(each.message) for each in warned if each.category is UserWarning]
    return seen, said, torch.get_rng_state().tolist(), os.getcwd()


@pytest.mark.parametrize(("name", "workers"), CASES)
def test_it_behaves_as_torch_documents(name, workers):
    observe = (WITH_AND_WITHOUT_WORKERS | WITH_WORKERS | LEFT_ALONE)[name]
    stock = observed(observe, workers)
    with switching() as used:
        assert observed(observe, workers) == stock
    assert any(used) == (name not in LEFT_ALONE)


def test_workers_get_the_seeds_that_torch_gives_them():
    def noise():
        seed_all()
        dataset = data.Subset(Rows(), range(8))
        loader = DataLoader(dataset, 2, num_workers=2, collate_fn=lambda _: (get_worker_info().seed, torch.rand(2)))
        return epochs(loader)

    stock = noise()
    with switching(lambda settings: [None]):
        assert noise() == stock


def test_a_stop_iteration_of_the_dataset_ends_the_epoch():
    def observe(workers):
        loader = DataLoader(Failing(StopIteration), 4, num_workers=workers)
        return [plainly(list(loader)) for _ in range(2)]

    stock = observed(observe, 0)
    with switching():
        assert observed(observe, 0) == stock


def test_disable_leaves_torch_as_it_was():
    holders = DataLoader, data.dataloader._BaseDataLoaderIter, data._DatasetKind
    before = [dict(vars(each)) for each in holders]
    with switching():
        loader = DataLoader(Rows(), 2, num_workers=1, persistent_workers=True)
        batches = iter(loader)
        begun = list(itertools.islice(batches, 8))
    assert [dict(vars(each)) for each in holders] == before
    assert plainly([*begun, *batches]) == plainly(list(loader)) == plainly(list(DataLoader(Rows(), 2)))
