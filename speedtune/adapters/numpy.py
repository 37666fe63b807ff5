"""NumPy: compressed members of `.npz` files, and tables of text."""

import io
import os
import zipfile
from typing import Any

import numpy as np

from speedtune.fastpath.patches import Patch
from speedtune.fastpath.readers import MOST_BYTES, Content, cached_read, file_content, is_plain, is_settled
from speedtune.fastpath.scope import Scope

_LOCAL_HEADER = 30


def _member(scope: Scope, self: Any, key: Any) -> Any:
    file, names = self.zip.fp, self.zip.NameToInfo
    member = names.get(key) or names.get(f"{key}.npy") if type(key) is str else None
    if type(self) is not np.lib.npyio.NpzFile or member is None or member.compress_type == zipfile.ZIP_STORED:
        return NotImplemented
    if type(file) is not io.BufferedReader or member.compress_size > MOST_BYTES or self.allow_pickle:
        return NotImplemented

    def content() -> Content:
        lengths = os.pread(file.fileno(), 4, member.header_offset + _LOCAL_HEADER - 4)
        size = _LOCAL_HEADER + int.from_bytes(lengths[:2], "little") + int.from_bytes(lengths[2:], "little")
        data = os.pread(file.fileno(), size + member.compress_size, member.header_offset)
        return Content(data, is_settled(os.fstat(file.fileno())))

    settings = np.__version__, member.CRC, member.file_size, vars(self).get("max_header_size")
    result = cached_read(scope, "npz", settings, content, lambda: (_NPZ.original(self, key), 0))
    return result if result is NotImplemented else result[0]


def _loadtxt(
    scope: Scope,
    fname: Any,
    dtype: Any,
    comments: Any,
    delimiter: Any,
    converters: Any,
    skiprows: Any,
    usecols: Any,
    unpack: Any,
    ndmin: Any,
    encoding: Any,
    max_rows: Any,
    *,
    quotechar: Any,
    like: Any,
) -> Any:
    given = dtype, comments, delimiter, converters, skiprows, usecols, unpack, ndmin, encoding, max_rows
    if not is_plain((given, quotechar)) or converters is not None or max_rows is not None or like is not None:
        return NotImplemented

    def read() -> tuple[Any, int]:
        return _LOADTXT.original(fname, *given, quotechar=quotechar), 0

    settings = np.__version__, given, quotechar
    result = cached_read(scope, "loadtxt", settings, lambda: file_content(fname), read)
    return result if result is NotImplemented else result[0]


_NPZ = Patch("numpy:lib.npyio.NpzFile.__getitem__", _member, None)
_LOADTXT = Patch("numpy:loadtxt", _loadtxt, None)
PATCHES = [_NPZ, _LOADTXT]
