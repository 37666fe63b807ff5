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
        library: The name of the library under test.
        refuses: Maps 'awkward files', 'pixels in memory', 'unknown steps' or 'other samples' to the layouts that
            must refuse that job. No others may. If it is not set, any refusal that names its cause is accepted.
        every_variant: If False, most tests run on one layout or option each, in turn, which is several times quicker.

    Example:
        >>> class TestSQLite(LibraryContract):
        ...     library = "sqlite"
    """
