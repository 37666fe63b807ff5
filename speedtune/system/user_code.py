"""Load the objects that users name as `file.py:name`."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from speedtune.errors import InputError, one_line, unknown
from speedtune.system.paths import user_path

_SPEC = re.compile(r"(.+\.py):([\w.]*)", re.DOTALL)

_loaded: dict[tuple[Path, int], ModuleType] = {}


def is_spec(value: object) -> bool:
    return isinstance(value, str) and bool(_SPEC.fullmatch(value))


def absolute_spec(spec: str) -> str:
    file, _, name = spec.rpartition(":")
    return f"{user_path(file)}:{name}"


def as_in_its_file(spec: str) -> str:
    """Return the expression that evaluates to the object inside its own file."""
    return spec.rpartition(":")[2] + "()" * _is_factory(_named(spec))


def _named(spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    found: Any = _module(path := user_path(file))
    for part in name.split("."):
        if not hasattr(found, part):
            problem = unknown("name", part, (each for each in dir(found) if not each.startswith("_")))
            raise InputError(f"In {path}: {problem} Only what is defined at its top level can be named.")
        found = getattr(found, part)
    return found


def load_object(value: Any) -> Any:
    """Load `file.py:name`, calling a class or a function that needs no argument. Other values pass through."""
    if not is_spec(value):
        return value
    (file, _, name), found = value.rpartition(":"), _named(value)
    path = user_path(file)
    if not _is_factory(found):
        return found
    with _as_their_script(path):
        made = found()
    if made is None:
        raise InputError(f"In {path}: {name}() returned nothing.")
    return made


def _is_factory(found: Any) -> bool:
    if inspect.isclass(found):
        return True
    kinds = inspect.signature(found).parameters.values() if inspect.isfunction(found) else None
    return kinds is not None and all(each.default is not each.empty or each.kind == each.VAR_KEYWORD for each in kinds)


def _module(path: Path) -> ModuleType:
    import cloudpickle

    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    key = path, path.stat().st_mtime_ns
    if key not in _loaded:
        # The module gets a private name, since its own may be that of a module in use, such as `datasets`.
        spec = importlib.util.spec_from_file_location(f"_speedtune_file_{len(_loaded)}", path)
        assert spec is not None
        _loaded[key] = sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        try:
            with _as_their_script(path):
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del _loaded[key], sys.modules[spec.name]
            raise
        cloudpickle.register_pickle_by_value(module)  # No trial then runs the file again.
    return _loaded[key]


@contextmanager
def _as_their_script(path: Path) -> Iterator[None]:
    """Run the user's code without our arguments, and send what it prints to stderr, so it stays out of our JSON."""
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {one_line(error)}") from error
    finally:
        sys.argv = arguments
