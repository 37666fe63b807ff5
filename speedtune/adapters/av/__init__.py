"""Serve PyAV's seeks, frames and conversions from the call cache."""

import io
import sys
from functools import cache
from pkgutil import resolve_name
from typing import Any

from speedtune.adapters.av.containers import SITE, Container
from speedtune.adapters.av.tape import Tape
from speedtune.fastpath.patches import CALLER_DEPTH, Patch
from speedtune.fastpath.scope import nearest_scope
from speedtune.video.footage import Source
from speedtune.video.stand_in import unwrapping

_TAKERS = {
    "video.stream.VideoStream": "encode",
    "codec.context.CodecContext": "encode encode_lazy",
    "video.reformatter.VideoReformatter": "reformat",
    "filter.graph.Graph": "add_buffer add_abuffer push vpush",
    "filter.context.FilterContext": "push",
    "container.output.OutputContainer": "add_stream add_stream_from_template",
}
"""These compiled methods test the true type of a frame or a stream."""


@cache
def _let_pyav_take_stand_ins() -> None:
    """Make PyAV's methods accept stand-ins from now on, since one can outlive its batch."""
    for path, names in _TAKERS.items():
        kind = resolve_name(f"av.{path}")
        for method in set(names.split()) & set(vars(kind)):
            setattr(kind, method, unwrapping(vars(kind)[method]))


def _open(scope: Any, file: Any, mode: Any = None, *, metadata_errors: Any = "strict") -> Any:
    """Any other argument, and a source that is not known, raise an error, so the library is called."""
    if not (scope := nearest_scope()) or mode not in (None, "r") or type(file) is bytes or not SITE.is_open(scope):
        return NotImplemented
    if "demux" in sys._getframe(CALLER_DEPTH).f_code.co_names:  # A packet would have the real stream.
        return NotImplemented
    source, options = Source(file), {"metadata_errors": metadata_errors}
    _let_pyav_take_stand_ins()
    name = str(getattr(file, "name", "<none>") if isinstance(file, io.IOBase) else file)
    return Container(Tape(source, _OPEN.original, options), name)


_OPEN = Patch("av:open", _open, None, always=True)
PATCHES = [_OPEN]
