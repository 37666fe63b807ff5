"""Measure where a sample's time goes, with no search."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from speedtune.batches.plan import Route
from speedtune.cache.store import Cache
from speedtune.errors import InputError, SpeedtuneError, one_line
from speedtune.libraries.shared.workers import in_a_worker
from speedtune.measure.breakdown import Breakdown, breakdown
from speedtune.measure.drift import Round, slowdowns, speed_factor
from speedtune.measure.stage_labels import without_its_number
from speedtune.measure.stage_time import StageTime
from speedtune.planning.plans import build_plan, plain_loader
from speedtune.planning.preparing import make_job
from speedtune.report.breakdown_rows import advice, show_time, stage_rows, total
from speedtune.report.summary import STAND_IN, Section, as_text
from speedtune.sources.base import Source, Transform
from speedtune.sources.resolve import open_source
from speedtune.system.config_files import SMALL, read_json
from speedtune.system.machine import usable_cores
from speedtune.system.paths import PathLike, user_path
from speedtune.system.units import counted, positive, show_rate

FORMAT_VERSION = 1
_SECONDS = 3.0
_USUAL_BATCH = 32
_BY_SCRIPT = "`speedtune profile train.py` says how much of that can be cached."
_WORTH_KEEPING, _WORTH_NAMING = 0.3, 0.1


def _next_for(stage: StageTime) -> str:
    """Give the advice for a stage. A transform may need none, since these times are without the fast path."""
    may_be_known = stage["kind"] == "transform"
    return "`speedtune profile train.py` says whether that has a fast path" if may_be_known else advice(stage)


class ProfiledStage(NamedTuple):
    name: str
    seconds: float
    """The stage takes this long for one sample, on one core."""
    fixed: bool
    """A stage is fixed if it reads or decodes, and so is the same in every epoch."""


class Profile:
    """The result of `profile`. Printing it shows a table of the stages, and what to try next."""

    def __init__(self, source: Source, found: Breakdown, *, is_copied: bool) -> None:
        self._label, self._is_a_stand_in, self._found = source.label, bool(source.stand_in), found
        self._is_copied = is_copied

    @property
    def stages(self) -> list[ProfiledStage]:
        """The stages are listed slowest first."""
        return [ProfiledStage(each["name"], each["seconds"], each["fixed"]) for each in self._found.stages]

    def __str__(self) -> str:
        stages, cores = self._found.stages, usable_cores(ranks=1)
        seconds, fixed = total(stages), total([each for each in stages if each["fixed"]])
        title = f"{self._label}: a sample takes {show_time(seconds)} on one core"
        lines = [f"At most {show_rate(cores / seconds)} samples/s with a worker on each of {counted(cores, 'core')}."]
        if fixed >= _WORTH_KEEPING * seconds:
            kept = ", which tune() can cache." if self._is_copied else f". {_BY_SCRIPT}"
            lines.append(f"{fixed / seconds:.0%} is fixed: reading and decoding{kept}")
        first = next(each for each in stages if not each["fixed"])
        if first["seconds"] >= _WORTH_NAMING * seconds:
            lines.append(f"The slowest stage that is not fixed is {first['name']}. {_next_for(first)}.")
        marked = [Section(lines=[STAND_IN])] * self._is_a_stand_in
        return as_text([*marked, Section(title, stage_rows(stages), right=[0, 1]), Section(lines=lines)])

    __repr__ = __str__


def profile(
    data: Any,
    *,
    transform: Transform | str | None = None,
    classes: Any = None,
    split: str | None = None,
    data_dir: PathLike | None = None,
    columns: str | Sequence[str] | None = None,
    collate_fn: Callable[[Any], Any] | str | None = None,
    skip_bad: bool = False,
    hang_timeout: float = 60.0,
    cache_dir: PathLike | None = None,
) -> Profile:
    """Time each stage of making a sample, in a few seconds. Your code runs in a worker, and nothing is stored.

    Args:
        data: The data to profile. It and the keywords mean the same as for `tune`.

    Returns:
        The profile. Its `stages` each have a `name`, the `seconds` for one sample, and `fixed`.

    Raises:
        InputError: An argument, file or dataset cannot be used.
        SpeedtuneError: Your code failed, or hung.

    Example:
        >>> print(speedtune.profile(dataloader))
    """
    keywords = {"classes": classes, "split": split, "data_dir": data_dir, "columns": columns, "collate_fn": collate_fn}
    return profiler_for(data, transform, hang_timeout, cache_dir, skip_bad=skip_bad, **keywords)(None)


def profiler_for(
    data: Any, transform: Any, hang_timeout: float, cache_dir: PathLike | None, **keywords: Any
) -> Callable[[tuple[int, int] | None], Profile]:
    """Return a function that profiles the data, given the shape of an earlier profile's rounds or None."""
    cache, timeout = Cache(cache_dir), 2 * _SECONDS + positive("hang_timeout", hang_timeout)
    job = make_job(open_source(data, cache, **keywords), transform, "cpu", cache)
    size, plan = job.options.batch_size or _USUAL_BATCH, build_plan(job, plain_loader(job, 1, 1))

    def measure(shape: tuple[int, int] | None) -> Profile:
        try:
            found = in_a_worker(plan, lambda: breakdown(plan, size, _SECONDS, lambda: None, shape), timeout)
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else SpeedtuneError
            raise kind(f"Cannot profile {job.source.label}: {one_line(error)}") from None
        return Profile(job.source, found, is_copied=plan.route is Route.STEPS)

    return measure


def as_json(found: Profile) -> dict[str, Any]:
    parts = found._found
    rounds = [each._asdict() for each in parts.rounds]
    about = {"format_version": FORMAT_VERSION, "sample_seconds": total(parts.stages)}
    return about | {"stages": parts.stages, "shape": parts.shape, "rounds": rounds}


def load_profile(source: PathLike) -> Breakdown:
    content = read_json(path := user_path(source), SMALL)
    try:
        if int(content["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer speedtune. Upgrade to read it.")
        stages = [
            StageTime(name=str(each["name"]), kind="", seconds=float(each["seconds"]), fixed=False)
            for each in content["stages"]
        ]
        rounds = [
            Round(int(each["samples"]), *(float(each[name]) for name in Round._fields[1:]))
            for each in content["rounds"]
        ]
        size, batches = map(int, content["shape"])
        if not (min(size, batches) > 0 and min(each.seconds_like(each) for each in rounds) > 0):
            raise ValueError
    except InputError:  # This is a ValueError too.
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError):
        raise InputError(f"{path} is not a saved profile. Write one with `speedtune profile --save FILE`.") from None
    return Breakdown(stages, rounds, (size, batches))


class Change(NamedTuple):
    slowdown: float
    """A slowdown of 0.1 means that a sample takes 10% longer."""
    stage: str
    """This stage's time grew most."""
    before: float
    after: float


def change(now: Profile, then: Breakdown) -> Change:
    """Compare a profile with an earlier one, correcting for the machine's speed."""
    found, before, after = now._found, dict[str, float](), dict[str, float]()
    factor, names = speed_factor(found.rounds, then.rounds), dict[str, str]()
    for stages, seconds, scale in ((then.stages, before, 1.0), (found.stages, after, factor)):
        for stage in stages:
            names[key := without_its_number(stage["name"])] = stage["name"]
            seconds[key] = seconds.get(key, 0.0) + scale * stage["seconds"]
    grown = max(after, key=lambda key: after[key] - before.get(key, 0.0))
    slowdown = statistics.median(slowdowns(found.rounds, then.rounds)) - 1
    return Change(slowdown, names[grown], before.get(grown, 0.0), after[grown])
