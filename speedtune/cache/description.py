"""The metadata of a cached copy, and the recipe for writing one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speedtune.cache.manifest import Manifest, Payload, no_payload

ABOUT = "about.json"
"""This file lies beside a local copy, and holds its `Published` metadata."""

Send = Callable[[Collection[str]], None]
"""A `Send` moves the files written so far to the copy's bucket, if it has one, except for the files named."""


@dataclass(frozen=True)
class Lineage:
    """How a copy is related to other copies."""

    family: str = ""
    """Copies share a family if they hold data from one place, in one format and layout, after the same steps."""
    whole_of: str = ""
    """This is the path of the data, if the copy was made from all of it."""
    replaces: dict[str, str] = field(default_factory=dict)
    """This maps the name of each copy that this one supersedes to that copy's token."""


@dataclass(frozen=True)
class Entry:
    """A listed copy, which took `seconds` to make and was finished at `made`, a `time.time` value."""

    name: str
    about: str
    size: int
    seconds: float = 0.0
    made: float | None = None
    token: str = ""
    lineage: Lineage = field(default_factory=Lineage)


@dataclass(frozen=True)
class Writer:
    """The recipe for making a copy."""

    write: Callable[[Path, Send], None]
    """The function gets an empty folder or, if `resumable`, the one that an interrupted call left."""
    about: str
    expected_bytes: int
    resumable: bool = False
    payload: Payload = no_payload
    read_back: Callable[[Any], None] = lambda folder: None
    """The function raises `DamagedCopy` unless the finished folder holds what was written."""
    lineage: Callable[[], Lineage] = Lineage


@dataclass(frozen=True)
class Published:
    """The metadata beside a finished copy. `folder` is a new token each time, and locates the copy in a bucket."""

    about: str
    size: int
    seconds: float
    folder: str
    files: Manifest
    damage: str = ""
    made: float | None = None
    lineage: Lineage = field(default_factory=Lineage)

    @classmethod
    def from_json(cls, facts: Any) -> "Published":
        files = {str(file): [*map(int, row[:3]), row[3]] for file, row in facts["files"].items()}
        known, made = facts.get("lineage", {}), facts.get("made")
        lineage = Lineage(str(known.get("family", "")), str(known.get("whole_of", "")), dict(known.get("replaces", {})))
        sizes = int(facts["size"]), float(facts["seconds"])
        damage = str(facts.get("damage") or "")
        return cls(str(facts["about"]), *sizes, str(facts["folder"]), files, damage, made and float(made), lineage)

    def entry(self, name: str) -> Entry:
        return Entry(name, self.about, self.size, self.seconds, self.made, self.folder, self.lineage)
