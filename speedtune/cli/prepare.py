from typing import Annotated, Any

import typer
from typer import Option

from speedtune.cli import flags
from speedtune.system.log import logger, printable
from speedtune.system.units import parse_bytes, show_bytes


def prepare(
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
    config: Annotated[str | None, Option(metavar="FILE", help="A loader.json, in place of a stored result.")] = None,
    shuffle: Annotated[bool, Option(help="Shards for a loader with shuffle=False are a copy of their own.")] = True,
    model: flags.Model = None,
    step: flags.Step = None,
    step_time: flags.StepTime = None,
    device: Annotated[str | None, Option(help="Only a result for this kind of device.")] = None,
    ranks: flags.Ranks = None,
    batch_size: Annotated[int | None, Option(help="Only a result with this batch size.")] = None,
    max_disk: flags.MaxDisk = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    name: flags.Name = None,
    json: flags.Json = False,
) -> None:
    """Check every image, and make the winner's full copy, ahead of a job. If it is killed, it resumes.

    Under torchrun or srun, the ranks share the work.
    """
    given = dict(locals())
    data: dict[str, Any] = {key: given[key] for key in (*flags.DATA_KEYWORDS, "reuse", "transform", "cache_dir")}
    lookup = {
        key: given[key] for key in ("model", "step", "step_time", "device", "ranks", "batch_size", "storage", "name")
    }
    try:
        from speedtune.api import load_best, make_loader
        from speedtune.cache.team import as_rank
        from speedtune.config import as_dict
        from speedtune.copies.materialize import copies_within
        from speedtune.planning.preparing import surveyed
        from speedtune.system.launch import task_and_tasks

        order: dict[str, Any] = {} if shuffle else {"shuffle": False}
        with as_rank(*task_and_tasks()), copies_within(None if max_disk is None else parse_bytes("max_disk", max_disk)):
            if config is None:
                loader = load_best(dataset, **data, **lookup).loader(device="cpu", **order)
            else:
                loader = make_loader(dataset, config, **data, device="cpu", **order)
            with loader:
                surveyed(loader.readers.job)  # A loader skips this for large data that it streams from a bucket.
                setting, copy = loader.config, loader.readers.copy
                size = entry.size if copy and (entry := copy.entry) else 0
    except KeyboardInterrupt:
        logger.info("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
    if json:
        flags.print_json({**as_dict(setting), "copy_bytes": size})
    else:
        print(printable(f"Ready for {setting}: {f'a copy of {show_bytes(size)}' if size else 'it reads in place'}."))
