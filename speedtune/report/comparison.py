"""Format the results of `speedtune compare` as tables or JSON."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from speedtune.config import as_dict
from speedtune.report.grid_results import Cell, by_library, by_run, cells_of
from speedtune.report.summary import STAND_IN, Section
from speedtune.search.history import History
from speedtune.system.units import show_bytes, show_rate


def comparison_sections(history: History) -> list[Section]:
    facts = history.facts
    about = [("Data", facts["dataset"]), ("Pipeline", facts["pipeline"]), *facts["comparison"], ("Study", history.name)]
    formats = [
        (each["name"], show_bytes(each["bytes"]), show_rate(each["samples"] / each["seconds"]))
        for each in facts.get("formats", ())
    ]
    every = [
        Section(lines=[STAND_IN, facts["stand_in"]] if facts.get("stand_in") else []),
        Section(rows=about),
        *(grid_section(run, cells_of(entries)) for run, entries in by_run(history).items()),
        Section("Formats", [("", "size", "samples/s written"), *formats] if formats else [], right=[1, 2]),
        Section("Left out", list(history.left_out.items())),
    ]
    return [section for section in every if section.rows or section.lines]


def grid_section(run: str, cells: Sequence[Cell]) -> Section:
    sizes = sorted({cell.config.batch_size for cell in cells})
    rows = [("", "workers", *(f"batch {size}" for size in sizes))] if cells else []
    for library, group in by_library(cells).items():
        lines: dict[tuple[Any, ...], dict[int, Cell]] = {}
        for cell in group:
            config = cell.config
            stored = ", ".join([str(config.layout), *map(str, filter(None, [config.options.get("store")]))])
            lines.setdefault((stored, config.num_workers, config.prefetch), {})[config.batch_size] = cell
        depths = len({prefetch for _, workers, prefetch in lines if workers})
        for (layout, workers, prefetch), line in sorted(lines.items()):
            count = f"{workers}, prefetch {prefetch}" if workers and depths > 1 else str(workers)
            rows.append((f"{library} ({layout})", count, *(_figure(line.get(size)) for size in sizes)))
    return Section(
        f"{run.capitalize()} (samples/s, ± half the range of the repeats)", rows, right=range(1, 2 + len(sizes))
    )


def _figure(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    spread = f" ±{(max(cell.rates) - min(cell.rates)) / 2 / cell.rate:3.0%}" if len(cell.rates) > 1 else ""
    return show_rate(cell.rate) + spread


def comparison_json(history: History) -> dict[str, Any]:
    rows = [
        {"run": run, **as_dict(cell.config), "samples_per_second": cell.rate, "repeats": cell.rates}
        | {"first_batch_seconds": median(cell.first_batches)}
        for run, entries in by_run(history).items()
        for cell in cells_of(entries)
    ]
    return {
        "study": history.name,
        "dataset": history.facts["dataset"],
        "stand_in": bool(history.facts.get("stand_in")),
        "rows": rows,
        "formats": history.facts.get("formats", []),
        "left_out": history.left_out,
    }
