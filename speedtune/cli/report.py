from pathlib import Path
from typing import Annotated

from typer import Option

from speedtune.cli import flags
from speedtune.errors import InputError
from speedtune.system.log import printable
from speedtune.system.paths import user_path, write_whole


def report(
    study: Annotated[str | None, Option(metavar="NAME", help="Default: the latest run, search or comparison.")] = None,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The HTML file.")] = "speedtune-report.html",
    csv: Annotated[str | None, Option(metavar="FILE", help="Also write the trials here, a row each.")] = None,
    storage: flags.Storage = None,
    json: flags.Json = False,
) -> None:
    """Write a run's or a study's verdict and charts as one self-contained HTML file."""
    from speedtune.report.as_csv import as_csv
    from speedtune.report.page import page
    from speedtune.search.history import read_history
    from speedtune.store.database import Store
    from speedtune.store.runs import saved_runs

    store = Store(storage)
    files = {"html": user_path(output)} | ({} if csv is None else {"csv": user_path(csv)})
    if len({path.resolve() for path in (*files.values(), Path(store.name))}) <= len(files):
        raise InputError("--output, --csv and the store must be different files.")
    runs = saved_runs(storage)
    history = read_history(store, study) if study or csv or store.has_studies() or not runs else None
    run = next(
        (each for each in runs if history and history.facts.get("run") in [x["study"] for x in each["loaders"]]), None
    )
    if runs and run is not runs[0] and not (study or csv) and (history is None or history.updated < runs[0]["ended"]):
        history, run = None, runs[0]
    write_whole(files["html"], page(history, run))
    if history and "csv" in files:
        write_whole(files["csv"], as_csv(history))
    if json:
        paths = {kind: str(path) for kind, path in files.items()}
        flags.print_json({"study": history and history.name, **paths})
    else:
        about = f"the study {history.name!r}" if history else "the latest run"
        print(printable(f"Wrote {' and '.join(map(str, files.values()))}, for {about}."))
