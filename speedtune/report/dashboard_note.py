"""A finished study's note and plots, which optuna-dashboard shows."""

import json
import re
from dataclasses import dataclass
from html import escape

import optuna
import optuna_dashboard

from speedtune.report.charts import Charts, Figure
from speedtune.report.comparison import comparison_sections
from speedtune.report.grid_results import by_run, cells_of
from speedtune.report.summary import STAND_IN, Section, as_text, sections
from speedtune.search.history import History
from speedtune.search.study_log import quiet_optuna
from speedtune.store.database import Store
from speedtune.system.log import printable


@dataclass
class _Plot:
    """A minimal figure for the dashboard, used because Plotly's own class is slow to import."""

    figure: Figure

    def to_json(self) -> str:
        return json.dumps(self.figure)


def annotate(store: Store, history: History) -> None:
    charts = Charts(cell.library for cell in cells_of(history.entries))
    with quiet_optuna(), store.studies(create=False) as storage:
        study = optuna.load_study(study_name=history.name, storage=storage)
        optuna_dashboard.save_note(study, _note(history))
        for number, (run, entries) in enumerate(by_run(history).items()):
            if cells := cells_of(entries):
                figure = charts.libraries(cells)
                del figure["layout"]["height"]  # The chart fills the dashboard's card.
                figure["layout"]["title"]["text"] += f" ({escape(run)})" if run else ""
                optuna_dashboard.save_plotly_graph_object(study, _Plot(figure), graph_object_id=f"libraries-{number}")


def _note(history: History) -> str:
    if history.record is None:
        return f"## Comparison\n\n{_fenced(as_text(comparison_sections(history)), 'text')}"
    record, (*rest, usage) = history.record, sections(history.record)
    shown = as_text([each for each in rest if each.rows and each.title in ("", "Verdict")])
    heading = "The confirmed winner" if record.confirmed else "The winner, unconfirmed for lack of time"
    return (
        f"## {heading}\n\n{_fenced(printable(str(record.winner.config)), 'text')}\n\n"
        f"The best trial is partly the luckiest, and may be another. {STAND_IN if record.stand_in else ''}\n\n"
        f"{usage.title}\n\n{_fenced(as_text([Section(lines=usage.lines)]), 'python')}\n\n{_fenced(shown, 'text')}"
    )


def _fenced(text: str, language: str) -> str:
    """Put text in a code fence longer than any run of backticks in it, so that no path can escape into Markdown."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
