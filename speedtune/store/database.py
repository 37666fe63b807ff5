"""Open a store, and read and write its results."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from speedtune.errors import InputError, SpeedtuneError
from speedtune.locks import Lock
from speedtune.machine import storage_kind
from speedtune.places import PathLike, default_store, nearest_existing, user_path
from speedtune.progress import say
from speedtune.store.record import Record
from speedtune.store.tables import REVISIONS, VERSION_TABLE, results
from speedtune.workload import key_of

if TYPE_CHECKING:
    import optuna

_BUSY_SECONDS = 120


class Store:
    """It keeps SQLite's rollback journal: with a write-ahead log, reading would need write access and a local disk."""

    def __init__(self, storage: PathLike | None) -> None:
        """Refuses a file that is not a store. Nothing is created or changed."""
        self.path = _path(storage)
        self.url = sa.URL.create("sqlite", database=str(self.path)).render_as_string()
        if not (self.path.is_file() or (not self.path.exists() and nearest_existing(self.path).is_dir())):
            raise InputError(f"storage must be a file in a folder, and {self.path} cannot be one.")
        self._revision()

    def results(self, *, request_key: str | None = None, data: dict[str, Any] | None = None) -> list[Record]:
        """Newest first."""
        if self._revision() is None:
            return []
        query = sa.select(results.c.record).order_by(results.c.id.desc())
        if request_key is not None:
            query = query.where(results.c.request_key == request_key)
        if data is not None:
            query = query.where(results.c.data_key == key_of(data))
        with self._connect("rw") as connection:
            return [Record.from_json(stored) for stored in connection.scalars(query)]

    def has_studies(self) -> bool:
        if not self.path.exists():
            return False
        with self._connect("rw") as connection:
            return sa.inspect(connection).has_table("studies")

    def add(self, record: Record) -> None:
        row = {"request_key": record.request_key, "data_key": key_of(record.workload.data), "record": record.to_json()}
        with self._connect("rwc") as connection:
            connection.execute(results.insert().values(row))

    @contextmanager
    def studies(self, *, create: bool) -> Iterator["optuna.storages.RDBStorage"]:
        """Optuna's view of the file. With `create`, both sets of tables are first made or brought up to date."""
        with self._explained():
            if create:
                if storage_kind(self.path) == "network":
                    say(f"Warning: {self.path} is on a network file system, where SQLite's locks may not work.")
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with Lock(self.path.with_name(f".{self.path.name}.lock")):
                    self._migrate()
                    storage = self._optuna(create=True)
            else:
                storage = self._optuna(create=False)
        try:
            with self._explained(os_errors=False):
                yield storage
        finally:
            storage.remove_session()
            storage.engine.dispose()

    def _optuna(self, *, create: bool) -> "optuna.storages.RDBStorage":
        import optuna

        # The URL is only a name here: Optuna runs it through str.format, which a path with braces would break.
        options = {"creator": lambda: self._open("rwc" if create else "rw"), "poolclass": sa.QueuePool}
        return optuna.storages.RDBStorage("sqlite:///store", engine_kwargs=options, skip_table_creation=not create)

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        if self._revision() != REVISIONS[-1]:
            with self._connect("rwc") as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # else SQLite commits each CREATE on its own
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", str(resources.files("speedtune.storage")).replace("%", "%%"))
                command.upgrade(config, "head")

    def _revision(self) -> str | None:
        """None where our tables are yet to be made."""
        if not self.path.exists():
            return None
        with self._connect("rw") as connection:
            tables = sa.inspect(connection).get_table_names()
            if VERSION_TABLE not in tables:
                if tables and not {"studies", "trials", "version_info"} <= set(tables):
                    raise InputError(f"{self.path} is not a speedtune store: it is some other program's database.")
                return None
            revision = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
        if revision not in (None, *REVISIONS):
            raise InputError(f"{self.path} was written by a newer speedtune (format {revision}). Upgrade to read it.")
        return revision

    def _open(self, mode: str) -> sqlite3.Connection:
        """Readers use 'rw', to roll back what a killed writer left. SQLite falls back to reading where it must."""
        return sqlite3.connect(f"{self.path.as_uri()}?mode={mode}", _BUSY_SECONDS, uri=True, check_same_thread=False)

    @contextmanager
    def _connect(self, mode: str) -> Iterator[sa.Connection]:
        engine = sa.create_engine("sqlite://", creator=lambda: self._open(mode), poolclass=sa.NullPool)
        with self._explained(), engine.begin() as connection:
            yield connection

    @contextmanager
    def _explained(self, *, os_errors: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Optuna wraps the database's errors in its own.
            found = error if isinstance(error, sa.exc.DBAPIError) else error.__cause__
            cause = found.orig if isinstance(found, sa.exc.DBAPIError) else error
            if isinstance(error, SpeedtuneError) or (cause is error and not (os_errors and isinstance(error, OSError))):
                raise
            if getattr(cause, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                raise InputError(f"{self.path} is not a speedtune store: {cause}.") from None
            raise SpeedtuneError(f"The store {self.path} cannot be used: {cause}.") from error


def _path(storage: PathLike | None) -> Path:
    if storage is None:
        return default_store()
    if isinstance(storage, str) and "://" in storage:
        if not storage.startswith("sqlite:///") or storage.endswith((":///", ":memory:")):
            raise InputError("storage must be a file's path or a URL of the form sqlite:///path.")
        storage = str(sa.make_url(storage).database)
    return user_path(storage)
