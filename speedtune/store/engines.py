"""What differs between a SQLite file and a PostgreSQL server."""

import importlib.util
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import sqlalchemy as sa

from speedtune.errors import InputError, SpeedtuneError, keep_secret
from speedtune.identity.keys import key_of
from speedtune.system import deadline
from speedtune.system.locks import Lock
from speedtune.system.log import logger
from speedtune.system.machine import storage_kind
from speedtune.system.paths import PathLike, default_store, nearest_existing, user_path

_BUSY_SECONDS = 120
_FORMS = "storage must be a file's path, sqlite:///path or postgresql://user@host/database."


class Engine(ABC):
    """A database backend. `url`, for Optuna and its dashboard, masks any password. `name`, for people, omits it."""

    url: str
    name: str
    may_be_shared: bool = False
    """If this is true, other programs' tables in the database are no sign of a mistake."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def arguments(self, *, create: bool) -> tuple[str, dict[str, Any]]:
        """Return the URL and keywords for `create_engine`."""

    @abstractmethod
    def migrating(self) -> AbstractContextManager[object]:
        """Return the lock to hold while tables are created or migrated."""

    @abstractmethod
    def turn(self, study_key: str, on_wait: Callable[[], None]) -> AbstractContextManager[object]:
        """Return a lock that keeps other machines out of this study, and is freed if its holder dies."""

    def back_up(self, revision: str) -> None:  # noqa: B027
        """Back up before a migration. A server migrates in one transaction, and its owner makes the backups."""


class SQLite(Engine):
    """A SQLite file. It uses the rollback journal: with a write-ahead log, reads need write access and a local disk."""

    def __init__(self, path: PathLike) -> None:
        self.path = user_path(path)
        self.name, self.url = str(self.path), sa.URL.create("sqlite", database=str(self.path)).render_as_string()
        if not (self.path.is_file() or (not self.path.exists() and nearest_existing(self.path).is_dir())):
            raise InputError(f"storage must be a file in a folder, and {self.path} cannot be one.")

    def exists(self) -> bool:
        return self.path.exists()

    def arguments(self, *, create: bool) -> tuple[str, dict[str, Any]]:
        # Readers use 'rw', to roll back what a killed writer left. SQLite falls back to reading where it must.
        uri = f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}"
        # The URL is only a name: Optuna runs it through str.format, which a path with braces would break.
        timeout = min(_BUSY_SECONDS, max(1.0, deadline.left()))
        return "sqlite:///store", {
            "creator": lambda: sqlite3.connect(uri, timeout=timeout, uri=True, check_same_thread=False)
        }

    def back_up(self, revision: str) -> None:
        backup = self.path.with_name(f"{self.path.name}.format-{revision}.backup")
        partial = backup.with_name(f".{backup.name}.partial")
        try:
            partial.unlink(missing_ok=True)
            with closing(self.arguments(create=False)[1]["creator"]()) as old, closing(sqlite3.connect(partial)) as new:
                old.backup(new)
            partial.replace(backup)
        except sqlite3.Error as error:
            partial.unlink(missing_ok=True)
            raise SpeedtuneError(f"{self.path} is left as it was, since it cannot be backed up: {error}.") from None
        logger.info(f"Bringing {self.path} up to date. The old file is kept as {backup.name}")

    def migrating(self) -> Lock:
        if storage_kind(self.path) == "network":
            logger.warning(f"{self.path} is on a network file system, where SQLite's locks may not work.")
        return self._lock("lock", lambda: None)

    def turn(self, study_key: str, on_wait: Callable[[], None]) -> AbstractContextManager[object]:
        return self._lock(study_key[:8], on_wait) if storage_kind(self.path) == "network" else nullcontext()

    def _lock(self, name: str, on_wait: Callable[[], None]) -> Lock:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return Lock(self.path.with_name(f".{self.path.name}.{name}"), on_wait=on_wait)


class PostgreSQL(Engine):
    """A PostgreSQL server, on which machines take turns through advisory locks."""

    may_be_shared = True

    def __init__(self, url: sa.URL) -> None:
        keep_secret(url.password, *url.normalized_query.get("password", ()))
        driver = url.drivername.partition("+")[2] or next(filter(importlib.util.find_spec, ("psycopg", "psycopg2")), "")
        if driver not in ("psycopg", "psycopg2") or not importlib.util.find_spec(driver):
            raise InputError("A PostgreSQL store needs the driver psycopg. Run: pip install 'psycopg[binary]'")
        self._url = url.set(drivername=f"postgresql+{driver}")
        shown = url.set(drivername=url.drivername.replace("postgres", "postgresql").replace("qlql", "ql"))
        shown = shown.difference_update_query(["password", "sslpassword"])
        self.url, self.name = shown.render_as_string(), shown._replace(password=None).render_as_string()

    def exists(self) -> bool:
        return True

    def arguments(self, *, create: bool) -> tuple[str, dict[str, Any]]:
        waits = {} if "connect_timeout" in self._url.query else {"connect_timeout": 5}
        return self._url.render_as_string(hide_password=False), {"connect_args": waits, "pool_pre_ping": True}

    def migrating(self) -> AbstractContextManager[object]:
        return self.turn("tables", lambda: None)

    @contextmanager
    def turn(self, study_key: str, on_wait: Callable[[], None]) -> Iterator[None]:
        url, options = self.arguments(create=False)
        number = sa.literal(int(key_of(["speedtune", study_key])[:15], 16), sa.BigInteger)
        with sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT", **options).connect() as session:
            # The server frees the lock of a machine that has died only once it notices.
            session.exec_driver_sql("SET tcp_keepalives_idle = 60")
            attempt = sa.select(sa.func.pg_try_advisory_lock(number))
            if not session.scalar(attempt):
                on_wait()
                while not session.scalar(attempt):
                    deadline.check("waiting for another machine")
                    time.sleep(0.5)
            yield


def engine_for(storage: PathLike | None) -> Engine:
    if not (isinstance(storage, str) and "://" in storage):
        return SQLite(default_store() if storage is None else storage)
    try:
        url = sa.make_url(storage)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(_FORMS) from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        if "@" in (url.host or ""):
            raise InputError("In the storage URL, write an @ in the password as %40.")
        return PostgreSQL(url)
    if not storage.startswith("sqlite:///") or url.database in (None, "", ":memory:"):
        raise InputError(_FORMS)
    return SQLite(str(url.database))
