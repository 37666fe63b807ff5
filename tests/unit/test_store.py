import multiprocessing
import os
import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing
from importlib import resources
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from helpers import RELEASED

from speedtune import InputError, SpeedtuneError
from speedtune.store import database, tables
from speedtune.store.database import Store


def create(path):
    with Store(path).studies(create=True):
        return Store(path)


def test_the_migrations_build_the_tables_that_the_code_expects(tmp_path):
    scripts = ScriptDirectory(str(resources.files("speedtune.storage")))
    assert tuple(script.revision for script in scripts.walk_revisions())[::-1] == tables.REVISIONS
    engine = sa.create_engine(create(tmp_path / "s.db").url, poolclass=sa.NullPool)
    with engine.connect() as connection:
        only_ours = {"include_name": lambda name, kind, _: kind != "table" or name in tables.metadata.tables}
        assert compare_metadata(MigrationContext.configure(connection, opts=only_ours), tables.metadata) == []
        assert {"studies", "speedtune_results", "speedtune_version"} <= set(sa.inspect(connection).get_table_names())


def test_reading_creates_nothing(tmp_path):
    assert Store(tmp_path / "new" / "s.db").results() == []
    assert not (tmp_path / "new").exists()


def test_reading_needs_no_write_access():
    def read(path):
        if os.geteuid() == 0:  # root may write anything
            os.setuid(65534)
        assert not os.access(path, os.W_OK)
        assert Store(path).results() == []

    with tempfile.TemporaryDirectory() as folder:
        store = create(f"{folder}/s.db")
        store.results()  # imports what reading needs, which another user may not be able to
        Path(store.name).chmod(0o444)
        os.chmod(folder, 0o555)
        (reader := multiprocessing.get_context("fork").Process(target=read, args=(Path(store.name),))).start()
        reader.join()
    assert reader.exitcode == 0


def test_any_path_works_also_as_a_url(tmp_path):
    path = tmp_path / "a {x} é?%41#" / "s.db"
    assert Store(create(path).url).name == str(path)
    assert Store(path).has_studies()


def test_eight_processes_can_create_it_at_once(tmp_path):
    processes = [
        multiprocessing.get_context("fork").Process(target=create, args=(tmp_path / "s.db",)) for _ in range(8)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8


@pytest.mark.slow
def test_a_lock_held_past_sqlites_default_patience_is_waited_for(tmp_path):
    store = create(tmp_path / "s.db")
    with closing(sqlite3.connect(Path(store.name), check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        threading.Timer(10, other.rollback).start()
        assert store.results() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [("UPDATE speedtune_version SET version_num = '9999'", "newer speedtune"), (None, "other program's")],
)
def test_a_database_that_is_not_ours_to_read_is_refused_untouched(tmp_path, change, message):
    path = Path(create(tmp_path / "s.db").name) if change else tmp_path / "s.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(change or "CREATE TABLE invoices (id)")
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        Store(path)
    assert path.read_bytes() == before


def test_a_store_on_a_network_file_system_brings_a_warning(tmp_path, monkeypatch, capsys):
    create(tmp_path / "local.db")
    assert "network" not in capsys.readouterr().err
    mount = psutil.disk_partitions(all=True)[0]._replace(mountpoint=str(tmp_path), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    create(tmp_path / "s.db")
    assert "on a network file system" in capsys.readouterr().err


@pytest.fixture
def released(tmp_path):
    return Path(shutil.copy(RELEASED / "0.1" / "speedtune.db", tmp_path))


def next_release(tmp_path, monkeypatch, upgrade):
    scripts = shutil.copytree(resources.files("speedtune.storage").joinpath("env.py").parent, tmp_path / "migrations")
    (scripts / "versions" / "next.py").write_text(
        f"from alembic import op\nrevision, down_revision = 'next', {tables.REVISIONS[-1]!r}\n"
        f"def upgrade():\n    op.execute('ALTER TABLE speedtune_results ADD COLUMN more')\n    {upgrade}\n"
    )
    monkeypatch.setattr(database, "_MIGRATIONS", scripts)
    monkeypatch.setattr(database, "REVISIONS", (*tables.REVISIONS, "next"))


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def test_a_migration_backs_the_file_up_first(released, tmp_path, monkeypatch):
    records, before = Store(released).results(), dump(released)
    next_release(tmp_path, monkeypatch, "pass")
    assert Store(released).results() == records != []
    (backup,) = tmp_path.glob("*.backup")
    assert dump(backup) == before != dump(released)


def test_a_migration_that_fails_changes_nothing(released, tmp_path, monkeypatch):
    Store(released).results()
    before = dump(released)
    next_release(tmp_path, monkeypatch, "op.execute('nonsense')")
    with pytest.raises(SpeedtuneError, match="nonsense"):
        Store(released).results()
    assert dump(released) == before


def test_a_field_that_a_later_release_adds_within_the_format_is_passed_over(released):
    before = Store(released).results()
    with closing(sqlite3.connect(released)) as connection, connection:
        connection.execute("UPDATE speedtune_results SET record = json_set(record, '$.later', 1)")
    assert Store(released).results() == before


def test_a_result_from_a_newer_speedtune_is_refused(released):
    with closing(sqlite3.connect(released)) as connection, connection:
        connection.execute("UPDATE speedtune_results SET record = json_set(record, '$.version', 99)")
    with pytest.raises(InputError, match="newer speedtune"):
        Store(released).results()
