"""What a stored result applies to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from speedtune.identity.keys import key_of


@dataclass(frozen=True)
class Workload:
    """A job and a kind of machine, as plain data with no path, file time, weight or host name in it."""

    data: dict[str, Any]
    machine: dict[str, Any]
    transform: list[str]
    model: str | None
    step_time: float | None
    device: str
    ranks: int = 1
    """This counts the ranks on one node."""

    @property
    def key(self) -> str:
        return key_of(self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Return the form in which the workload is stored, and from which its key is made."""
        job = {"data": self.data, "transform": self.transform, "model": self.model, "step_time": self.step_time}
        return job | {"machine": self.machine, "device": self.device, "ranks": self.ranks}

    def has(self, wanted: Mapping[str, Any]) -> bool:
        """Return whether the workload has the `wanted` values. Fields that are left out match anything."""
        return all(getattr(self, name) == value for name, value in wanted.items())


@dataclass(frozen=True)
class Likeness:
    """The facts that tell whether a result with another key applies or nearly applies, and how it differs."""

    essentials: dict[str, Any] = field(default_factory=dict)
    """The essentials are the workload's fingerprint fields, without what cannot affect speed."""
    code: str = ""
    """This fingerprint covers the classes of an opaque dataset."""
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
