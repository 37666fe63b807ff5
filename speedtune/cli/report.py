from pathlib import Path
from typing import Annotated

from typer import Option

from speedtune.cli import flags
from speedtune.errors import InputError
from speedtune.system.log import printable
from speedtune.system.paths import user_path, write_whole


def report(
    study: Annotated[str | None, Option(metavar="NAME", help="Default: the latest search or comparison.")] = None,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The HTML file.")] = "speedtune-report.html",
    csv: Annotated[str | None, Option(metavar="FILE", help="Also write the trials here, a row each.")] = None,
    storage: flags.Storage = None,
    json: flags.Json = False,
) -> None:
    """Write a study's verdict and charts as one self-contained HTML file."""
    from speedtune.report.as_csv import as_csv
    from speedtune.report.as_json import FORMAT_VERSION
    from speedtune.report.page import page
    from speedtune.search.history import read_history
    from speedtune.store.database import Store

    store = Store(storage)
    files = {"html": user_path(output)} | ({} if csv is None else {"csv": user_path(csv)})
    if len({path.resolve() for path in (*files.values(), Path(store.name))}) <= len(files):
        raise InputError("--output, --csv and the store must be different files.")
    history = read_history(store, study)
    write_whole(files["html"], page(history))
    if "csv" in files:
        write_whole(files["csv"], as_csv(history))
    if json:
        paths = {kind: str(path) for kind, path in files.items()}
        flags.print_json({"format_version": FORMAT_VERSION, "study": history.name, **paths})
    else:
        print(printable(f"Wrote {' and '.join(map(str, files.values()))}, for the study {history.name!r}."))
