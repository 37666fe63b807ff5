"""The fields of some samples apart from their image, held as one block of bytes."""

from collections.abc import Sequence

import numpy as np

from speedtune.samples.records import unpack
from speedtune.samples.schema import Columns, Field, Schema
from speedtune.samples.tree import Path, Tree, paths


class OtherFields:
    def __init__(self, tree: Tree | None, image: Path, records: Sequence[bytes]) -> None:
        """Each record is a packed list of one sample's other leaves."""
        self.schema = Schema(tree, tuple(Field(path, "image" if path == image else "tree") for path in paths(tree)))
        self._block, self._bounds = b"".join(records), np.cumsum([0, *map(len, records)])

    def record(self, row: int) -> bytes:
        return self._block[self._bounds[row] : self._bounds[row + 1]]

    def columns(self, rows: np.ndarray) -> Columns:
        others = [field for field in self.schema.fields if field is not self.schema.image]
        return dict(zip(others, zip(*(unpack(self.record(row)) for row in rows.tolist()), strict=True), strict=True))
