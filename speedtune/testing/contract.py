"""The base of the conformance tests, which lists a library's variants and builds their loaders."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pytest

from speedtune.api import make_loader
from speedtune.config import ENGINE, PYTHON, Config
from speedtune.errors import UnsupportedError
from speedtune.libraries.protocol import Library
from speedtune.libraries.registry import get_library, load_library
from speedtune.loading.loader import Loader
from speedtune.testing import pictures

Build = Callable[..., Loader]
Folder = Callable[[str], Path]
Test = TypeVar("Test")

_CAUSES = {
    "awkward files": "JPEG",
    "pixels in memory": "in memory|files",
    "unknown steps": "invert",
    "other samples": "samples|Dataset",
}
"""This maps each job that a library may refuse to a pattern that its reason must match."""
_readers: set[object] = set()
_routes: set[object] = set()
_cases: dict[object, tuple[str, list[str]]] = {}
_written: dict[str, Path] = {}


def require(name: str) -> Library:
    """Return the library, or skip the test and say how to install it. In CI, a missing library fails the test."""
    try:
        return load_library(name)
    except UnsupportedError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name}: {error}")
        raise


def on_every_reader(test: Test) -> Test:
    """Mark a test to run on every layout and option, even without `every_variant`."""
    _readers.add(test)
    return test


def on_every_route(test: Test) -> Test:
    """Mark a test to run on every layout, engine and option that affects pixels, even without `every_variant`."""
    _routes.add(test)
    return test


def with_each(name: str, cases: Collection[str]) -> Callable[[Test], Test]:
    """Parametrize a test over `cases`. Without `every_variant`, cases and variants are paired, not crossed."""

    def mark(test: Test) -> Test:
        _cases[test] = name, list(cases)
        return test

    return mark


class Contract:
    """The base of the contract classes, which parametrizes each test over the library's variants."""

    library: ClassVar[str]
    refuses: ClassVar[Mapping[str, Collection[str]] | None] = None
    every_variant: ClassVar[bool] = True

    def variants(self) -> dict[str, dict[str, Any]]:
        """Return every layout on every engine, then the first layout with each other choice of each knob."""
        try:
            library = get_library(self.library)
        except UnsupportedError:
            return {"missing": {}}
        engines = [*library.engines, PYTHON]
        variants: dict[str, dict[str, Any]] = {
            f"{layout}-{engine}" if engine else layout: {
                "layout": layout,
                "options": {ENGINE: engine} if engine else {},
            }
            for engine in engines
            for layout in library.layouts
        }
        usual = next(iter(variants.values()))
        for name, choices in library.knobs.items():
            if name not in (*library.cuda_knobs, *library.bucket_options):
                for choice in choices[1:]:
                    variants[f"{name}={choice}"] = usual | {"options": usual["options"] | {name: choice}}
        return variants

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        variants = list(self.variants().items())
        if not self.every_variant and len(variants) > 1:
            options = {name: variant.get("options", {}) for name, variant in variants}
            engine, pixel_knobs = options[variants[0][0]].get(ENGINE), get_library(self.library).pixel_knobs
            if metafunc.function in _readers:
                variants = [each for each in variants if options[each[0]].get(ENGINE) == engine]
            elif metafunc.function in _routes:
                variants = [each for each in variants if options[each[0]].keys() <= {ENGINE, *pixel_knobs}]
            else:
                turn = [name for name in dir(self) if name.startswith("test_")].index(metafunc.function.__name__)
                variants = [variants[turn % len(variants)]]
        if metafunc.function not in _cases:
            metafunc.parametrize("variant", [variant for _, variant in variants], ids=[name for name, _ in variants])
            return
        argument, cases = _cases[metafunc.function]
        paired = islice(zip(cycle(variants), cycle(cases)), max(len(variants), len(cases)))
        runs = product(variants, cases) if self.every_variant else paired
        metafunc.parametrize(
            ("variant", argument), [pytest.param(variant, case, id=f"{name}-{case}") for (name, variant), case in runs]
        )

    def unless_refused(self, job: str, variant: dict[str, Any], build: Callable[[], Loader]) -> Loader | None:
        """Return the loader, or None if the job is refused. A refusal must name its cause and fit `refuses`."""
        is_declared = variant["layout"] in (self.refuses or {}).get(job, ())
        try:
            loader = build()
        except UnsupportedError as error:
            assert re.search(_CAUSES[job], str(error)), f"its reason for refusing {job} does not name them: {error}"
            assert is_declared or self.refuses is None, f"it must serve {job}, and says: {error}"
            return None
        assert not is_declared, f"it serves {job}, which `refuses` says that it does not"
        return loader

    @pytest.fixture
    def folder(self, tmp_path_factory: pytest.TempPathFactory) -> Folder:
        """Return a function that gives the 'numbered' or 'awkward' image folder, written once per test run."""

        def folder(name: str) -> Path:
            if name not in _written:
                _written[name] = getattr(pictures, f"write_{name}")(tmp_path_factory.mktemp(name))
            return _written[name]

        return folder

    @pytest.fixture
    def build(self, variant: dict[str, Any], tmp_path_factory: pytest.TempPathFactory) -> Iterator[Build]:
        require(self.library)
        # This name breaks any library that reads its path as a URL or a pattern.
        cache = tmp_path_factory.getbasetemp() / "cache é {a,b} [1] #%41"
        with ExitStack() as loaders:

            def build(data: Any, batch_size: int = 8, workers: int = 1, prefetch: int = 2, **more: Any) -> Loader:
                config = Config(
                    library=self.library, batch_size=batch_size, num_workers=workers, prefetch=prefetch, **variant
                )
                return loaders.enter_context(make_loader(data, config, **{"cache_dir": cache, **more}))

            yield build
