"""The `speedtune` command. Each subcommand imports what it needs only when it runs, so that start-up is fast."""

import atexit
import gc
import io
import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from speedtune.cli import cache, compare, dashboard, doctor, optimize, prepare, profile, report, results, run
from speedtune.errors import InputError, SpeedtuneError
from speedtune.system.log import logger

app = typer.Typer(
    help="Feed PyTorch jobs sooner: run a script with the same batches, or search for its fastest data loader.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=run.CONTEXT)(run.run)
app.command(context_settings=run.CONTEXT)(profile.profile)
app.command()(optimize.optimize)
app.command()(results.best)
app.command("list")(results.list_results)
app.command()(results.forget)
app.command()(prepare.prepare)
app.command()(compare.compare)
app.command()(report.report)
app.command()(dashboard.dashboard)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"speedtune {version('speedtune')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> NoReturn:
    # A scheduler ends a job with SIGTERM, and that deserves the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # An unencodable class name must not break the summary.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: logger.warning(message)
    atexit.register(gc.freeze)  # Python's final collections scan all of torch, which takes most of a second.
    try:
        app(prog_name="speedtune")
    except SpeedtuneError as error:
        logger.error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    sys.exit(0)
