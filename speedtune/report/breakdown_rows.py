"""Say where a sample's time goes, and what to try next."""

from collections.abc import Sequence

from speedtune.measure.stage_time import StageTime

_MOST_ROWS = 12
_CHEAPER = "Make it cheaper, or do it on the GPU. Work that is not random can be cached if it comes first"
_ADVICE = {
    "read": "Put the data, or cache_dir, on a faster local disk",
    "decode": "Allow a decoded copy, with a larger max_disk if need be, or store the images at a smaller size",
    "engine": "Give the job more cores, or use smaller crops or fewer augmentations",
    "loader": "Give the job more cores, or use larger batches",
    "collate": "Collate fewer bytes, such as uint8 images, and do batch steps such as MixUp on the GPU",
    "transfer": "Hand over fewer bytes, such as uint8 images that become floats on the GPU",
}


def total(stages: Sequence[StageTime]) -> float:
    return sum(stage["seconds"] for stage in stages)


def show_time(seconds: float) -> str:
    return f"{1e6 * seconds:.1f} µs" if seconds < 1e-4 else f"{1000 * seconds:,.{2 if seconds < 0.1 else 0}f} ms"


def stage_rows(stages: Sequence[StageTime], most: int = _MOST_ROWS) -> list[tuple[str, str, str, str]]:
    whole, rest = total(stages) or 1.0, stages[most:]
    others = StageTime(name=f"{len(rest)} more", kind="", seconds=total(rest), fixed=all(s["fixed"] for s in rest))
    return [
        (show_time(each["seconds"]), f"{each['seconds'] / whole:.0%}", "fixed" * each["fixed"], each["name"])
        for each in (stages if len(rest) < 2 else [*stages[:most], others])
    ]


def advice(stage: StageTime) -> str:
    if stage["kind"] in _ADVICE:
        return _ADVICE[stage["kind"]]
    return "It is the same in every epoch: do it once beforehand, or allow reuse" if stage["fixed"] else _CHEAPER
