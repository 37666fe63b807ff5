"""The conformance suite, for any library behind speedtune's protocol. It needs pytest, and is provisional."""

import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{module}"
        for module in ("contract", "epoch_contract", "pixel_contract", "awkward_samples", "schema_contract")
    )
)

from speedtune.testing.epoch_contract import EpochContract  # noqa: E402
from speedtune.testing.pixel_contract import PixelContract  # noqa: E402
from speedtune.testing.schema_contract import SchemaContract  # noqa: E402

__all__ = ["LibraryContract"]


class LibraryContract(EpochContract, PixelContract, SchemaContract):
    """The tests that a loading library must pass, in each of its layouts and with each of its options.

    Subclass it in a test file, with a name that starts with `Test`.

    Attributes:
        library: The library's name.
        refuses: The layouts in which it refuses 'awkward files', 'pixels in memory', 'unknown steps' or
            'other samples'. It must then refuse just those. Left out, any refusal that names its cause is accepted.
        every_variant: False runs most tests on one layout or option each, in turn, which is several times quicker.

    Example:
        >>> class TestSQLite(LibraryContract):
        ...     library = "sqlite"
    """
