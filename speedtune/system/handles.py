"""Describe how to reopen files, databases and locks, which a fork inherits and pickle refuses."""

import fcntl
import io
import multiprocessing
import os
import sqlite3
import stat
import sys
import tarfile
import threading
import zipfile
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module
from operator import getitem, methodcaller
from typing import Any, NamedTuple

import numpy as np

_LMDB_FLAGS = ("subdir", "lock", "readahead", "meminit", "max_readers")


class Handle(NamedTuple):
    open: Callable[..., Any]
    arguments: tuple[Any, ...]
    files: tuple[str, ...] = ()
    """The handle reads these files."""


class Handles:
    """Find the handles in one traversal of an object. Files reopen read-only, so that a trial cannot change them."""

    def __init__(self) -> None:
        self._environments: dict[int, Any] = {}

    def of(self, value: Any) -> Handle | None:
        kind = type(value)
        for base in kind.__mro__:
            if reader := _READERS.get(_name_of(base)):
                return reader(value)
        if _name_of(kind) in _LMDB_ENVIRONMENT:
            self._environments[id(value)] = value
            return _lmdb(value)
        # A transaction does not name its environment, so the last one seen is assumed.
        if kind.__name__ == "Transaction" and kind.__module__ in _LMDB_MODULES and self._environments:
            return Handle(methodcaller("begin"), ([*self._environments.values()][-1],))
        return None


def _name_of(kind: type) -> tuple[str, str]:
    """Return a type's package and name. The `__module__` of Cython's function class is not a string."""
    return str(kind.__module__).partition(".")[0], kind.__name__


def _open(module: str, name: str, path: str, keywords: dict[str, Any]) -> Any:
    return getattr(import_module(module), name)(path, **keywords)


def _opened(module: str, name: str, path: Any, **keywords: Any) -> Handle | None:
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(file := os.path.abspath(path)):
        return None
    return Handle(_open, (module, name, file, keywords), (file,))


def _hdf5_file(file: Any) -> Handle | None:
    if not file:
        return None
    _, slots, size, _ = file.id.get_access_plist().get_cache()
    # It is opened without a lock, which the user's process may hold for writing.
    return _opened("h5py", "File", file.filename, mode="r", rdcc_nslots=slots, rdcc_nbytes=size, locking=False)


def _hdf5_part(part: Any) -> Handle | None:
    return Handle(getitem, (part.file, part.name)) if part.id.valid and part.name else None


_LMDB_MODULES = ("builtins", "lmdb.cffi", "lmdb.cpython")
_LMDB_ENVIRONMENT = (("builtins", "Environment"), ("lmdb", "Environment"))


def _lmdb(environment: Any) -> Handle:
    flags, path = environment.flags() | environment.info(), os.path.abspath(environment.path())
    keywords = {name: flags[name] for name in _LMDB_FLAGS} | {"readonly": True}
    return Handle(
        _open, ("lmdb", "open", path, keywords), (os.path.join(path, "data.mdb") if flags["subdir"] else path,)
    )


def _connect(path: str, content: bytes | None, row_factory: Any, text_factory: Any) -> sqlite3.Connection:
    connection = sqlite3.connect(path or ":memory:", check_same_thread=False)
    if content:
        connection.deserialize(content)
    connection.execute("PRAGMA query_only = ON")
    connection.row_factory, connection.text_factory = row_factory, text_factory
    return connection


def _sqlite(connection: sqlite3.Connection) -> Handle:
    cursor = connection.cursor()
    cursor.row_factory = None
    path = os.fsdecode(cursor.execute("PRAGMA database_list").fetchall()[0][2])
    arguments = path, None if path else connection.serialize(), connection.row_factory, connection.text_factory
    return Handle(_connect, arguments, (path, f"{path}-wal") if path else ())


def _file(file: Any) -> Handle | None:
    if file.closed or not file.readable():
        return Handle(open, (os.devnull, "w" if isinstance(file, io.TextIOBase) else "wb"))
    if isinstance(file, io.TextIOBase):
        return _opened("builtins", "open", file.name, encoding=file.encoding, errors=file.errors)  # type: ignore[attr-defined]
    return _opened("builtins", "open", file.name, mode="rb", buffering=0 if type(file) is io.FileIO else -1)


def _remap(path: str, start: int, shape: Any, dtype: Any, strides: Any, mapped: bool) -> np.ndarray:
    whole = np.memmap(path, np.uint8, "c")
    array = np.ndarray(shape, dtype, whole, start, strides)
    return array.view(np.memmap) if mapped else array


def _array(array: np.ndarray) -> Handle | None:
    """Return a handle for a memory-mapped file or a view of one, or None for any other array."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and whole.filename and whole.mode != "c" and array.size):
        return None
    if not os.path.isfile(path := os.fspath(whole.filename)):
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return Handle(_remap, (path, start, array.shape, array.dtype, array.strides, isinstance(array, np.memmap)), (path,))


def _process_lock(name: str) -> Any:
    return getattr(multiprocessing.get_context("fork"), name)()


_READERS: dict[tuple[str, str], Callable[[Any], Handle | None]] = {
    ("h5py", "File"): _hdf5_file,
    ("h5py", "Group"): _hdf5_part,
    ("h5py", "Dataset"): _hdf5_part,
    ("sqlite3", "Connection"): _sqlite,
    ("sqlite3", "Cursor"): lambda cursor: Handle(sqlite3.Connection.cursor, (cursor.connection,)),
    ("zipfile", zipfile.ZipFile.__name__): lambda archive: _opened("zipfile", "ZipFile", archive.filename),
    ("tarfile", tarfile.TarFile.__name__): lambda archive: _opened("tarfile", "open", archive.name),
    **{
        ("_io", name): _file
        for name in ("BufferedReader", "BufferedRandom", "BufferedWriter", "FileIO", "TextIOWrapper")
    },
    ("numpy", "ndarray"): _array,
    ("_thread", "lock"): lambda _: Handle(threading.Lock, ()),
    ("_thread", "RLock"): lambda _: Handle(threading.RLock, ()),
    ("_thread", "_local"): lambda _: Handle(threading.local, ()),
    ("multiprocessing", "Lock"): lambda _: Handle(_process_lock, ("Lock",)),
    ("multiprocessing", "RLock"): lambda _: Handle(_process_lock, ("RLock",)),
}


def take_own_offsets(held: Collection[str] = ()) -> None:
    """Reopen files after a fork, since processes that share an offset read each other's bytes, as in a zip archive.

    Writers need the shared offset, so a file that is open for writing too is reopened only if it is in `held`.
    """
    wanted = {(found.st_dev, found.st_ino) for found in map(os.stat, filter(os.path.exists, held))}
    for shared, flags, found in _open_files():
        if flags & os.O_ACCMODE == os.O_RDONLY or (found.st_dev, found.st_ino) in wanted:
            _open_again(shared, flags)


def _open_files() -> list[tuple[int, int, os.stat_result]]:
    """Return the descriptor, flags and status of each regular file that is open for reading."""
    files = []
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2}:
        with suppress(OSError):
            flags, found = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND), os.fstat(descriptor)
            if flags & os.O_ACCMODE != os.O_WRONLY and stat.S_ISREG(found.st_mode):
                files.append((descriptor, flags, found))
    return files


def _open_again(shared: int, flags: int) -> None:
    with suppress(OSError):
        own = os.open(_path_of(shared), flags)
        os.lseek(own, os.lseek(shared, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, shared, inheritable=os.get_inheritable(shared))
        os.close(own)


def _path_of(descriptor: int) -> str | bytes:
    """Return a path that opens the descriptor's file anew. On macOS, /dev/fd would share the same offset."""
    if sys.platform == "darwin":
        return fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    return f"/proc/self/fd/{descriptor}"
