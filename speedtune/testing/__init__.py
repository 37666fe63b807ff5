"""The conformance suite, for any library behind speedtune's protocol. It needs pytest, and is provisional."""

import pytest

pytest.register_assert_rewrite("speedtune.testing.epochs", "speedtune.testing.pixels")

from speedtune.testing.epochs import EpochContract  # noqa: E402
from speedtune.testing.pixels import PixelContract  # noqa: E402

__all__ = ["LibraryContract"]


class LibraryContract(EpochContract, PixelContract):
    """Subclass it in a test file, with a name that starts with `Test`, and set `library` to the library's name."""
