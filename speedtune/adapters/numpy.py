"""Cache NumPy's reads of compressed `.npz` members and of text tables."""

import io
import os
import zipfile
from typing import Any

import numpy as np

from speedtune.fastpath.cached_calls import Site, cached_call
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import MOST_BYTES, is_settled
from speedtune.fastpath.values import Content, file_content

_LOCAL_HEADER = 30
_UNPACKING, _PARSING = Site("npz"), Site("loadtxt")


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
    return cached_call(scope, _UNPACKING, lambda: (settings, content()), lambda: _NPZ.original(self, key))


def _parse(scope: Scope, file: Any, **settings: Any) -> Any:
    """Cache the parser that `loadtxt` calls. `loadtxt` opens a path itself, and passes the file with `filelike` set."""
    if not settings["filelike"] or type(file) is not io.TextIOWrapper or type(file.buffer) is not io.BufferedReader:
        return NotImplemented
    if settings["max_rows"] != -1 or file.tell():
        return NotImplemented

    def inputs() -> Any:
        return np.__version__, file.encoding, settings, file_content(file.name)

    try:
        return cached_call(scope, _PARSING, inputs, lambda: _PARSE.original(file, **settings))
    finally:
        file.seek(0)  # After an error, the fallback to NumPy reads the file again.


_NPZ = Patch("numpy:lib.npyio.NpzFile.__getitem__", _member, None)
_PARSE = Patch(f"{np.loadtxt.__globals__['__name__']}:_load_from_filelike", _parse, None)
PATCHES = [_NPZ, _PARSE]
