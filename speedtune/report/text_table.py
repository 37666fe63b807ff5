from collections.abc import Sequence

from speedtune.system.log import printable


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), indent: str = "  ") -> list[str]:
    """Format rows as lines of text with aligned columns. The columns in `right` hold numbers, and align right."""
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        indent
        + "  ".join(
            (cell.rjust if place in right else cell.ljust)(widths[place]) for place, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
