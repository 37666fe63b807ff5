"""Find out which worker counts leave an `IterableDataset`'s samples unchanged."""

import hashlib
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from speedtune.libraries.shared.workers import START_METHOD, show_in_worker_info
from speedtune.samples.tree import leaves
from speedtune.sources.base import Source
from speedtune.system.children import start_loader
from speedtune.system.seeding import seeded
from speedtune.system.torch_internals import worker_info

_SECONDS = 5.0
_MOST_SAMPLES = 200_000
_CHANCE = 0.01


@dataclass(frozen=True)
class Pass:
    """The digests of the samples that a stream yielded until it ended, or until the probe stopped it."""

    digests: list[list[int]]  # There is one list per worker.
    ended: bool
    asked: bool
    """This says whether the dataset read the number of workers, without which it cannot shard itself."""

    @property
    def samples(self) -> Counter[int]:
        return Counter(digest for lane in self.digests for digest in lane)


def why_changed(workers: int, given: Pass, one: Pass, repeatable: bool, *, is_theirs: bool) -> str | None:
    """Return how this worker count changes the samples, or None if it does not.

    `one` is the probe with one worker. `repeatable` says whether another seed gives the same samples, and
    `is_theirs` whether this is the worker count of the user's own loader.
    """
    count, expected = given.samples.total(), one.samples.total()
    if one.ended:
        if count != expected or not given.ended:
            return f"the dataset gives {'more than ' * (not given.ended)}{count:,} samples in place of {expected:,}"
        return "the dataset gives other samples" if repeatable and given.samples != one.samples else None
    if workers < 2:
        return None
    first, *others = (set(lane) for lane in given.digests)
    half = expected // 2
    usual = len(set(one.digests[0][:half]) & set(one.digests[0][half:])) / max(1, len(set(one.digests[0][:half])))
    if len(first.intersection(set().union(*others))) > (workers * usual + _CHANCE) * len(first):
        return "the workers give the same samples"
    return None if given.asked or is_theirs else "the dataset does not split itself among workers"


def probe(source: Source, workers: int, seed: int, known: int | None, beat: Callable[[], object]) -> Pass:
    """Read the stream for a few seconds or, if its length is `known`, up to one sample more, however long it takes."""
    spy, for_good = _Spy(), ExitStack()

    def begin(number: int) -> None:
        show_in_worker_info(source.own_dataset)
        spy.info = get_worker_info()
        for_good.enter_context(worker_info(spy))
        if source.loader_options.worker_init:
            source.loader_options.worker_init(number)

    loader = partial(
        DataLoader,
        _Digests(source.own_dataset, spy, known),
        batch_size=None,
        collate_fn=lambda item: item,
        num_workers=workers,
        worker_init_fn=begin,
        generator=torch.Generator().manual_seed(seed),
        multiprocessing_context=START_METHOD if workers else None,
    )
    digests: list[list[int]] = [[] for _ in range(max(1, workers))]
    ends, asked = 0, False
    with seeded(seed):
        for worker, more, ended, has_asked in start_loader(loader):
            digests[worker] += more
            ends, asked = ends + ended, asked or has_asked
            beat()
    return Pass(digests, ends == len(digests), asked)


class _Spy:
    """A proxy for the worker info, which records whether `num_workers` is read."""

    info: Any = None
    asked = False

    def __getattr__(self, name: str) -> Any:
        self.asked = self.asked or name == "num_workers"
        return getattr(self.info, name)


class _Digests(IterableDataset[Any]):
    def __init__(self, dataset: Any, spy: _Spy, known: int | None) -> None:
        self._dataset, self._spy, self._known = dataset, spy, known

    def __iter__(self) -> Iterator[tuple[int, list[int], bool, bool]]:
        worker = self._spy.info.id if self._spy.info else 0
        began = sent = time.monotonic()
        digests, ended = [], True
        for count, sample in enumerate(self._dataset, 1):
            digests.append(_digest(sample))
            now = time.monotonic()
            if count > (self._known or _MOST_SAMPLES) or (self._known is None and now - began > _SECONDS):
                ended = False
                break
            if now - sent > 0.5:
                yield worker, digests, False, self._spy.asked
                digests, sent = [], now
        yield worker, digests, ended, self._spy.asked


def _digest(sample: Any) -> int:
    content = b"|".join(str(path).encode() + _content(leaf) for path, leaf in leaves(sample))
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _content(value: Any) -> bytes:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    if hasattr(value, "tobytes") and not (isinstance(value, np.ndarray) and value.dtype == object):
        return value.tobytes()
    try:
        return pickle.dumps(value)
    except Exception:
        return repr(value).encode()
