"""A team's store, in a real PostgreSQL server."""

import importlib.util
import json
import subprocess
import sys
import uuid

import optuna
import pytest
import servers
import sqlalchemy as sa
from helpers import SMALL, command, needs, wait_until
from servers import SECRET

import speedtune
from speedtune.store.database import Store
from speedtune.system import machine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    needs(importlib.util.find_spec("psycopg") and servers.postgres_programs(), "psycopg and PostgreSQL are needed")
    with servers.postgres() as url:
        yield url


@pytest.fixture
def storage(server):
    name = f"d{uuid.uuid4().hex}"
    with sa.create_engine(f"{driven(server)}/postgres", isolation_level="AUTOCOMMIT").connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def driven(url):
    return url.replace("postgresql:", "postgresql+psycopg:")


def trials_in(storage):
    names = sorted(optuna.get_all_study_names(driven(storage)))
    return [optuna.load_study(study_name=name, storage=driven(storage)).trials for name in names]


def test_a_like_machine_reuses_a_result_and_another_kind_starts_from_it(numbered, storage, tmp_path, monkeypatch):
    search = {**SMALL, "libraries": "webdataset", "storage": storage}
    first = speedtune.tune(numbered, **search)
    assert SECRET not in str(first)
    monkeypatch.setenv("SPEEDTUNE_HOME", str(tmp_path / "second machine"))
    assert (
        speedtune.tune(numbered, **search).config
        == speedtune.load_best(numbered, storage=storage).config
        == first.config
    )
    assert len(trials_in(storage)) == 1

    monkeypatch.setattr(machine, "cpu_model", lambda: "Another CPU")
    with pytest.raises(speedtune.NotTunedError, match="Another CPU"):
        speedtune.load_best(numbered, storage=storage)
    speedtune.tune(numbered, **search)
    early = [(trial.params["layout"], trial.params["num_workers"]) for trial in trials_in(storage)[1][1:]]
    assert (first.config.layout, first.num_workers) in early

    shown = command("best", "--storage", storage, "--json").stdout
    assert json.loads(shown)["storage"] == storage.replace(SECRET, "***")
    with sa.create_engine(driven(storage)).connect() as connection:
        for table in sa.inspect(connection).get_table_names():
            assert SECRET not in str(connection.execute(sa.select(sa.text("*")).select_from(sa.table(table))).all())


def test_two_machines_that_start_the_same_study_at_once_tune_it_once(numbered, storage, tmp_path, lent_hosts):
    script = f"""
import os, sys, speedtune, speedtune.search.tuning
os.environ["SPEEDTUNE_HOME"] = sys.argv[1]
print("ready", flush=True), input()
print(repr(speedtune.tune({str(numbered)!r}, storage={storage!r}, **{SMALL})))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", script, tmp_path / name], **pipes) for name in "ab"]
    assert [run.stdout.readline() for run in runs] == ["ready\n"] * 2
    for run in runs:
        print(file=run.stdin, flush=True)
    (one, said), (other, also_said) = (run.communicate() for run in runs)
    assert one == other != "", said + also_said
    assert (said + also_said).count("Waiting for another machine") == 1
    assert [len(trials) for trials in trials_in(storage)] == [SMALL["trials"]]
    assert len(Store(storage).results()) == 1


def test_a_killed_machine_gives_up_its_turn(storage):
    script = (
        f"from speedtune.store.database import Store\nwith Store({storage!r}).turn('k'): print(flush=True), input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with sa.create_engine(driven(storage), isolation_level="AUTOCOMMIT").connect() as connection:

            def locks():
                return connection.exec_driver_sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'").scalar()

            assert locks() == 1
            holder.kill()
            wait_until(lambda: locks() == 0)


def test_a_wrong_password_database_or_port_is_named_without_the_password(server, storage):
    cases = {
        storage.replace(SECRET, SECRET + "x"): "password authentication failed",
        f"{server}/nope": '"nope" does not exist',
        f"postgresql://team@127.0.0.1:{servers.free_port()}/x?password={SECRET}": "refused",
        f"postgresql://team:a@{SECRET}@127.0.0.1/x": "%40",
    }
    for url, message in cases.items():
        with pytest.raises(speedtune.InputError, match=message) as raised:
            Store(url)
        assert SECRET not in str(raised.value)
