"""`speedtune optimize`."""

from typing import Annotated

import typer
from typer import Option

from speedtune.cli import flags
from speedtune.progress import say


def optimize(
    dataset: Annotated[str, Option(help=flags.DATASET_HELP)],
    transform: flags.Transform = None,
    classes: flags.Classes = None,
    split: flags.Split = None,
    data_dir: flags.DataDir = None,
    skip_bad: flags.SkipBad = False,
    convert: flags.Convert = False,
    data_version: flags.DataVersion = None,
    model: flags.Model = None,
    step: Annotated[str | None, Option(metavar="FILE.py:NAME", help="Or your own step(batch).")] = None,
    step_time: flags.StepTime = None,
    device: Annotated[str | None, Option(help="Where batches are delivered: cpu (the default) or cuda.")] = None,
    ranks: flags.Ranks = None,
    libraries: Annotated[str | None, Option(metavar="A,B", help="Default: all that are installed.")] = None,
    batch_size: Annotated[str | None, Option(metavar="N,M", help="One value pins it; a list is searched.")] = None,
    num_workers: Annotated[str | None, Option(metavar="N,M", help="Worker processes or threads.")] = None,
    prefetch: Annotated[str | None, Option(metavar="N,M", help="Batches held ready per worker.")] = None,
    space: Annotated[str | None, Option(help="default, quick, thorough, or a TOML file.")] = None,
    trials: Annotated[int, Option(help="The study's total, earlier runs included.")] = 50,
    cutoff: Annotated[float, Option(metavar="SECONDS", help="How long each trial is timed.")] = 2.0,
    cutoff_batches: Annotated[int | None, Option(help="Time this many batches instead.")] = None,
    hang_timeout: Annotated[
        float, Option(metavar="SECONDS", help="End a trial that gives no batch for this long.")
    ] = 60.0,
    tolerance: Annotated[float, Option(help="The mean pixel difference, of 255, that a library may have.")] = 2.0,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For a trial's process and its workers together, such as 8GB.")
    ] = None,
    max_disk: Annotated[
        str | None, Option(metavar="SIZE", help="For all copies, such as 20GB. Default: half of what is free.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the sampler.")] = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    name: flags.Name = None,
    fresh: Annotated[bool, Option("--fresh", help="Measure again, even if a result is stored.")] = False,
    json: flags.Json = False,
) -> None:
    """Search for the fastest loader, and store it."""
    keywords = {
        keyword: value for keyword, value in locals().items() if keyword not in ("dataset", "endpoint_url", "json")
    }
    try:
        from speedtune.api import tune
        from speedtune.cli.results import show
        from speedtune.launch import rank_and_world
        from speedtune.store.database import Store

        best = tune(dataset, **keywords)
    except KeyboardInterrupt:
        say("Interrupted. Finished trials are kept, and the same command resumes.")
        raise typer.Exit(130) from None
    if rank_and_world()[0] == 0:
        show(best._record, Store(storage), json)
