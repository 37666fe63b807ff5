"""What record.py measured, as it is kept in recordings/."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from speedtune.config import Config, as_dict

FOLDER = Path(__file__).parent / "recordings"


class Run(NamedTuple):
    config: Config
    round: int
    rate: float
    seconds: float
    """The whole trial's."""


@dataclass
class Recording:
    name: str
    cutoff: float
    settings: list[Config]
    baseline: Config
    probes: list[Config]
    runs: list[Run]
    """In the order of their measuring."""

    def rates(self, keep: Callable[[Run], bool] = lambda run: True) -> dict[Config, list[float]]:
        rates: dict[Config, list[float]] = {}
        for run in filter(keep, self.runs):
            rates.setdefault(run.config, []).append(run.rate)
        return rates

    def save(self, path: Path) -> None:
        place = {config: number for number, config in enumerate(self.settings)}
        content = {
            "cutoff": self.cutoff,
            "baseline": place[self.baseline],
            "probes": [place[config] for config in self.probes],
            "settings": list(map(as_dict, self.settings)),
            "runs": [
                [place[run.config], run.round, float(f"{run.rate:.4g}"), round(run.seconds, 2)] for run in self.runs
            ],
        }
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, name: str) -> "Recording":
        content = json.loads((FOLDER / f"{name}.json").read_text())
        settings = [Config(**each) for each in content["settings"]]
        probes = [settings[number] for number in content["probes"]]
        runs = [Run(settings[number], *rest) for number, *rest in content["runs"]]
        return cls(name, content["cutoff"], settings, settings[content["baseline"]], probes, runs)
