"""The one way that a loader is built, for trials and for training alike."""

from typing import Any

import torch

from speedtune.config import Config
from speedtune.data.cache import Cache
from speedtune.data.source import Source, Transform
from speedtune.errors import InputError, SpeedtuneError, UnsupportedError
from speedtune.libraries.job import Job
from speedtune.libraries.registry import load_library, settle
from speedtune.loading.copies import Copy
from speedtune.loading.device import device_name
from speedtune.loading.loader import Loader
from speedtune.loading.plan import Plan
from speedtune.transforms.usual import usual_transform
from speedtune.units import whole


def make_job(source: Source, transform: Transform | None, device: Any, cache: Cache) -> Job:
    if transform is not None and not callable(transform):
        raise InputError(
            f"transform must be callable, such as a torchvision Compose, not a {type(transform).__name__}."
        )
    if transform is not None and source.transform is not None:
        raise InputError(f"The {source.label} has a transform of its own, and transform= gives another. Keep one.")
    if transform is None:
        transform = usual_transform(source, cache) if source.transform is None else source.transform
    return Job(source, transform, device_name("cpu" if device is None else device), cache)


def build_loader(
    job: Job,
    config: Config,
    *,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int | None = None,
    shard: bool = True,
    pad: bool = True,
    prepare: bool = True,
    for_timing: bool = False,
) -> Loader:
    if job.source.stand_in and not for_timing:
        raise InputError(job.source.stand_in)
    # Unseeded, it draws from torch as DataLoader does, so that torch.manual_seed makes a run repeat.
    own_seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else whole("seed", seed, 0)
    try:
        library = load_library(config.library)
        config = settle(library, job, config)
    except UnsupportedError as error:
        raise UnsupportedError(f"{config.library} cannot be used: {error}") from error
    held = None
    if config.layout and config.layout != "source":
        copy = Copy(job, library.format, config.layout, shuffle)
        if not prepare and copy.size is None:
            raise SpeedtuneError(
                f"There is no {config.layout} copy of this data for {library.name} in {job.cache.root}, or the data "
                "has changed since it was made. Build the loader once with prepare=True."
            )
        held = copy.hold()
    return Loader(
        job,
        config,
        Plan(len(job.source), config.batch_size, bool(shuffle), bool(drop_last), own_seed, pad=bool(pad)),
        shard=shard,
        seeded=seed is not None,
        open_reader=lambda: library.open(job, config, held.path if held else None),
        release=held.release if held else lambda: None,
    )
