"""Hugging Face datasets decodes through Pillow and torchcodec, and only regroups a transform's result into rows."""

from typing import Any

from speedtune.fastpath.escape import PASS_ON
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.scope import Scope

PASS_ON.update(("datasets.arrow_dataset", name) for name in ("__getitems__", "__getitem__", "_getitem"))
PASS_ON.update(("datasets.formatting.formatting", name) for name in ("format_batch", "format_row", "format_table"))


def _decode(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
    """A table's bytes will come again, so they are cached at first sight, as a file's are."""
    with scope.decoding(is_lasting=True):
        return _DECODE.original(*arguments, **keywords)


_DECODE = Patch("datasets:Image.decode_example", _decode, None, has_effects=True)
PATCHES = [_DECODE]
