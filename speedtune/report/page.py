"""Render a study as one self-contained HTML file."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import plotly.io
import plotly.offline

from speedtune.report.charts import Charts, Figure, finals, stages
from speedtune.report.comparison import comparison_sections, grid_section
from speedtune.report.grid_results import by_run, cells_of
from speedtune.report.html import section_html, text_html
from speedtune.report.of_a_run import call_sections, timeline_charts
from speedtune.report.summary import STAND_IN, Section, sections
from speedtune.search.history import History

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #111827; background: #fff; max-width: 1120px; margin: 24px auto;
       padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 0 12px }
table { border-collapse: collapse }
td:first-child { color: #4b5563; min-width: 84px }
pre { background: #f3f4f6; padding: 10px 12px; border-radius: 6px }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 440px), 1fr)); gap: 8px 24px;
          margin: 16px 0 }
.charts > * { min-width: 0 }
.charts:not(.pair) > :first-child { grid-column: 1 / -1 }
"""


def page(history: History | None, run: dict[str, Any] | None = None) -> str:
    """Render a study, the record of a run, or both."""
    numbers, parts = count(), []
    for loader in run["loaders"] if run else ():
        charts = "".join(f"<div>{_chart(figure, next(numbers))}</div>" for figure in timeline_charts(loader))
        parts += [section_html(Section(loader["title"], loader["rows"])), f'<div class="charts pair">{charts}</div>']
        parts += map(section_html, call_sections(loader))
    if history:
        parts += ["<h1>The search in this run</h1>"] * bool(run) + _study(history, numbers)
    title = text_html(f"A run of {run['script']}" if run else history.name if history else "")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>speedtune: {title}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>'
        f"<script>{plotly.offline.get_plotlyjs()}</script></head>\n"
        f"<body><h1>{title}</h1>{''.join(parts)}</body></html>\n"
    )


def _study(history: History, numbers: Iterator[int]) -> list[str]:
    charts = Charts(cell.library for cell in cells_of(history.entries))

    def drawn(run: str) -> str:
        entries = by_run(history).get(run, [])
        if not (cells := cells_of(entries)):
            return ""
        figures = [
            charts.libraries(cells),
            charts.against(cells, "num_workers", "workers"),
            charts.against(cells, "batch_size", "batch size"),
            charts.memory(cells),
            *([] if history.is_comparison else [charts.progress(entries, history.record)]),
        ]
        return grid(figures)

    def grid(figures: list[Figure]) -> str:
        return f'<div class="charts">{"".join(_chart(figure, next(numbers)) for figure in figures)}</div>'

    if history.is_comparison:
        runs = {grid_section(run, []).title: run for run in by_run(history)}
        body = [section_html(each) + drawn(runs.get(each.title, "")) for each in comparison_sections(history)]
    else:
        parts = sections(history.record) if history.record else _unfinished(history)
        ahead = next((place + 1 for place, each in enumerate(parts) if each.title == "Verdict"), len(parts))
        record, result = history.record, ""
        if record:
            result = grid([finals(record), *(stages(side, times) for side, times in record.stages.items() if times)])
        body = [*map(section_html, parts[:ahead]), result, drawn(""), *map(section_html, parts[ahead:])]
    return [*map(section_html, _state(history)), *body, *map(section_html, _without_a_rate(history))]


def _chart(figure: Figure, number: int) -> str:
    options = {"displayModeBar": False, "responsive": True}
    return plotly.io.to_html(
        figure, options, include_plotlyjs=False, full_html=False, validate=False, div_id=f"chart-{number}"
    )


def _state(history: History) -> list[Section]:
    if not history.is_finished:
        return [
            Section(lines=["This study has not finished, so nothing here is confirmed. The same command resumes it."])
        ]
    return (
        []
        if history.entries
        else [Section(lines=["This study's trials have been deleted, so their charts are missing."])]
    )


def _unfinished(history: History) -> list[Section]:
    facts = history.facts
    marked = [Section(lines=[STAND_IN, facts["stand_in"]])] if facts.get("stand_in") else []
    return [*marked, Section(rows=[("Data", facts["dataset"]), ("Pipeline", facts["pipeline"])])]


def _without_a_rate(history: History) -> list[Section]:
    failed = Counter(
        (str(each.trial.config), each.trial.reason or "") for each in history.entries if not each.trial.rate
    )
    return [Section("Trials that gave no rate", list(failed))] if failed else []
