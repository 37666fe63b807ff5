"""What the cache knows of a copy."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speedtune.cache.manifest import Manifest, Payload, no_payload

ABOUT = "about.json"
"""The file beside a local copy that holds its `Published`."""

Send = Callable[[Collection[str]], None]
"""For a copy in a bucket: moves the files written so far there, but for those of these names."""


@dataclass(frozen=True)
class Lineage:
    """How a copy stands to others."""

    family: str = ""
    """Equal for copies of data from one place, in one format and layout, after the same steps."""
    whole_of: str = ""
    """The path of the data, if the copy was made of all of it."""
    replaces: dict[str, str] = field(default_factory=dict)
    """The copies that it makes needless: their tokens by their names."""


@dataclass(frozen=True)
class Entry:
    name: str
    about: str
    size: int
    seconds: float = 0.0
    """What making it took."""
    made: float | None = None
    """When, by `time.time`."""
    token: str = ""
    lineage: Lineage = field(default_factory=Lineage)


@dataclass(frozen=True)
class Writer:
    """How a copy is made."""

    write: Callable[[Path, Send], None]
    """It is given an empty folder or, if `resumable`, the one that an interrupted call left."""
    about: str
    expected_bytes: int
    resumable: bool = False
    payload: Payload = no_payload
    read_back: Callable[[Any], None] = lambda folder: None
    """Raises `DamagedCopy` unless the finished folder holds what was written."""
    lineage: Callable[[], Lineage] = Lineage


@dataclass(frozen=True)
class Published:
    """As it is stored beside the copy."""

    about: str
    size: int
    seconds: float
    folder: str
    """Differs each time that the copy is made. In a bucket it says where that lies."""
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
