"""TensorStore, in a process of its own.

Once a process has used it, any child that it forks is aborted on using it too. Trials and workers are forked, perhaps
from a program that uses TensorStore itself. So each process that needs it starts a new interpreter for that.
"""

import os
import pickle
import subprocess
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from speedtune.errors import InputError, SpeedtuneError
from speedtune.system.children import start_python
from speedtune.system.s3 import S3Path, connection_settings

INSTALL = "pip install tensorstore"

_SERVER = "speedtune.system.tensorstore_server"
_PIPE_BYTES = 1 << 20
_VARIABLES = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


@dataclass(frozen=True)
class Array:
    place: Path | S3Path
    driver: str
    is_transposed: bool = False
    """A transposed array is stored with its axes in reverse order."""


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()
    else:
        process.returncode = 0  # Only the parent may wait for it.
    for pipe in (process.stdin, process.stdout):
        if pipe:
            pipe.raw.close()  # type: ignore[attr-defined]  # A flush needs a lock that a fork may have left held.


class TensorStoreProcess:
    """A TensorStore subprocess, started on first use in each process. Its errors are raised as `ValueError`."""

    def __init__(self, threads: int = 1, cache_bytes: int = 64 << 20) -> None:
        self._settings = threads, cache_bytes
        self._locks: dict[int, threading.Lock] = {}
        self._running: tuple[object, Any, weakref.finalize[..., Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorStoreProcess, self._settings

    def describe(self, array: Array) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """Return the array's dtype, its shape, and the shape of its chunks."""
        return self._call("describe", array)

    def read(self, array: Array, spans: Sequence[Sequence[int]]) -> np.ndarray:
        """Read these ranges of the array's first axis, and return them concatenated."""
        return self._call("read", array, spans)

    def create(self, array: Array, shape: Sequence[int], chunk: Sequence[int]) -> None:
        """Create an uncompressed uint8 array, unless it already exists."""
        self._call("create", array, shape, chunk)

    def write(self, array: Array, start: int, values: np.ndarray) -> None:
        self._call("write", array, start, values)

    def _call(self, request: str, array: Array, *arguments: Any) -> Any:
        place, variables = array.place, dict[str, str]()
        store: dict[str, Any] = {"driver": "file", "path": f"{place}/"}
        if isinstance(place, S3Path):
            settings = connection_settings()
            variables = {name.upper(): settings[name] for name in _VARIABLES if name in settings}
            store = {"driver": "s3", "bucket": place.bucket, "path": f"{place.key}/".lstrip("/")}
            store |= {"aws_credentials": {"type": "environment" if variables else "anonymous"}}
            store |= {"aws_region": settings["aws_region"] or "us-east-1"}
            store |= {"endpoint": settings["endpoint_url"]} if "endpoint_url" in settings else {}
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            process = self._process(variables)
            try:
                target = {"driver": array.driver, "kvstore": store}, array.is_transposed
                pickle.dump((request, target, arguments), process.stdin, 5)
                process.stdin.flush()
                kind, answer = pickle.load(process.stdout)
                if kind == "array":
                    answer = np.empty(*answer)
                    if answer.size and process.stdout.readinto(answer.reshape(-1).view(np.uint8)) != answer.nbytes:
                        raise EOFError
            except BaseException as error:
                self.close()  # Its answer may still arrive, and would be mistaken for the next one.
                if isinstance(error, EOFError | BrokenPipeError):
                    raise SpeedtuneError(f"TensorStore's process ended while it was at {place}.") from None
                raise
        if kind == "error":
            raise ValueError(answer)
        return answer

    def _process(self, variables: dict[str, str]) -> Any:
        key = os.getpid(), variables  # A role's credentials are replaced every few hours.
        if self._running is None or self._running[0] != key:
            self.close()
            if find_spec("tensorstore") is None:
                raise InputError(f"Reading Zarr and N5 needs TensorStore. Run: {INSTALL}")
            environment = {name: value for name, value in os.environ.items() if name.lower() not in _VARIABLES}
            environment |= variables | {"OPENBLAS_NUM_THREADS": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None, "pipesize": _PIPE_BYTES}
            process = start_python(_SERVER, *self._settings, environment=environment, **pipes)
            self._running = key, process, weakref.finalize(self, _end, process, os.getpid())
        return self._running[1]

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[2]()
