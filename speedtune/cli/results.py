"""The `best`, `list` and `forget` commands. None of them imports torch, unless it is given the user's code."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from speedtune.cli import flags
from speedtune.errors import NotTunedError
from speedtune.system.log import logger, printable
from speedtune.system.machine import machine_identity
from speedtune.system.units import show_rate
from speedtune.system.user_code import is_spec

if TYPE_CHECKING:
    from speedtune.store.database import Store
    from speedtune.store.record import Record


def show(record: "Record", store: "Store", json: bool, *, is_short: bool = False) -> None:
    from speedtune.report.as_json import as_json
    from speedtune.report.summary import short_summary, summary

    if json:
        flags.print_json(as_json(record, store.url))
    else:
        print(short_summary(record) if is_short else summary(record))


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
    study: Annotated[str | None, Option(metavar="NAME", help="The result of this study, as `list` names it.")] = None,
    json: flags.Json = False,
) -> None:
    """Show the newest stored result that matches. It never measures."""
    from speedtune.cache.store import Cache
    from speedtune.sources.resolve import Opener
    from speedtune.store.database import Store
    from speedtune.store.lookup import find, where_and_what

    store = Store(storage)
    if study is not None:
        return show(_result_of(study, store), store, json)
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


def _result_of(study: str, store: "Store") -> "Record":
    from speedtune.search.history import read_history

    history = read_history(store, study)
    if history.record is None:
        why = "is a comparison, which has no winner" if history.is_comparison else "has not finished"
        raise NotTunedError(f"The study {history.name!r} {why}. `speedtune report --study` shows its trials.")
    return history.record


def list_results(storage: flags.Storage = None, json: flags.Json = False) -> None:
    """List the stored results and comparisons, newest first."""
    from speedtune.report.as_json import as_json
    from speedtune.report.text_table import table
    from speedtune.search.history import comparisons
    from speedtune.store.database import Store

    store = Store(storage)
    records, compared = store.results(), comparisons(store)
    if json:
        results = [as_json(each, store.url) for each in records]
        return flags.print_json({"results": results, "comparisons": compared})
    rows = [
        (
            each.created,
            each.study,
            show_rate(each.winner.rate),
            f"{each.speedup:.2f}x" if each.speedup else "?",
            str(each.winner.config),
        )
        for each in records
    ]
    rows += [(each["updated"], each["study"], "", "", f"a comparison ({each['status']})") for each in compared]
    shown = [(when[:16].replace("T", " "), *rest) for when, *rest in sorted(rows, key=lambda row: row[0], reverse=True)]
    lines = table([("Date (UTC)", "Study", "samples/s", "Gain", "Winner"), *shown], right=[2, 3], indent="")
    print("\n".join(lines) if rows else f"{store.name} holds no results.")


def forget(
    studies: Annotated[list[str], Argument(metavar="STUDY...", help="As `speedtune list` names them.")],
    storage: flags.Storage = None,
    json: flags.Json = False,
) -> None:
    """Remove a study and its result. `speedtune cache clear --unused` then frees its copy."""
    from speedtune.search.history import forget_studies
    from speedtune.store.database import Store

    names = forget_studies(Store(storage), studies)
    if json:
        flags.print_json({"forgotten": names})
    else:
        print(printable(f"Forgot {', '.join(map(repr, names))}."))
