"""The records of the latest runs, as small files beside the store. A job writes its own as it ends, with no delay."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from speedtune.system.paths import PathLike, default_store, replace_whole, user_path

FORMAT_VERSION = 1
_KEPT = 50


class Cost(TypedDict):
    """One stage's seconds and cache hits for a sample. A time is None if no batch was traced with that setting."""

    name: str
    where: str
    before: float | None
    after: float | None
    hits: float


class LoaderRun(TypedDict):
    title: str
    rows: list[tuple[str, str]]
    timeline: list[list[float]]
    """Each stretch has its samples, its seconds, the seconds of waiting, and the samples made on the fast path."""
    costs: list[Cost]
    reasons: list[tuple[str, str, str, int]]
    """Each has its name, the call, the user's line and a count."""
    study: str
    """The study of this loader's search has the same text among its facts."""


def _folder(storage: PathLike | None) -> Path:
    place = str(storage or default_store()).removeprefix("sqlite:///")
    store = default_store() if "://" in place else user_path(place)
    return store.with_name(f"{store.name}-runs")


def save_run(storage: PathLike | None, script: str, loaders: list[LoaderRun]) -> bool:
    """Write a run's record, remove the oldest ones, and return whether that was possible."""
    with suppress(OSError):
        (folder := _folder(storage)).mkdir(0o700, parents=True, exist_ok=True)
        run = {"format_version": FORMAT_VERSION, "script": script, "ended": time.time(), "loaders": loaders}
        replace_whole(path := folder / f"{time.time_ns()}-{os.getpid()}.json", json.dumps(run).encode())
        path.chmod(0o600)
        for old in sorted(folder.glob("*.json"))[:-_KEPT]:
            old.unlink(missing_ok=True)
        return True
    return False


def saved_runs(storage: PathLike | None) -> list[dict[str, Any]]:
    """Return the records that this release can read, newest first."""
    runs = []
    for path in sorted(_folder(storage).glob("*.json"), reverse=True):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (run := json.loads(path.read_bytes()))["format_version"] <= FORMAT_VERSION:
                runs.append(run)
    return runs
