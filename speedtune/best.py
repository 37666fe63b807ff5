"""A tuned result, and the loaders made from it."""

import warnings
from dataclasses import replace
from typing import Any

from speedtune.config import Config, save_config
from speedtune.errors import InputError, UnsupportedError
from speedtune.libraries.registry import load_library
from speedtune.loading.build import for_the_user
from speedtune.loading.loader import Loader
from speedtune.planning.footprint import why_too_big
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan, plain_loader
from speedtune.planning.preparing import for_other_data, inherited_transform, make_job, ready_for
from speedtune.report.html import as_html
from speedtune.report.summary import summary
from speedtune.sources.base import Transform
from speedtune.sources.resolve import Opener
from speedtune.store.record import Record
from speedtune.system.paths import PathLike
from speedtune.system.units import show_rate, whole


class Best:
    """The result that `tune` and `load_best` return. Printing it gives the summary.

    Example:
        >>> print(f"{best.config}: {best.samples_per_second:.0f} samples/s")
        >>> loader = best.loader()
    """

    def __init__(self, record: Record, job: Job, opener: Opener) -> None:
        self._record, self._job, self._opener = record, job, opener

    @property
    def config(self) -> Config:
        return self._record.winner.config

    @property
    def library(self) -> str:
        return self.config.library

    @property
    def batch_size(self) -> int:
        return self.config.batch_size

    @property
    def num_workers(self) -> int:
        return self.config.num_workers

    @property
    def prefetch(self) -> int:
        return self.config.prefetch

    @property
    def samples_per_second(self) -> float:
        """Return the winner's mean throughput in the finals."""
        return self._record.winner.rate

    @property
    def speedup(self) -> float | None:
        """Return the speedup over your `DataLoader`, or a plain one, at the same batch size, or None if unmeasured."""
        return self._record.speedup

    @property
    def dataloader_kwargs(self) -> dict[str, Any] | None:
        """Return the keywords of the fastest plain `DataLoader(dataset, **keywords)` measured, or None if none was."""
        return self._record.dataloader_kwargs

    def loader(
        self,
        *,
        data: Any = None,
        transform: Transform | str | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        seed: int | None = None,
        device: Any = None,
        shard: bool = True,
        pad: bool = True,
        prepare: bool = True,
    ) -> Loader:
        """Build the loader that was measured, or one with the same setting for other data.

        If the winner's library cannot be used, warn and fall back to the next best setting that can.

        Args:
            data: Other data, such as the validation set. It gets the tuned transform unless it brings its own.
            transform: A transform to use instead of the tuned one.
            batch_size: A batch size to use instead of the tuned one, such as for validation.
            shuffle: Whether to shuffle. The default is that of your `DataLoader`, or else true.
            drop_last: Whether to drop a short last batch. The default is that of your `DataLoader`, or else false.
            seed: The seed of the sample order and the augmentation. By default it is drawn from torch.
            device: Where batches are delivered. The default is the tuned device.
            shard: Under `torch.distributed`, give each rank its own share.
            pad: Repeat a few samples so that all ranks get equally many batches. Turn it off for validation.
            prepare: Make the converted copy first if it is missing.

        Returns:
            An iterable of batches with a length. Each iteration over it is a new epoch.

        Raises:
            InputError: An argument or the data cannot be used, or the result was measured on stand-in data.
            UnsupportedError: No library can serve the job, or the setting's queue no longer fits in memory.
            SpeedtuneError: `prepare` is false, and the copy is missing.

        Example:
            >>> train = best.loader()
            >>> validation = best.loader(data="photos/val", transform=plain, batch_size=256, shuffle=False, pad=False)
        """
        if self._record.stand_in:
            raise InputError(
                f"This result was measured on stand-in data, which must not be trained on. {self._record.stand_in} "
                "Then tune again, which starts from this result."
            )
        if data is None:
            source = self._opener.open(may_download=False)
        else:
            source = self._opener.for_other_data(data).open(like=self._job.source)
        if self._job.source.wrapper and not source.loader_options.given:
            raise InputError("The tuned loader came from a framework, so give `data` as a loader of that kind too.")
        as_tuned = data is None and transform is None
        if data is None and transform is not None:
            source = source.updated(transform=None)
        transform = inherited_transform(self._job, source) if transform is None else transform
        job = make_job(source, transform, self._job.device if device is None else device, self._job.cache)
        size = self.batch_size if data is None else source.loader_options.batch_size or self.batch_size
        if batch_size is not None:
            if source.loader_options.sets_own_batches:
                raise InputError("Your DataLoader makes its own batches, so batch_size does not apply.")
            size = whole("batch_size", batch_size, 1)
        job, config = self._first_usable(replace(job, max_disk=self._job.max_disk), size, prepare)
        config = config if data is None else for_other_data(config, source, None)
        if as_tuned and (reason := why_too_big(job, config, self._record.sample_bytes)):
            raise UnsupportedError(f"The tuned setting ({config}) does not fit here now: {reason}.")
        return for_the_user(
            job, config, shuffle=shuffle, drop_last=drop_last, seed=seed, shard=shard, pad=pad, prepare=prepare
        )

    def save(self, path: PathLike) -> None:
        """Write the setting as a small JSON file, with no path or secret in it.

        Args:
            path: The file to write. An existing file is replaced.

        Raises:
            InputError: The file cannot be written.

        Example:
            >>> best.save("loader.json")
            >>> loader = speedtune.make_loader("photos/train", "loader.json", transform=transform)
        """
        workload = self._record.workload
        stream = self._job.source.stream_key and workload.data["code"]
        save_config(path, self.config, self._job.device if workload.ranks == 1 else workload.device, stream)

    def _first_usable(self, job: Job, batch_size: int, prepare: bool) -> tuple[Job, Config]:
        """Return the prepared job and the winning setting at `batch_size`, falling back to the next best that works."""
        ranked = [self.config, *(score.config for score in self._record.by_library)]
        problem, unusable = None, f"The winner's library, {self.library}, cannot be used"
        for config in [*ranked, plain_loader(job, batch_size, self.num_workers)]:
            try:
                load_library(config.library)
            except (UnsupportedError, InputError) as error:
                problem = problem or error
                continue
            job = ready_for(job, config, prepare=prepare)  # An error here is the data's, and no fallback mends it.
            try:
                built = build_plan(job, replace(config, batch_size=batch_size)).config
            except (UnsupportedError, InputError) as error:
                problem = problem or error
                continue
            if (built.library, built.layout) != (config.library, config.layout):
                problem = problem or UnsupportedError(job.source.why_no_copy)
            if problem:
                warnings.warn(f"{unusable}: {problem}. Falling back to the next best: {built}.", stacklevel=3)
            return job, built
        raise UnsupportedError(f"{unusable}: {problem}")

    def __str__(self) -> str:
        return summary(self._record)

    def _repr_html_(self) -> str:
        return as_html(self._record)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __repr__(self) -> str:
        mark = " on stand-in data" if self._record.stand_in else ""
        return f"<Best: {self.config}; {show_rate(self.samples_per_second)} samples/s{mark}>"
