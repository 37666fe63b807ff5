"""`speedtune best` and `speedtune list`. Neither imports torch, unless it is given the user's code."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from speedtune.cli import flags
from speedtune.system.log import logger
from speedtune.system.machine import machine_identity
from speedtune.system.units import show_rate
from speedtune.system.user_code import is_spec

if TYPE_CHECKING:
    from speedtune.store.database import Store
    from speedtune.store.record import Record


def show(record: "Record", store: "Store", json: bool) -> None:
    from speedtune.report.as_json import as_json
    from speedtune.report.summary import summary

    if json:
        flags.print_json(as_json(record, store.url))
    else:
        print(summary(record))


def best(
    dataset: Annotated[str | None, Option(help=f"{flags.DATASET_HELP} Default: any.")] = None,
    classes: flags.Classes = None,
    split: flags.Split = None,
    data_dir: flags.DataDir = None,
    columns: flags.Columns = None,
    skip_bad: flags.SkipBad = False,
    convert: flags.Convert = False,
    data_version: flags.DataVersion = None,
    reuse: flags.Reuse = True,
    model: flags.Model = None,
    step_time: flags.StepTime = None,
    ranks: Annotated[int | None, Option(help="Only a result for this many ranks on a node.")] = None,
    batch_size: Annotated[int | None, Option(help="Only a result with this batch size.")] = None,
    storage: flags.Storage = None,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    name: flags.Name = None,
    json: flags.Json = False,
) -> None:
    """Show the newest stored result that matches. It never measures."""
    from speedtune.cache.store import Cache
    from speedtune.sources.resolve import Opener
    from speedtune.store.database import Store
    from speedtune.store.lookup import find, where_and_what

    store = Store(storage)
    given = {"model": model and model.lower(), "step_time": step_time, "ranks": ranks}
    wanted: dict[str, object] = {field: value for field, value in given.items() if value is not None}
    if dataset is not None:
        opener = Opener.of(
            dataset, Cache(cache_dir), classes, split, data_dir, skip_bad, convert, data_version, columns=columns
        )
        wanted |= where_and_what(opener.open(may_download=False), opener.cache)
    if is_spec(model):
        from speedtune.measure.training import Training

        wanted["model"] = Training.of(model, None).model_identity()
    record = find(store, wanted, batch_size=batch_size, name=name, reuse=reuse)
    if not machine_identity().items() <= record.workload.machine.items():
        logger.info("This result is from another kind of machine, and a training job here will not use it.")
    show(record, store, json)


def list_results(storage: flags.Storage = None, json: flags.Json = False) -> None:
    """List the stored results, newest first."""
    from speedtune.report.as_json import FORMAT_VERSION, as_json
    from speedtune.report.columns import table
    from speedtune.store.database import Store

    store = Store(storage)
    records = store.results()
    if json:
        flags.print_json({"format_version": FORMAT_VERSION, "results": [as_json(each, store.url) for each in records]})
    elif not records:
        print(f"{store.name} holds no results.")
    else:
        rows = [("Date (UTC)", "Study", "samples/s", "Gain", "Winner")]
        for record in records:
            gain = f"{record.speedup:.2f}x" if record.speedup else "?"
            when = record.created[:16].replace("T", " ")
            rows.append((when, record.study, show_rate(record.winner.rate), gain, str(record.winner.config)))
        print("\n".join(table(rows, right=[2, 3], indent="")))
