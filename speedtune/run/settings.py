import json
import os
from dataclasses import asdict, dataclass

from speedtune.errors import InputError
from speedtune.system.children import RUN_VARIABLE
from speedtune.system.paths import PathLike, user_path
from speedtune.system.units import parse_bytes, positive


@dataclass(frozen=True)
class Settings:
    """The validated options of `speedtune run` and `enable`."""

    watch: bool
    check: bool
    tune_workers: bool
    reuse: bool
    data_version: str | None
    tolerance: float
    max_disk: int | None
    storage: str | None
    cache_dir: str | None
    profile: bool = False
    """This is true under `speedtune profile train.py`."""

    @classmethod
    def of(
        cls,
        watch: bool,
        check: bool,
        tune_workers: bool,
        reuse: bool,
        data_version: object,
        tolerance: float,
        max_disk: int | str | None,
        storage: PathLike | None,
        cache_dir: PathLike | None,
    ) -> "Settings":
        if watch and (check or tune_workers):
            raise InputError("watch changes nothing, so it cannot be combined with check or tune_workers.")
        return cls(
            bool(watch),
            bool(check),
            bool(tune_workers),
            bool(reuse),
            None if data_version is None else str(data_version),
            positive("tolerance", tolerance, or_zero=True),
            None if max_disk is None else parse_bytes("max_disk", max_disk),
            _anchored(storage),
            _anchored(cache_dir),
        )

    @classmethod
    def of_the_launcher(cls) -> "Settings | None":
        return cls(**json.loads(os.environ[RUN_VARIABLE])) if RUN_VARIABLE in os.environ else None

    def as_environment(self) -> dict[str, str]:
        return {RUN_VARIABLE: json.dumps(asdict(self))}


def _anchored(place: PathLike | None) -> str | None:
    """Make a path absolute, since the script may change its working directory. URLs pass through."""
    if isinstance(place, str) and "://" in place:
        return place
    return None if place is None else str(user_path(place))
