"""Open a store, and read and write its results."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from speedtune.errors import InputError, SpeedtuneError, without_secrets
from speedtune.identity.keys import key_of
from speedtune.store.engines import engine_for
from speedtune.store.record import Record
from speedtune.store.tables import REVISIONS, VERSION_TABLE, results
from speedtune.system.log import logger
from speedtune.system.paths import PathLike, shipped

if TYPE_CHECKING:
    import optuna

_MIGRATIONS = shipped("storage")


class Store:
    """A database of results. Opening it writes nothing, and fails if it is unreachable or is not a store."""

    def __init__(self, storage: PathLike | None) -> None:
        self._engine = engine_for(storage)
        self.name, self.url = self._engine.name, self._engine.url
        try:
            self._revision()
        except SpeedtuneError as error:
            raise (InputError(str(error)) if self._engine.may_be_shared else error) from None

    def results(self) -> list[Record]:
        """Return all results, newest first."""
        return list(self.each_result())

    def each_result(self, *, request_key: str | None = None, data: dict[str, Any] | None = None) -> Iterator[Record]:
        """Iterate over the matching results, newest first, parsing each one lazily."""
        if (revision := self._revision()) is None:
            return iter(())
        if revision != REVISIONS[-1]:
            with self._explained(), self._engine.migrating():
                self._migrate()
        query = sa.select(sa.cast(results.c.record, sa.Text)).order_by(results.c.id.desc())
        if request_key is not None:
            query = query.where(results.c.request_key == request_key)
        if data is not None:
            query = query.where(results.c.data_key == key_of(data))
        with self._connect() as connection:
            rows = connection.scalars(query).all()
        return (Record.from_json(json.loads(row)) for row in rows)

    def has_studies(self) -> bool:
        if not self._engine.exists():
            return False
        with self._connect() as connection:
            return sa.inspect(connection).has_table("studies")

    def add(self, record: Record) -> None:
        row = {"request_key": record.request_key, "data_key": key_of(record.workload.data), "record": record.to_json()}
        with self._connect(create=True) as connection:
            connection.execute(results.insert().values(row))

    def forget(self, token: str) -> int:
        """Remove the results of one study, and return how many there were."""
        if not self.results():
            return 0
        with self._connect() as connection:
            rows = connection.execute(sa.select(results.c.id, results.c.record)).all()
            own = [number for number, record in rows if record.get("token") == token]
            connection.execute(results.delete().where(results.c.id.in_(own)))
        return len(own)

    @contextmanager
    def turn(self, study_key: str) -> Iterator[None]:
        """Lock a study, so that only one machine at a time works on it."""
        with ExitStack() as held:
            with self._explained():
                waiting = "Waiting for another machine, which is tuning the same job"
                held.enter_context(self._engine.turn(study_key, lambda: logger.info(waiting)))
            yield

    @contextmanager
    def studies(self, *, create: bool) -> Iterator["optuna.storages.RDBStorage"]:
        """Open the store as an Optuna storage. With `create`, first create or migrate both sets of tables."""
        import optuna

        url, options = self._engine.arguments(create=create)
        with self._explained(), ExitStack() as held:
            if create:
                held.enter_context(self._engine.migrating())
                self._migrate()
            options |= {"poolclass": sa.QueuePool}
            storage = optuna.storages.RDBStorage(url, engine_kwargs=options, skip_table_creation=not create)
        try:
            with self._explained(os_errors=False):
                yield storage
        finally:
            storage.remove_session()
            storage.engine.dispose()

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        if (revision := self._revision()) != REVISIONS[-1]:
            if revision is not None:
                self._engine.back_up(revision)
            with self._connect(create=True) as connection:
                if connection.dialect.name == "sqlite":
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # Otherwise SQLite commits each CREATE on its own.
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
                command.upgrade(config, "head")

    def _revision(self) -> str | None:
        """Return the store's Alembic revision, or None if speedtune's tables do not exist yet."""
        if not self._engine.exists():
            return None
        with self._connect() as connection:
            tables = sa.inspect(connection).get_table_names()
            if VERSION_TABLE not in tables:
                if tables and not (self._engine.may_be_shared or {"studies", "trials", "version_info"} <= set(tables)):
                    raise InputError(f"{self.name} is not a speedtune store: it is some other program's database.")
                return None
            revision = connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))
        if revision not in (None, *REVISIONS):
            raise InputError(f"{self.name} was written by a newer speedtune (format {revision}). Upgrade to read it.")
        return revision

    @contextmanager
    def _connect(self, *, create: bool = False) -> Iterator[sa.Connection]:
        url, options = self._engine.arguments(create=create)
        with self._explained(), sa.create_engine(url, poolclass=sa.NullPool, **options).begin() as connection:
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
                raise InputError(
                    f"{self.name} is damaged, or is not a speedtune store: {cause}. To go on, move it aside or give "
                    "another --storage, and tune again. Your data, the copies and any loader.json are not affected. "
                    "The sqlite3 shell's .recover may save its results."
                ) from None
            if getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL":
                raise SpeedtuneError(
                    f"The disk that holds {self.name} is full. What was stored before is whole. "
                    "Free some space, and the same command resumes."
                ) from None
            reason = without_secrets(str(cause).strip().partition("\n")[0])
            raise SpeedtuneError(f"The store {self.name} cannot be used: {reason}.") from None
