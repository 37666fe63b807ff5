"""The charts of the report and the dashboard, as Plotly's plain JSON."""

import math
import zlib
from collections.abc import Iterable, Sequence
from html import escape
from itertools import accumulate
from statistics import fmean
from typing import Any

from speedtune.measure.stage_time import StageTime
from speedtune.report.breakdown_rows import show_time
from speedtune.report.grid_results import PLAIN, Cell, by_library
from speedtune.search.history import StoredTrial
from speedtune.store.record import Record
from speedtune.system.units import show_rate

Figure = dict[str, Any]

_PALETTE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#7b3fa0",
    "#8c6d31",
    "#b5bd22",
    "#17415f",
)
_GRAY, _GRID = "#6b7280", "#e5e7eb"
_RATE = "samples/s"
_MOST_STAGES = 8


class Charts:
    """The charts that compare a study's trials. Each library has the same colour in all of them."""

    def __init__(self, libraries: Iterable[str]) -> None:
        names = sorted(set(libraries) - {PLAIN})
        self._colours = {name: _PALETTE[place % len(_PALETTE)] for place, name in enumerate(names)} | {PLAIN: _GRAY}

    def libraries(self, cells: Sequence[Cell]) -> Figure:
        groups = dict(reversed(by_library(cells).items()))
        best = [group[0] for group in groups.values()]
        places = {name: place for place, name in enumerate(groups)}
        bars = {
            "error_x": {
                "visible": any(len(cell.rates) > 1 for cell in best),
                "array": [max(cell.rates) - cell.rate for cell in best],
                "arrayminus": [cell.rate - min(cell.rates) for cell in best],
                "color": "#111827",
                "thickness": 1,
            },
            **_hover(best),
        }
        dots = {
            "x": [cell.rate for cell in cells],
            "y": [places[cell.library] + _jitter(cell) for cell in cells],
            "marker": {"color": [self._colours[cell.library] for cell in cells], "size": 7},
            **_hover(cells),
        }
        is_searched = all(len(cell.rates) == 1 for cell in cells)
        title = "Libraries: the best setting as a bar, every setting as a dot" + " (single trials)" * is_searched
        rates = {name: group[0].rate for name, group in groups.items()}
        return _bars_and_dots(title, rates, [self._colours[name] for name in groups], bars, dots)

    def against(self, cells: Sequence[Cell], parameter: str, title: str) -> Figure:
        values = sorted({getattr(cell.config, parameter) for cell in cells})
        lines = []
        for name, group in by_library(cells).items():
            best = {getattr(cell.config, parameter): cell for cell in reversed(group)}
            shown = [best[value] for value in sorted(best)]
            places = [values.index(value) for value in sorted(best)]
            lines.append(self._trace(name, "lines+markers", places, shown))
        ticks = {"tickvals": list(range(len(values))), "ticktext": list(map(str, values)), "zeroline": False}
        return _figure(
            f"The best rate by {title}", lines, {"title": {"text": title, "standoff": 6}, **ticks}, _rates(cells)
        )

    def memory(self, cells: Sequence[Cell]) -> Figure:
        dots = [
            self._trace(name, "markers", [cell.memory_mb for cell in group], group)
            for name, group in by_library(cells).items()
        ]
        return _figure("Speed against memory", dots, _axis("peak memory of the process tree, MB"), _rates(cells))

    def progress(self, entries: Sequence[StoredTrial], record: Record | None) -> Figure:
        numbers = list(range(1, len(entries) + 1))
        so_far = [rate or None for rate in accumulate((entry.trial.rate or 0.0 for entry in entries), max)]
        line = {"shape": "hv", "color": "#111827", "width": 1}
        traces: list[Figure] = [{"mode": "lines", "x": numbers, "y": so_far, "name": "best so far", "line": line}]
        cells = {
            number: Cell(entry.trial.config, [entry.trial.rate])
            for number, entry in zip(numbers, entries, strict=True)
            if entry.trial.rate
        }
        for name in by_library(cells.values()):
            own = {number: cell for number, cell in cells.items() if cell.library == name}
            traces.append(self._trace(name, "markers", list(own), list(own.values())) | {"showlegend": False})
        if record:
            ends = {"x": [1, len(entries)], "y": [record.winner.rate] * 2}
            traces.append({"mode": "lines", **ends, "name": "winner in the finals", "line": line | {"dash": "dot"}})
        return _figure("The search's progress", traces, _axis("trial"), _rates(list(cells.values())))

    def _trace(self, name: str, mode: str, places: Sequence[float], cells: Sequence[Cell]) -> Figure:
        style = {"marker": {"color": self._colours[name], "size": 7}, "line": {"color": self._colours[name]}}
        rates = [cell.rate for cell in cells]
        return {
            "type": "scatter",
            "mode": mode,
            "name": escape(name),
            "x": places,
            "y": rates,
            **style,
            **_hover(cells),
        }


def finals(record: Record) -> Figure:
    """Chart the rounds of the finals, which are the measurements that the summary quotes."""
    scores = {"baseline": record.baseline} if record.baseline and record.baseline.config != record.winner.config else {}
    rates = {name: score.rates for name, score in (scores | {"winner": record.winner}).items()}
    rates = ({"the step alone": record.ceiling} if record.ceiling else {}) | rates
    means = {name: fmean(own) for name, own in rates.items()}
    colours = [_PALETTE[0] if name == "winner" else _GRAY for name in rates]
    dots = {
        "x": [rate for own in rates.values() for rate in own],
        "y": [place for place, own in enumerate(rates.values()) for _ in own],
        "marker": {"color": "#111827", "size": 6},
        "hoverinfo": "x",
    }
    title = "The finals: the mean as a bar, each round as a dot"
    return _bars_and_dots(title, means, colours, {"hoverinfo": "x"}, dots)


def _bars_and_dots(title: str, rates: dict[str, float], colours: list[str], bars: Figure, dots: Figure) -> Figure:
    """Chart named rates as horizontal bars, with dots over them. `bars` and `dots` add to those two traces."""
    places, marker = list(range(len(rates))), {"color": colours, "opacity": 0.35}
    bars = {"type": "bar", "orientation": "h", "y": places, "x": list(rates.values()), "marker": marker, **bars}
    labels = [f"{escape(name)}  <b>{show_rate(rate)}</b> " for name, rate in rates.items()]
    names = {"tickvals": places, "ticktext": labels, "showgrid": False, "zeroline": False}
    figure = _figure(title, [bars, {"type": "scatter", "mode": "markers", **dots}], _axis(_RATE), names)
    figure["layout"] |= {"showlegend": False, "height": 130 + 36 * len(rates)}
    return figure


def stages(side: str, times: Sequence[StageTime]) -> Figure:
    shown = times[:_MOST_STAGES][::-1]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(shown))),
        "x": [1000 * each["seconds"] for each in shown],
        "marker": {"color": [_PALETTE[2 if each["fixed"] else 1] for each in shown]},
        "hovertext": [f"{escape(each['name'])}<br>{show_time(each['seconds'])}" for each in shown],
        "hoverinfo": "text",
    }
    labels = [f"{escape(each['name'][:32])}{' (fixed)' * each['fixed']} " for each in shown]
    names = {"tickvals": bars["y"], "ticktext": labels, "showgrid": False, "zeroline": False}
    names["range"] = [len(shown) - _MOST_STAGES - 0.5, len(shown) - 0.5]  # A lone bar must be no thicker.
    figure = _figure(f"A sample with the {side}", [bars], _axis("ms on one core"), names)
    figure["layout"]["height"] = 300
    return figure


def over_time(title: str, unit: str, ends: Sequence[float], values: Sequence[float], is_fast: Sequence[bool]) -> Figure:
    """Chart a run's stretches, which end at these seconds, coloured by the setting that most of each had."""
    widths = [end - start for start, end in zip([0.0, *ends], ends, strict=False)]
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": [end - width / 2 for end, width in zip(ends, widths, strict=True)],
            "y": [value if each == side else None for value, each in zip(values, is_fast, strict=True)],
            "width": widths,
            "marker": {"color": colour, "line": {"width": 0}},
        }
        for name, side, colour in (("the fast path", True, _PALETTE[0]), ("the library's own calls", False, _GRAY))
    ]
    figure = _figure(title, traces, _axis("seconds in this loader's epochs"), _axis(unit))
    figure["layout"] |= {"barmode": "overlay", "height": 300, "legend": {"orientation": "h", "y": -0.3}}
    return figure


def _jitter(cell: Cell) -> float:
    return (zlib.crc32(str(cell.config).encode()) % 101 - 50) / 200


def _hover(cells: Sequence[Cell]) -> Figure:
    texts = [f"{escape(str(cell.config))}<br>{show_rate(cell.rate)} {_RATE}" for cell in cells]
    return {"hovertext": texts, "hoverinfo": "text"}


def _axis(title: str) -> Figure:
    return {"title": {"text": title, "standoff": 6}, "rangemode": "tozero"}


def _rates(cells: Sequence[Cell]) -> Figure:
    """Return the axis for rates, on a log scale if a linear one would flatten the slow libraries."""
    rates = [cell.rate for cell in cells]
    if max(rates) < 10 * min(rates):
        return _axis(_RATE)
    powers = range(math.floor(math.log10(min(rates))), math.ceil(math.log10(max(rates))) + 1)
    ticks = [step * 10.0**power for power in powers for step in (1, 2, 5)]
    return {"title": {"text": f"{_RATE} (log scale)"}, "type": "log", "tickvals": ticks, "tickformat": "~s"}


def _figure(title: str, traces: list[Figure], across: Figure, up: Figure) -> Figure:
    shared = {"automargin": True, "gridcolor": _GRID, "zerolinecolor": _GRID}
    layout = {
        "title": {"text": title, "x": 0.01, "font": {"size": 15}},
        "xaxis": shared | across,
        "yaxis": shared | up,
        "height": 380,
        "margin": {"l": 10, "r": 10, "t": 45, "b": 10},
        "legend": {"orientation": "h", "y": -0.22},
        "font": {"family": "system-ui, sans-serif"},
    }
    return {"data": traces, "layout": layout}
