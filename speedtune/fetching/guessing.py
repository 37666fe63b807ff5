"""Guess which files a dataset will open for an index, from the lists that it holds. None of the user's code runs.

A wrong guess costs only a read. Nothing is kept for a row, so a dataset's length does not matter.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PosixPath
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

_LISTS, _TEXTS = (list, tuple, np.ndarray), (str, np.str_, PosixPath)
_MOST_FIELDS, _MOST_RULES, _WITNESSES = 16, 4, 3


class Rule(NamedTuple):
    """A path is one field of a row of a list, between a prefix and a suffix."""

    name: str
    field: Any
    prefix: str
    suffix: str


def _attributes(value: Any) -> dict[str, Any]:
    with suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
    return {}


def _innermost(dataset: Any, indices: Sequence[int]) -> tuple[dict[str, Any], Sequence[int]]:
    """Return the attributes of the dataset inside any subsets, and the indices into it."""
    while type(dataset) is Subset and type(dataset.indices) in (*_LISTS, range):
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return _attributes(dataset), indices


def _is_table(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("pandas"), "DataFrame", None)


def _text(rows: Any, index: int, field: Any) -> str | None:
    with suppress(LookupError, TypeError):
        if _is_table(rows):
            value = rows.iat[index, field]
        elif type(rows) in _LISTS:
            value = rows[index]
            value = value[field] if field is not None and type(value) in (list, tuple, dict) else value
        else:
            return None
        return str(value) if type(value) in _TEXTS else None
    return None


def _fields(rows: Any) -> Iterator[Any]:
    if _is_table(rows):
        yield from range(rows.shape[1])
    elif type(rows) in _LISTS and getattr(rows, "ndim", 1) == 1 and len(rows):
        row = rows[0]
        yield from list(row) if type(row) is dict else range(len(row)) if type(row) in (list, tuple) else [None]


class Guesser:
    """The rules by which one dataset has named its files so far."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.rules = dataset, list[Rule]()

    def rows(self) -> int:
        """Return about how many samples the dataset has, or 0. Its `__len__` is the user's code."""
        lists = _attributes(self._dataset).values()
        return max((len(each) for each in lists if type(each) in (list, range) or _is_table(each)), default=0)

    def learn(self, indices: Sequence[int], opened: Sequence[str]) -> None:
        """Find the rules that explain the files that were opened for these indices."""
        self.rules = []
        with suppress(IndexError):
            attributes, indices = _innermost(self._dataset, indices[:_WITNESSES])
            for name, rows in attributes.items():
                for field in islice(_fields(rows), _MOST_FIELDS):
                    texts = [_text(rows, index, field) for index in indices]
                    ways = [{path.rpartition(text)[::2] for path in opened if text and text in path} for text in texts]
                    self.rules += [Rule(name, field, *way) for way in sorted(set.intersection(*ways))]
        del self.rules[_MOST_RULES:]

    def paths(self, indices: Sequence[int]) -> list[str]:
        with suppress(IndexError):
            attributes, indices = _innermost(self._dataset, indices)
            texts = ((rule, _text(attributes.get(rule.name), i, rule.field)) for i in indices for rule in self.rules)
            return list(dict.fromkeys(rule.prefix + text + rule.suffix for rule, text in texts if text))
        return []
