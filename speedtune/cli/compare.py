from typing import Annotated

import typer
from typer import Option

from speedtune.cli import flags
from speedtune.system.log import logger


def compare(
    dataset: Annotated[str, Option(help=flags.DATASET_HELP)],
    preset: Annotated[str | None, Option(help="paper: the grid, cutoff, model and runs of Ofeidis et al.")] = None,
    runs: Annotated[
        str | None, Option(metavar="A,B", help="Of plain, filtered, ranks and remote. Default: those that apply.")
    ] = None,
    repeats: Annotated[int, Option(help="Measurements of each setting.")] = 3,
    transform: flags.Transform = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="The classes of the filtered run.")] = None,
    ranks: Annotated[int | None, Option(help="The torch.distributed ranks of the ranks run.")] = None,
    remote: Annotated[
        str | None, Option(metavar="s3://BUCKET/PREFIX", help="Where the remote run keeps its copies.")
    ] = None,
    split: flags.Split = None,
    data_dir: flags.DataDir = None,
    columns: flags.Columns = None,
    collate_fn: flags.CollateFn = None,
    skip_bad: flags.SkipBad = False,
    convert: flags.Convert = False,
    data_version: flags.DataVersion = None,
    model: Annotated[
        str | None, Option(help="Each run is made without and with it: resnet18, ..., file.py:name, or none.")
    ] = None,
    step: flags.Step = None,
    step_time: flags.StepTime = None,
    device: flags.Device = None,
    libraries: flags.Libraries = None,
    batch_size: flags.BatchSizes = None,
    num_workers: flags.NumWorkers = None,
    prefetch: flags.Prefetch = None,
    space: Annotated[str | None, Option(help="The grid: quick (the default), another preset, or a TOML file.")] = None,
    cutoff: Annotated[float | None, Option(metavar="SECONDS", help="How long each trial is timed. Default: 2.")] = None,
    cutoff_batches: flags.CutoffBatches = None,
    hang_timeout: flags.HangTimeout = 60.0,
    tolerance: flags.Tolerance = 2.0,
    max_memory: flags.MaxMemory = None,
    max_disk: flags.MaxDisk = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    name: Annotated[str | None, Option(help="A name for the study.")] = None,
    json: flags.Json = False,
) -> None:
    """Measure a fixed grid with repeats. It goes into the store and the report, and never into load_best."""
    given = {
        keyword: value for keyword, value in locals().items() if keyword not in ("endpoint_url", "storage", "json")
    }
    try:
        from speedtune.errors import full_disk_explained
        from speedtune.report.comparison import comparison_json, comparison_sections
        from speedtune.report.dashboard_note import annotate
        from speedtune.report.summary import as_text
        from speedtune.search.grid import run_grid
        from speedtune.search.grid_flags import plan_grid
        from speedtune.search.history import read_history
        from speedtune.store.database import Store

        store = Store(storage)
        with full_disk_explained():
            history = read_history(store, token=run_grid(plan_grid(given), store))
        annotate(store, history)
    except KeyboardInterrupt:
        logger.info("Interrupted. Finished trials are kept, and the same command resumes.")
        raise typer.Exit(130) from None
    if json:
        flags.print_json({**comparison_json(history), "storage": store.url})
    else:
        print(f"{as_text(comparison_sections(history))}\n\nFor the charts, run: speedtune report")
