"""Take rows and their labelled fields out of a `DataFrame` without the work that pandas repeats for every row."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.dtypes.cast import find_common_type
from pandas.core.internals import blocks, managers

from speedtune.fastpath.cached_calls import checked
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.values import DESCRIBERS, Description
from speedtune.regions.inputs import CONTAINERS

_MOST_LOOKUPS = 64
_lookups: dict[tuple[Any, ...], tuple[Any, np.ndarray]] = {}
"""The positions of a list of labels in an index are found once for each batch."""


def _describe(description: Description, series: Any) -> Any:
    if type(series.dtype).__module__ != "numpy.dtypes" or series.attrs:
        raise Unknown
    values = series.to_numpy()
    labels = series.index.tolist(), str(series.index.dtype), series.index.name, series.name
    return description.of((values.tolist() if values.dtype == object else values, labels))


def _series(values: np.ndarray, index: Any, name: Any) -> Any:
    block = blocks.NumpyBlock(values, managers.BlockPlacement(slice(0, len(values))), 1)
    series = pd.Series._from_mgr(managers.SingleBlockManager(block, index), None)
    vars(series)["_name"] = name
    return series


@lru_cache(64)
def _numeric_type(dtypes: tuple[Any, ...]) -> Any:
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)
    return find_common_type(list(dtypes)) if is_numeric else None


def _row(scope: Scope, self: Any, i: Any, axis: Any) -> Any:
    """Build a row of numbers from columns of several types. pandas does that one value at a time."""
    parts = self._mgr.blocks
    if axis != 0 or len(parts) < 2 or not _is_bare(self, pd.DataFrame):
        return NotImplemented
    if (dtype := _numeric_type(tuple([part.values.dtype for part in parts]))) is None:
        return NotImplemented
    columns, index = self._mgr.axes
    values = np.empty(len(columns), dtype)
    for part in parts:
        values[part.mgr_locs.indexer] = part.values[:, i]
    row = _series(values, columns, index[i])
    if "_is_copy" in vars(row):  # Before pandas 3, this makes an assignment to the row warn.
        row._set_is_copy(self)
    return checked(scope, "pandas", row, lambda: _ROW.original(self, i, axis))


def _is_bare(holder: Any, kind: Any) -> bool:
    return type(holder) is kind and not holder._attrs and holder._flags.allows_duplicate_labels


def _positions(scope: Scope, index: Any, key: Any, axis_name: str) -> tuple[Any, np.ndarray] | None:
    """Return the index of a selection by a list of strings, and its positions. A selection of all is left to pandas."""
    if type(key) is not list or type(index) is not pd.Index or index._id is None or set(map(type, key)) != {str}:
        return None
    if (found := _lookups.get(known := (index._id, index._name, *key))) is None:
        if len(_lookups) >= _MOST_LOOKUPS:
            _lookups.clear()
        scope.settlers["pandas"] = lambda scope: _lookups.clear()
        found = _lookups[known] = _FIND.original(index, key, axis_name)
    return found if len(found[1]) == len(key) < len(index) else None


def _copy(index: Any) -> Any:
    return index._simple_new(index._values.copy(), index._name)


def _find(scope: Scope, self: Any, key: Any, axis_name: Any) -> Any:
    found = _positions(scope, self, key, axis_name)
    return (_copy(found[0]), found[1].copy()) if found else NotImplemented


def _select(scope: Scope, self: Any, key: Any) -> Any:
    if type(key) is not list or not _is_bare(self, pd.Series) or type(values := self._values) is not np.ndarray:
        return NotImplemented
    if values.dtype.kind not in "biufO" or not (found := _positions(scope, self._mgr.axes[0], key, "index")):
        return NotImplemented
    selected = _series(values.take(found[1]), _copy(found[0]), self._name)
    return checked(scope, "pandas", selected, lambda: _SELECT.original(self, key))


DESCRIBERS[pd.Series] = _describe
CONTAINERS.update(
    {pd.Series, pd.DataFrame, *(type(getattr(pd.DataFrame(), name)) for name in ("at", "iat", "iloc", "loc"))}
)
_ROW = Patch("pandas:DataFrame._ixs", _row, "pandas")
_FIND = Patch("pandas:Index._get_indexer_strict", _find, "pandas")
_SELECT = Patch("pandas:Series.__getitem__", _select, "pandas")
PATCHES = [_ROW, _FIND, _SELECT]
