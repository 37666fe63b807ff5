import pytest

from speedtune.libraries.registry import library_names
from speedtune.testing import LibraryContract


class TestTorch(LibraryContract):
    library = "torch"


@pytest.mark.slow
class TestTorchData(LibraryContract):
    library = "torchdata"


@pytest.mark.slow
class TestWebDataset(LibraryContract):
    library = "webdataset"


@pytest.mark.slow
class TestDeepLake(LibraryContract):
    library = "deeplake"


@pytest.mark.slow
class TestFFCV(LibraryContract):
    library = "ffcv"


@pytest.mark.slow
class TestDALI(LibraryContract):
    library = "dali"


@pytest.mark.slow
class TestSquirrel(LibraryContract):
    library = "squirrel"


def test_every_library_is_held_to_the_contract():
    held = {each.library for each in LibraryContract.__subclasses__() if each.__module__ == __name__}
    assert held == set(library_names())
