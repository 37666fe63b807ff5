"""Every function that an adapter relies on is in the installed library. Otherwise a fast path would be lost unseen."""

import inspect
import sys
from importlib import import_module

import pytest
import videos  # noqa: F401 (It imports decord safely.)

from speedtune.adapters import ADAPTERS
from speedtune.fastpath.escape import PASS_ON
from speedtune.fastpath.patches import Patch
from speedtune.system.targets import NEEDED, Target


@pytest.mark.parametrize("library", ADAPTERS)
def test_every_target_of_an_adapter_is_in_the_installed_library(library):
    import_module(library)
    import_module("torchvision.transforms.v2")
    adapter = import_module(f"speedtune.adapters.{ADAPTERS[library]}")
    for patch in adapter.PATCHES:
        import_module(patch.target.module)
    assert [patch.target.name for patch in adapter.PATCHES if not patch.resolve()] == []
    assert [target.name for target in NEEDED if target.stock() is None] == []
    for module, name in PASS_ON:
        assert f"def {name}(" in inspect.getsource(sys.modules[module])


def test_a_target_that_is_missing_replaced_or_has_other_parameters_is_not_taken(monkeypatch):
    from PIL import ImageOps

    assert Patch("PIL.ImageOps:flip", lambda scope, image: None, None).resolve()
    assert not Patch("PIL.ImageOps:flip", lambda scope, picture: None, None).resolve()
    assert Target("PIL.ImageOps:flop").stock() is None
    monkeypatch.setattr(ImageOps, "flip", ImageOps.mirror)
    assert Target("PIL.ImageOps:flip").stock() is None
