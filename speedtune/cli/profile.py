import re
from dataclasses import replace
from json import dumps
from typing import Annotated

import typer
from typer import Argument, Option

from speedtune.cli import flags
from speedtune.cli.run import start
from speedtune.errors import InputError
from speedtune.run.settings import Settings
from speedtune.system.log import printable
from speedtune.system.paths import write_whole

_USUAL_SLOWDOWN = "10%"


def profile(
    command: Annotated[list[str] | None, Argument(metavar="[SCRIPT [ITS ARGUMENTS]...]", show_default=False)] = None,
    dataset: Annotated[str | None, Option(help=flags.DATASET_HELP)] = None,
    transform: flags.Transform = None,
    classes: flags.Classes = None,
    split: flags.Split = None,
    data_dir: flags.DataDir = None,
    columns: flags.Columns = None,
    collate_fn: flags.CollateFn = None,
    skip_bad: flags.SkipBad = False,
    save: Annotated[str | None, Option(metavar="FILE", help="Write the profile here, for --against.")] = None,
    against: Annotated[
        str | None, Option(metavar="FILE", help="Exit with 1 if slower than this saved profile.")
    ] = None,
    max_slowdown: Annotated[
        str | None, Option(metavar="PERCENT", help=f"What --against allows. Default: {_USUAL_SLOWDOWN}.")
    ] = None,
    hang_timeout: flags.HangTimeout = 60.0,
    cache_dir: flags.CacheDir = None,
    endpoint_url: flags.EndpointUrl = None,
    json: flags.Json = False,
) -> None:
    """Show where a sample's time goes, in a few seconds and with no search. Give a training script, or --dataset."""
    if command:
        for_data = dataset, transform, classes, split, data_dir, columns, collate_fn, skip_bad, save, against, json
        if any(for_data) and not command[0].startswith("--"):
            raise InputError("With a script, profile takes only --cache-dir. The other options go with --dataset.")
        settings = Settings.of(False, False, False, True, None, 0, None, None, cache_dir)
        start("profile", command, replace(settings, profile=True))
    if dataset is None:
        raise InputError("Give a script, as in `speedtune profile train.py`, or --dataset.")
    if max_slowdown is not None and against is None:
        raise InputError("--max-slowdown needs --against, with a file from `speedtune profile --save FILE`.")
    allowed = _share(max_slowdown or _USUAL_SLOWDOWN)
    from speedtune.profiling import as_json, change, load_profile, profiler_for
    from speedtune.report.breakdown_rows import show_time

    keywords = {"classes": classes, "split": split, "data_dir": data_dir, "columns": columns, "collate_fn": collate_fn}
    earlier = None if against is None else load_profile(against)
    measure = profiler_for(dataset, transform, hang_timeout, cache_dir, skip_bad=skip_bad, **keywords)
    found, verdict, facts = measure(earlier.shape if earlier else None), "", {}
    if earlier:
        if change(found, earlier).slowdown > allowed:  # The files may not have been in the page cache.
            found = min(found, measure(earlier.shape), key=lambda each: change(each, earlier).slowdown)
        slowdown, stage, before, after = change(found, earlier)
        facts = {"slowdown": slowdown, "too_slow": slowdown > allowed, "grew_most": stage}
        verdict = f"\n\nA sample takes {1 + slowdown:.2f}x as long as in {against}, and {1 + allowed:.2f}x is allowed."
        if slowdown > allowed:
            growth = f"from {show_time(before)} to" if before else "being new or edited, to"
            verdict += f" Too slow: {stage} grew most, {growth} {show_time(after)} at the saved profile's CPU speed."
    if save is not None and not facts.get("too_slow"):
        write_whole(save, dumps(as_json(found), indent=2) + "\n")
    if json:
        flags.print_json(as_json(found) | facts)
    else:
        print(printable(f"{found}{verdict}"))
    raise typer.Exit(1 if facts.get("too_slow") else 0)


def _share(text: str) -> float:
    """Parse a percentage into a fraction. A bare number below 2 is refused: 0.1 could mean 10% or 0.1%."""
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(%?)\s*", text)) or not (match[2] or float(match[1]) >= 2):
        raise InputError(f"--max-slowdown must be a percentage such as 10%, not {text!r}.")
    return float(match[1]) / 100
