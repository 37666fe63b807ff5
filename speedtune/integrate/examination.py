"""Find out which ways give a loader's own batches. It runs the user's code, and so only in a forked process."""

import uuid
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker

from speedtune.cache.materialize import surveyed
from speedtune.config import REUSE, Config
from speedtune.engines.registry import load_engine
from speedtune.errors import SpeedtuneError, UnsupportedError, one_line
from speedtune.integrate.pools import Order
from speedtune.integrate.ways import Way, own_fetch, route_of
from speedtune.libraries.job import Job
from speedtune.libraries.registry import engine_of, in_each_way, normalize_config
from speedtune.libraries.shared.batches import reads_in_batches
from speedtune.libraries.torch import Torch, plain_loader
from speedtune.loading.probing import probe, with_findings
from speedtune.measure.equivalence import pixel_difference, swap_difference
from speedtune.reuse.draws import Draws, all_generators
from speedtune.reuse.findings import TrialTable
from speedtune.reuse.inputs import Inputs, Surveyor
from speedtune.reuse.proof import Chance
from speedtune.reuse.values import same
from speedtune.samples.tree import leaves, map_leaves
from speedtune.sources.dataset.opaque import OpaqueSource

_SAMPLES, _SAMPLED_IMAGES = 8, 64


@dataclass
class Report:
    probe: bytes | str | None = None
    """For `with_findings`."""
    is_random: bool = False
    is_stateless: bool = False
    """Whether all that the dataset reads can be seen, and making batches changes none of it."""
    needs_its_workers: bool = False
    """Whether a sample depends on which worker makes it."""
    ways: dict[Config, float | None] = field(default_factory=dict)
    """Those that read the data in place, the likely fastest first, each with its pixels' difference."""
    left_out: dict[str, str] = field(default_factory=dict)
    kept_bytes_a_sample: float = 0.0
    sample_bytes: int = 0


class Examination:
    def __init__(
        self, job: Job, collate: Callable[[Any], Any], index: Any, tolerance: float, *, is_spawned: bool
    ) -> None:
        """`index` is one that the loader's sampler has given."""
        self._job, self._collate, self._tolerance = job, collate, tolerance
        options = job.loader_options
        is_divisible = options.batched and options.collate is None and index is not None
        self._index = list(index)[:_SAMPLES] if is_divisible else index
        self._size = len(self._index) if options.batched and index is not None else 1
        self._report, self._are_workers_spawned = Report(), is_spawned

    def run(self) -> Report:
        report = self._report
        if self._job.source.is_opaque:
            self._probe()  # which is to find it unused
            self._watch_a_stream() if self._job.source.is_stream else self._watch_the_dataset()
        else:
            self._watch_the_dataset()
            self._job = as_examined(self._job, report)
            self._probe()
        job = self._job
        plain = route_of(plain_loader(job, job.loader_options.batch_size or 1, 0))
        every = in_each_way(Torch(), job, replace(plain, options={}))
        every = [route_of(normalize_config(Torch(), job, each)) for each in every]
        if not report.is_random:  # then not one bit may differ, and an engine rounds in its own way
            every = [each for each in every if not engine_of(each)]
        in_batches = [each for each in every if REUSE not in each.options and reads_in_batches(job)]
        for alternatives in (in_batches, [each for each in every if REUSE in each.options]):
            any(map(self._admit, alternatives))
        report.ways.setdefault(plain, None)
        return report

    def _probe(self) -> None:
        if self._job.may_reuse:
            self._report.probe = probe(self._job)
            self._job = with_findings(self._job, self._report.probe)

    def _watch_a_stream(self) -> None:
        """Its augmentation draws from torch, and its shuffling does not."""
        before = torch.get_rng_state()
        self._become_worker(0, 1)
        list(islice(self._job.source.own_dataset, _SAMPLES))
        self._report.is_random = not torch.equal(before, torch.get_rng_state())
        self._report.needs_its_workers = True

    def _watch_the_dataset(self) -> None:
        job, report, workers = self._job, self._report, self._job.loader_options.num_workers or 0
        self._become_worker(0, workers)
        make = partial(own_fetch(job, self._collate), self._index)
        surveyor, code = Surveyor({}), (job.source.own_dataset, self._collate)
        before = surveyor.survey(code)
        chance = Chance(Draws([*all_generators(), *before.generators.values()]))
        first = chance.twice(make, make)
        # A dataset that sets itself up, or remembers what it has read, has done so by now.
        (one, between), (other, after) = chance.twice(*[lambda: (make(), surveyor.survey(code))] * 2)
        pairs = [first, (one, other)]
        report.is_stateless = before.digest == after.digest and not (after.doubt or after.has_memo)
        if not all(same(*pair) for pair in pairs):
            raise UnsupportedError("its samples differ from one call to the next, even with the same random numbers")
        if between.digest != after.digest:
            raise UnsupportedError("its Dataset changes with every call")
        if self._are_workers_spawned and (name := _a_global(after)):
            raise UnsupportedError(f"its workers are not forked, and so may have another `{name}` than ours would")

        def as_another_worker() -> Any:
            restore = chance.draws.snapshot()
            self._become_worker(1, workers + 2)
            restore()
            return make()

        self._theirs = pairs[0][0]
        report.sample_bytes = sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(self._theirs)) // self._size
        report.is_random = not all(same(self._theirs, other) for other in (pairs[1][0], chance.twice(make, int)[0]))
        try:
            report.needs_its_workers = not same(*chance.twice(make, as_another_worker))
            self._become_worker(0, workers)
        except Exception:
            report.needs_its_workers = True
            worker._worker_info = None

    def _become_worker(self, number: int, count: int) -> None:
        about: Any = SimpleNamespace(id=number, num_workers=count, seed=number, dataset=self._job.source.own_dataset)
        worker._worker_info = about if count else None
        if init := self._job.loader_options.worker_init:
            init(number)

    def _admit(self, config: Config) -> bool:
        try:
            if not load_engine(engine_of(config)).loads_quickly():
                raise UnsupportedError("its compiled code cannot be kept on disk. Set NUMBA_CACHE_DIR")
            difference = self._difference(config)
            if not self._job.source.is_stream:
                self._compare(config)
        except Exception as error:
            self._report.left_out[" ".join(f"{name}={value}" for name, value in config.options.items())] = one_line(
                error
            )
            return False
        self._report.ways[config] = difference
        return True

    def _difference(self, config: Config) -> float | None:
        if not engine_of(config):
            return None
        if REUSE in config.options:
            return swap_difference(self._job, config, self._tolerance)
        return pixel_difference(Torch(), sample_of(self._job), replace(config, num_workers=0), None, self._tolerance)

    def _compare(self, config: Config) -> None:
        """With a batch of the loader's own: twice, since the first may fill a table."""
        with self._job.cache.scratch(f"check-{uuid.uuid4().hex}", "a look at a Dataset") as held:
            job = self._job.updated(trial_table=TrialTable(held.path, self._job.disk_budget()))
            with closing(Way(job, config, self._collate)) as way:
                fetch = way.fetcher(1)
                for seed in range(2):
                    check_alike(fetch(Order(0, self._index, seed)), self._theirs, exactly=not self._report.is_random)
                if way.alarm:
                    raise UnsupportedError(str(way.alarm))
                self._report.kept_bytes_a_sample = way.kept_bytes / self._size or self._report.kept_bytes_a_sample


def _a_global(inputs: Inputs) -> str | None:
    """A value of a module or class. A spawned worker has the one from the import, and not what was set later."""
    attributes = set(map(id, inputs.instances))
    places = (
        (name, holder[name])
        for holder, name in inputs.places.values()
        if id(holder) not in attributes and name in holder
    )
    return next((name for name, value in places if not callable(value) and not hasattr(value, "__get__")), None)


def as_examined(job: Job, report: Report) -> Job:
    """Images with no random step go through the dataset's own code, whose samples can be kept bit for bit."""
    if not report.is_random and (images := job.source.images):
        source = OpaqueSource(images.own_dataset, "it has no random step")
        for name in ("label", "loader_options", "key_options", "allows_reuse"):
            setattr(source, name, getattr(images, name))
        job = replace(job, source=source, transform=None)
    return job if report.probe is None else with_findings(job, report.probe)


def sample_of(job: Job) -> Job:
    """Some of its images, with their sizes. Those of all would take as long as an epoch."""
    rows = np.random.default_rng(0).permutation(len(job.source))[:_SAMPLED_IMAGES]
    return surveyed(job.part(np.sort(rows)))


def check_alike(ours: Any, theirs: Any, *, exactly: bool) -> None:
    if _outline(ours) != _outline(theirs):
        raise SpeedtuneError("its batch has another form than the loader's own")
    if exactly and not same(ours, theirs):
        raise SpeedtuneError("its batch differs from the loader's own")


def _outline(batch: Any) -> object:
    """What no draw changes: containers, types, and how a tensor lies in memory."""

    def kind(leaf: Any) -> str:
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
        return repr((type(leaf), leaf.dtype, leaf.ndim, leaf.is_contiguous()) if is_dense else type(leaf))

    return type(batch), {each for _, each in leaves(map_leaves(kind, batch))}
