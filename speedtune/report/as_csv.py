"""A study's trials as CSV."""

import csv
import io

from speedtune.search.history import History
from speedtune.system.log import printable

_SETTING = ("library", "layout", "batch_size", "num_workers", "prefetch")
_DETAILS = (
    *("startup_s", "job_setup_s", "epoch_pause_s", "waiting_percent", "memory_mb", "shared_memory_mb", "cores_used"),
    *("pixel_difference", "origin", "flag", "reason"),
)


def as_csv(history: History) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        ["study", "dataset", "run", "trial", "state", *_SETTING, "options", "samples_per_second", *_DETAILS]
    )
    for entry in history.entries:
        trial, config = entry.trial, entry.trial.config
        options = " ".join(f"{name}={value}" for name, value in config.options.items())
        cells = [history.name, history.facts["dataset"], trial.run, entry.number, trial.state]
        cells += [*(getattr(config, name) for name in _SETTING), options, trial.rate, *map(entry.details.get, _DETAILS)]
        writer.writerow(map(_as_text, cells))
    return text.getvalue()


def _as_text(cell: object) -> object:
    """Prefix an apostrophe to text that starts like a formula, which a spreadsheet would otherwise run."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
