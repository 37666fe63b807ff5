"""A result as a piece of HTML, for notebooks. It sets no colours, so it suits any theme."""

from html import escape

from speedtune.report.summary import Section, sections
from speedtune.store.record import Record
from speedtune.system.log import printable

_UNBROKEN = 24
_CELL = "padding:1px 12px 1px 0;vertical-align:top;white-space:pre-wrap"


def as_html(record: Record) -> str:
    # The class names keep MathJax from reading a dollar sign in a path as the start of a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(section_html, sections(record)))}</div>'


def text_html(text: str) -> str:
    return escape(printable(text))


def section_html(section: Section) -> str:
    parts = [f'<p style="margin:0"><b>{text_html(section.title)}</b></p>'] if section.title else []
    rows = [
        "".join(
            f'<td style="{_CELL};text-align:{"right" if place in section.right else "left"}'
            f'{";white-space:pre" * (len(cell) < _UNBROKEN)}">{text_html(cell)}</td>'
            for place, cell in enumerate(row)
        )
        for row in section.rows
    ]
    if rows:
        parts.append(f'<table style="margin:0;table-layout:auto"><tr>{"</tr><tr>".join(rows)}</tr></table>')
    if section.lines:
        tag = "pre" if section.is_code else "p"
        parts.append(f'<{tag} style="margin:0;white-space:pre-wrap">{text_html(chr(10).join(section.lines))}</{tag}>')
    return f'<div style="margin-bottom:12px">{"".join(parts)}</div>'
