"""What a stored result applies to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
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
    """On one node."""

    @property
    def key(self) -> str:
        return key_of(self.to_json())

    def to_json(self) -> dict[str, Any]:
        """As it is stored, and as its key is made."""
        job = {"data": self.data, "transform": self.transform, "model": self.model, "step_time": self.step_time}
        return job | {"machine": self.machine, "device": self.device, "ranks": self.ranks}

    def differences(self, wanted: Mapping[str, Any]) -> list[str]:
        """How this differs from the given fields. Fields left out match anything."""
        return [line for name, value in wanted.items() for line in _compare(name, getattr(self, name), value)]


def _compare(name: str, stored: Any, wanted: Any) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for part in sorted(stored.keys() | wanted.keys()):
            yield from _compare(f"{name} {part.replace('_', ' ')}", stored.get(part), wanted.get(part))
    elif stored != wanted:
        yield f"{name}: {stored} there, {wanted} here"
