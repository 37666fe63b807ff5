"""Read the cells of a table of labels: CSV and TSV through pandas, JSON lines, or an image folder's Parquet file."""

import csv
import io
import json
import re
from typing import Any

from speedtune.errors import InputError, one_line
from speedtune.sources.data_files import DataFile, Place, files_at, has_ending
from speedtune.system.units import show_bytes

_SEPARATED = (".csv", ".tsv")
ENDINGS = (*_SEPARATED, ".jsonl", ".ndjson")
HEADER_FIRST = "Its first line must be the columns' names, with no title above it"
_MOST_BYTES = 2_000_000_000


def states_types(path: Place) -> bool:
    return not has_ending(path.name, _SEPARATED)


def read_cells(path: Place) -> tuple[list[str], list[list[Any]]]:
    """Return the column names and the non-empty rows. An empty cell is None."""
    if len(files := files_at(path, lambda name: has_ending(name, (*ENDINGS, ".parquet")), "table")) > 1:
        raise InputError(f"{path} names {len(files)} tables. Give one.")
    if files[0].size > _MOST_BYTES:
        raise InputError(f"{path} has over {show_bytes(_MOST_BYTES)}, the limit. Write shards or Parquet instead.")
    try:
        rows = _of_objects(files[0]) if states_types(path) else _separated(files[0])
    except ImportError:
        raise InputError(
            "Reading a table of labels needs pandas and pyarrow. Run: pip install pandas pyarrow"
        ) from None
    except InputError:
        raise
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except Exception as error:
        advice = f"{HEADER_FIRST}, and no row may have more cells"
        advice = "Each line must be one JSON object" if states_types(path) else advice
        raise InputError(f"Cannot read {path} as a table ({one_line(error)}). {advice}.") from None
    if len(rows := [row for row in rows if any(cell is not None for cell in row)]) < 2:
        raise InputError(f"There are no samples in {path}.")
    return [name or "" for name in rows[0]], rows[1:]


def _lines(file: DataFile) -> list[str]:
    with io.TextIOWrapper(file.open(), "utf-8-sig") as text:
        return list(text)


def _separated(file: DataFile) -> list[list[Any]]:
    import pandas

    text = re.sub(r"^sep=.\n", "", "".join(_lines(file))).lstrip("\n")  # Excel reads its separator from such a line.
    header = text.partition("\n")[0]
    separator = max(",\t;|", key=header.count) if re.search(r"[,\t;|]", header) or " " not in header.strip() else " "
    options: Any = {"engine": "python", "header": None, "dtype": str, "keep_default_na": False}
    try:
        frame = pandas.read_csv(io.StringIO(text), sep=separator, skipinitialspace=True, **options)
    except pandas.errors.ParserError:
        _check_quotes(file, text, separator)
        raise
    return [[cell.strip() or None if isinstance(cell, str) else None for cell in row] for row in frame.values.tolist()]


def _check_quotes(file: DataFile, text: str, separator: str) -> None:
    """Name the row of a stray quotation mark, which pandas does not."""
    rows = 0
    try:
        for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True):
            rows += any(row)
    except csv.Error:
        raise InputError(
            f"In {file}, row {rows}, a cell begins with a quotation mark and does not end with it. Put the whole cell "
            'in quotation marks, and write those inside it as "".'
        ) from None


def _of_objects(file: DataFile) -> list[list[Any]]:
    if has_ending(str(file), (".parquet",)):
        import pyarrow.parquet

        with file.open(seekable=True) as stream:
            objects = pyarrow.parquet.ParquetFile(stream).read(use_threads=False).to_pylist()
    else:
        objects = [_object(line, number) for number, line in enumerate(_lines(file), 1) if line.strip()]
    names = list(dict.fromkeys(name for each in objects for name in each))
    return [names, *([each.get(name) for name in names] for each in objects)]


def _object(line: str, number: int) -> dict[str, Any]:
    try:
        return {**json.loads(line)}
    except (ValueError, TypeError) as error:
        raise ValueError(f"line {number}: {error}") from None
