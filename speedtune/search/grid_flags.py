"""Build the grid from the flags of `speedtune compare`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from speedtune.cache.store import Cache
from speedtune.errors import InputError, unknown
from speedtune.measure.limits import Limits
from speedtune.measure.process.entry import Part
from speedtune.measure.training import Training
from speedtune.planning.describing import is_detection
from speedtune.planning.job import Job
from speedtune.planning.preparing import make_job
from speedtune.planning.space import load_space
from speedtune.search.grid import Condition, Grid
from speedtune.search.request import check_job, ranks_of, space_for
from speedtune.search.tuning import study_title
from speedtune.sources.resolve import open_source
from speedtune.system.devices import device_name
from speedtune.system.log import logger
from speedtune.system.machine import usable_cores
from speedtune.system.s3 import is_s3
from speedtune.system.units import whole

_RUNS = {"plain": None, "filtered": "classes", "ranks": "ranks", "remote": "remote"}
"""Each run maps to the flag that it needs."""
_PAPER_CLASSES = (("dog", "truck"), ("pizza", "couch", "cat"))
_PAPER_BATCHES, _PAPER_RANKS = 10, 2


def plan_grid(flags: Mapping[str, Any]) -> Grid:
    given = dict(flags)
    if (is_paper := given["preset"] is not None) and given["preset"].lower() != "paper":
        raise unknown("preset", given["preset"], ["paper"])
    if given["remote"] is not None and not is_s3(given["remote"]):
        raise InputError("--remote must be s3://bucket/prefix.")
    asked, repeats = _asked_runs(given["runs"]), whole("repeats", given["repeats"], 1)
    if is_paper and given["cutoff"] is None and given["cutoff_batches"] is None:
        given["cutoff_batches"] = _PAPER_BATCHES
    cutoff = 2.0 if given["cutoff"] is None else given["cutoff"]
    limits = Limits.of(
        cutoff, *map(given.get, ("cutoff_batches", "hang_timeout", "tolerance", "max_disk", "max_memory"))
    )
    pins = {key: given[key] for key in ("libraries", "batch_size", "num_workers", "prefetch")}
    space = load_space(given["space"] or ("paper" if is_paper else "quick"), pins, usable_cores(ranks=1))
    no_model = (given["model"] or "").lower() == "none"
    training = Training.of(None if no_model else given["model"], given["step_time"], given["step"])

    def job(cache_dir: str | None, classes: Any = None, ranks: int = 1) -> Job:
        names = ("split", "data_dir", "skip_bad", "convert", "data_version", "columns", "collate_fn")
        cache, keywords = Cache(cache_dir), {name: given[name] for name in names}
        source = open_source(given["dataset"], cache, classes=classes, **keywords)
        device = device_name(given["device"] or training.device or "cpu", ranks)
        return replace(make_job(source, given["transform"], device, cache), max_disk=limits.max_disk)

    plain = job(given["cache_dir"])
    if is_paper:
        given["classes"] = given["classes"] or _paper_classes(plain)
        if given["ranks"] is None and (
            not plain.device.startswith("cuda") or torch.cuda.device_count() >= _PAPER_RANKS
        ):
            given["ranks"] = _PAPER_RANKS
        if training == Training() and not no_model:
            training = Training.of("fasterrcnn" if is_detection(plain) else "resnet18", None)
    ranks = ranks_of(1 if given["ranks"] is None else given["ranks"])
    given["ranks"] = ranks if ranks > 1 else None
    space = space_for(space, plain, pinned=given["batch_size"] is not None)
    runs = _runs(asked, given, say_missing=is_paper)
    check_job(plain, training, space, ranks if "ranks" in runs else 1)
    makers = {
        "plain": lambda: Condition("plain", plain),
        "filtered": lambda: Condition("filtered", job(given["cache_dir"], given["classes"])),
        "ranks": lambda: Condition(f"{ranks}-rank", job(given["cache_dir"], ranks=ranks), ranks),
        "remote": lambda: Condition("remote", job(given["remote"]), streaming_only=True),
    }
    parts: dict[Part, str] = {"loader": ""}
    if training != Training():
        parts["both"] = ", with the model" if training.model else ", with the step"
    title = given["name"] or f"{study_title(plain, None, None, None, 1)}, {'paper ' * is_paper}comparison"
    return Grid(title, [makers[run]() for run in runs], training, parts, space, limits, repeats)


def _asked_runs(text: str | None) -> list[str] | None:
    if text is None:
        return None
    asked = [run.strip().lower() for run in text.split(",")]
    for run in asked:
        if run not in _RUNS:
            raise unknown("run", run, _RUNS)
    return asked


def _runs(asked: list[str] | None, given: Mapping[str, Any], *, say_missing: bool) -> list[str]:
    runs = []
    for run, flag in _RUNS.items():
        if asked is not None and run not in asked:
            continue
        if flag is None or given[flag] is not None:
            runs.append(run)
        elif asked is not None:
            raise InputError(f"The {run} run needs --{flag}{' of 2 or more' if run == 'ranks' else ''}.")
        elif say_missing:
            logger.info(f"There will be no {run} run, which needs --{flag}.")
    return runs


def _paper_classes(job: Job) -> list[Any] | None:
    if (source := job.source).image_schema is None:
        return None
    if source.default_pipeline == "random":
        return [0, 13]
    names = _PAPER_CLASSES[is_detection(job)]
    return list(names) if set(names) <= source.class_numbers.keys() else None
