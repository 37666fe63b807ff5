"""Which engines there are, and whether each can be used."""

from speedtune.engines.compiled import CompiledEngine
from speedtune.engines.numpy import NumpyEngine
from speedtune.engines.protocol import Engine
from speedtune.engines.python import PythonEngine
from speedtune.errors import UnsupportedError, one_line, unknown

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (CompiledEngine(), NumpyEngine(), PythonEngine())}
FALLBACK = NumpyEngine.name
"""Also the engine of a setting that names none, as those of release 0.1 do."""
SEARCHED = (CompiledEngine.name, NumpyEngine.name)
"""The likely fastest first. The user's own objects compete as the baseline."""


def get_engine(name: object = None) -> Engine:
    if name is not None and name not in ENGINES:
        raise unknown("engine", name, ENGINES)
    return ENGINES[str(name or FALLBACK)]


def load_engine(name: str | None) -> Engine:
    engine = get_engine(name)
    try:
        engine.load()
    except Exception as error:
        raise UnsupportedError(
            f"the {engine.name} engine fails to load ({one_line(error)}). Run: pip install --upgrade {engine.module}"
        ) from error
    return engine
