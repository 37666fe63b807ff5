"""Allow lazy tensors through Hugging Face datasets, which only regroups a `with_transform` result into rows."""

from speedtune.fastpath.escape import PASS_ON
from speedtune.fastpath.patches import Patch

PASS_ON.update(("datasets.arrow_dataset", name) for name in ("__getitems__", "__getitem__", "_getitem"))
PASS_ON.update(("datasets.formatting.formatting", name) for name in ("format_batch", "format_row", "format_table"))

PATCHES: list[Patch] = []
