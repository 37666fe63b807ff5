"""Read samples in place from memory-mapped files."""

import numpy as np

from speedtune.batches.checksums import Checksums
from speedtune.system.mapping import install_sigbus_handler


class MappedSamples:
    """Samples in a mapped file. Each is verified once, before first use, and then its loader watches for changes."""

    def __init__(
        self,
        content: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        labels: np.ndarray,
        checksums: Checksums | None,
    ) -> None:
        self.bytes = content
        self._starts, self._stops, self._labels, self._checksums = starts, stops, labels, checksums

    def check(self, indices: np.ndarray) -> None:
        """Verify any of these samples that are still unchecked. Call this before reading them from `bytes`."""
        install_sigbus_handler()
        if self._checksums and len(indices := self._checksums.unchecked(indices)):
            self._checksums.check(indices, self._views(indices), self._labels[indices])

    def items(self, indices: np.ndarray) -> list[np.ndarray]:
        self.check(indices)
        return self._views(indices)

    def _views(self, indices: np.ndarray) -> list[np.ndarray]:
        spans = zip(self._starts[indices].tolist(), self._stops[indices].tolist(), strict=True)
        return [self.bytes[start:stop] for start, stop in spans]
