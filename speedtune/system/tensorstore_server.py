"""The program that `TensorStoreProcess` runs. It imports nothing of speedtune, so that it starts quickly."""

import os
import pickle
import signal
import sys
import threading
import time
from typing import Any

_UNCOMPRESSED = {"zarr": {"compressor": None}, "zarr3": {"codecs": ["bytes"]}, "n5": {"compression": {"type": "raw"}}}

Target = tuple[dict[str, Any], bool]
"""A target holds a TensorStore spec, and whether the array's axes are stored in reverse order."""


class _OpenArrays:
    """The server's request handlers, which keep each array open after its first use."""

    def __init__(self, threads: int, cache_bytes: int) -> None:
        import tensorstore

        self._tensorstore, self._opened = tensorstore, dict[str, Any]()
        limits = {"data_copy_concurrency": {"limit": threads}, "cache_pool": {"total_bytes_limit": cache_bytes}}
        self._context = tensorstore.Context({**limits, "file_io_sync": False})

    def _open(self, target: Target) -> Any:
        if (key := repr(target)) not in self._opened:
            spec = target[0] | {"recheck_cached_data": False}
            array = self._tensorstore.open(spec, context=self._context).result()
            self._opened[key] = (array.T if target[1] else array).translate_to[0] if array.rank else array
        return self._opened[key]

    def describe(self, target: Target) -> Any:
        array = self._open(target)
        return array.dtype.name, array.shape, array.chunk_layout.read_chunk.shape

    def read(self, target: Target, spans: list[tuple[int, int]]) -> Any:
        array = self._open(target)
        parts = [each.result() for each in [array[start:stop].read() for start, stop in spans]]
        return _Parts(parts, (sum(map(len, parts)), *array.shape[1:]), parts[0].dtype.str)

    def create(self, target: Target, shape: list[int], chunk: list[int]) -> None:
        step = -1 if target[1] else 1
        self._tensorstore.open(
            target[0] | {"metadata": _UNCOMPRESSED[target[0]["driver"]]},
            context=self._context,
            create=True,
            open=True,
            dtype="uint8",
            shape=shape[::step],
            chunk_layout=self._tensorstore.ChunkLayout(chunk_shape=chunk[::step]),
        ).result()

    def write(self, target: Target, start: int, values: Any) -> None:
        self._open(target)[start : start + len(values)].write(
            values, can_reference_source_data_indefinitely=True
        ).result()


class _Parts:
    def __init__(self, arrays: list[Any], shape: tuple[int, ...], dtype: str) -> None:
        self.arrays, self.form = arrays, (shape, dtype)


def _end_with_parent(parent: int) -> None:
    """Exit when the parent does. EOF cannot show that, since the parent's other children may hold the pipe open."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    requests, answers, arrays = sys.stdin.buffer, sys.stdout.buffer, _OpenArrays(*map(int, sys.argv[1:]))
    while True:
        request, target, arguments = pickle.load(requests)
        try:
            answer = getattr(arrays, request)(target, *arguments)
        except Exception as error:
            pickle.dump(("error", str(error).partition(" [")[0]), answers)
        else:
            pickle.dump(("array", answer.form) if isinstance(answer, _Parts) else ("done", answer), answers)
            answers.writelines(part.reshape(-1).view("u1") for part in getattr(answer, "arrays", ()))
        answers.flush()


if __name__ == "__main__":
    try:
        _serve()
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)
