"""Discover the loading libraries, and check whether each can be used."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import metadata

from packaging.specifiers import SpecifierSet

from speedtune.errors import InputError, UnsupportedError, one_line, unknown
from speedtune.libraries.protocol import Library

ENTRY_POINTS = "speedtune.libraries"
_REQUIRED = ("name", "module", "distributions", "install", "layouts", "format")


@cache
def _discover() -> dict[str, Library | str]:
    """Map each entry point's name to its library, or to the reason why it could not be loaded."""
    found: dict[str, Library | str] = {}
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            library = entry.load()()
            found[entry.name] = _flaw(library, entry.value) or library
        except Exception as error:
            found[entry.name] = f"its plug-in {entry.value} fails to load ({one_line(error)})"
    return found


def _flaw(library: object, origin: str) -> str | None:
    if not isinstance(library, Library):
        return f"{origin} is not a Library"
    missing = [name for name in _REQUIRED if not hasattr(library, name)]
    if not missing and not hasattr(library.format, "name"):
        missing = ["format.name"]
    return f"its plug-in {origin} does not set {', '.join(missing)}" if missing else None


def library_names() -> list[str]:
    """Return the sorted names of all libraries, without aliases."""
    return sorted({canonical_name(name) for name in _discover()})


def canonical_name(name: str) -> str:
    found = _discover().get(str(name).strip().lower())
    if found is None:
        raise unknown("library", name, library_names())
    return found.name if isinstance(found, Library) else name.strip().lower()


def get_library(name: str) -> Library:
    """Return a library, or raise `UnsupportedError` unless a supported version is installed. It is not imported."""
    found = _discover()[canonical_name(name)]
    if isinstance(found, str):
        raise UnsupportedError(found)
    version = installed_version(found)
    if version is None:
        raise UnsupportedError(f"it is not installed. Run: {found.install}")
    if not SpecifierSet(found.versions).contains(version, prereleases=True):
        raise UnsupportedError(f"version {version} is installed, and {found.versions} is needed. Run: {found.install}")
    return found


def installed_version(library: Library) -> str | None:
    for name in library.distributions:
        try:
            return _version(name, tuple(sys.path))
        except metadata.PackageNotFoundError:
            continue
    return None


@cache
def _version(distribution: str, path: tuple[str, ...]) -> str:
    """Return a distribution's version. It is cached, as a lookup takes 4 ms and a search asks hundreds of times."""
    return metadata.version(distribution)


def usable_versions(names: Sequence[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = str(installed_version(get_library(name)))
        except (UnsupportedError, InputError):
            continue
    return versions


def load_library(name: str) -> Library:
    library = get_library(name)
    try:
        library.load()
    except Exception as error:
        raise UnsupportedError(f"it fails to import ({one_line(error)}). Run: {library.install}") from error
    return library
