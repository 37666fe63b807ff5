import time
from typing import Annotated

import typer
from typer import Option

from speedtune.cli import flags
from speedtune.system import deadline
from speedtune.system.log import logger

_AROUND = 1.0
"""Python takes about this many seconds to start and exit, which count against the timeout."""


def optimize(
    dataset: Annotated[str, Option(help=flags.DATASET_HELP)],
    transform: flags.Transform = None,
    classes: flags.Classes = None,
    split: flags.Split = None,
    data_dir: flags.DataDir = None,
    columns: flags.Columns = None,
    collate_fn: flags.CollateFn = None,
    skip_bad: flags.SkipBad = False,
    convert: flags.Convert = False,
    data_version: flags.DataVersion = None,
    reuse: flags.Reuse = True,
    model: flags.Model = None,
    step: flags.Step = None,
    step_time: flags.StepTime = None,
    device: flags.Device = None,
    ranks: flags.Ranks = None,
    epochs: Annotated[int | None, Option(help="The job's length. The winner then finishes it soonest.")] = None,
    libraries: flags.Libraries = None,
    batch_size: flags.BatchSizes = None,
    num_workers: flags.NumWorkers = None,
    prefetch: flags.Prefetch = None,
    space: Annotated[str | None, Option(help="default, quick, thorough, paper, or a TOML file.")] = None,
    trials: Annotated[int, Option(help="The study's total, earlier runs included.")] = 50,
    cutoff: Annotated[float, Option(metavar="SECONDS", help="How long each trial is timed.")] = 2.0,
    cutoff_batches: flags.CutoffBatches = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For the whole command, which then gives the best so far.")
    ] = None,
    hang_timeout: flags.HangTimeout = 60.0,
    tolerance: flags.Tolerance = 2.0,
    max_memory: flags.MaxMemory = None,
    max_disk: flags.MaxDisk = None,
    seed: Annotated[int | None, Option(help="Seeds the sampler.")] = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    name: flags.Name = None,
    fresh: Annotated[bool, Option("--fresh", help="Measure again, even if a result is stored.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Print the whole summary, as `best` does.")] = False,
    json: flags.Json = False,
) -> None:
    """Search for the fastest loader, and store it."""
    keywords = {
        keyword: value
        for keyword, value in locals().items()
        if keyword not in ("dataset", "endpoint_url", "verbose", "json")
    }
    began = time.monotonic() - _AROUND
    try:
        from speedtune.api import tune
        from speedtune.cli.results import show
        from speedtune.store.database import Store
        from speedtune.system.launch import rank_and_world

        is_first = rank_and_world()[0] == 0
        with deadline.limited(deadline.for_work(timeout if is_first else None, began)):  # Importing torch counts too.
            best = tune(dataset, **keywords)
    except KeyboardInterrupt:
        logger.info("Interrupted. Finished trials are kept, and the same command resumes.")
        raise typer.Exit(130) from None
    if is_first:
        show(best._record, Store(storage), json, is_short=not verbose)
