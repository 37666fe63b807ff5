"""What 605edc2 stored for own Datasets and for `speedtune run` opens whole, with the nearest of today's settings."""

import json
import re
import shutil
import sys
from importlib import util

import pytest
from helpers import RELEASED, studies

import speedtune
from speedtune.profiling import load_profile
from speedtune.search.history import read_history
from speedtune.store import lookup
from speedtune.store.database import Store

FOLDER = RELEASED / "605edc2"
RESULTS, STATES = (json.loads((FOLDER / f"{name}.json").read_text()) for name in ("results", "states"))
TUNED = [name for name in RESULTS if name != "run"]
pytestmark = pytest.mark.filterwarnings("ignore:This result may be stale", "ignore:Your own Dataset is read in place")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    spec = util.spec_from_file_location("jobs", FOLDER / "jobs.py")
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module.jobs(module.write_data(tmp_path_factory.mktemp("released") / "images"))


@pytest.fixture
def store(tmp_path):
    return shutil.copy(FOLDER / "speedtune.db", tmp_path)


def labels_of(loader):
    return [labels.tolist() for _, labels in loader]


@pytest.mark.parametrize("name", RESULTS)
def test_its_results_are_shown_as_they_were(store, run, name):
    chosen = ["--storage", store, *(["--name", name] if name != "run" else [])]
    then, now = dict(RESULTS[name]), json.loads(run("best", *chosen, "--json")[1])
    assert sum(now["sample_seconds"].values()) == pytest.approx(sum(then.pop("sample_seconds").values()))
    del then["storage"]
    shown = re.sub(
        r'/[^"\\s\']*?(?=/(images|home|speedtune\\.db))', "/data", json.dumps({key: now[key] for key in then})
    )
    assert json.loads(shown) == then  # The recording has /data for its temporary folder.
    assert "Winner" in run("best", *chosen)[1]


def test_its_studies_give_their_trials_and_reports(store, run, tmp_path):
    assert len(studies(store)) == len(RESULTS)
    for study in studies(store):
        assert len(read_history(Store(store), study.study_name).entries) == len(study.trials) > 0
        assert run("report", "--storage", store, "--study", study.study_name, "-o", tmp_path / "report.html")[0] == 0


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="keys hold bytecode, and these are from Python 3.11")
@pytest.mark.parametrize("name", TUNED)
def test_its_results_are_found_and_say_if_their_speed_is_gone(store, jobs, name, monkeypatch, recwarn):
    record = next(each for each in Store(store).results() if each.name == name)
    machine = dict(record.workload.machine)
    kind = machine.pop("storage")
    monkeypatch.setattr(lookup, "storage_kind", lambda path: kind)
    monkeypatch.setattr(lookup, "machine_identity", lambda: machine)
    monkeypatch.setattr(speedtune.api, "usable_cores", lambda ranks: machine["cores"])
    monkeypatch.setattr(speedtune.api, "_search", None)
    call = json.loads((FOLDER / "call.json").read_text())
    assert speedtune.tune(jobs[name], storage=store, name=name, **call).config == record.winner.config
    with speedtune.load_best(jobs[name], storage=store, name=name).loader() as loader:
        assert sorted(label for labels in labels_of(loader) for label in labels) == list(range(48))
    assert any("now runs in every epoch" in str(each.message) for each in recwarn) == (name != "stream")


@pytest.mark.parametrize("name", TUNED)
def test_its_loader_json_gives_a_loader(jobs, name):
    with speedtune.make_loader(jobs[name], FOLDER / f"loader-{name.replace(' ', '-')}.json") as loader:
        assert sorted(label for labels in labels_of(loader) for label in labels) == list(range(48))


@pytest.mark.parametrize("saved", STATES, ids=lambda saved: f"{saved['job']}-{saved['state']['config']['library']}")
def test_a_state_from_mid_epoch_goes_on_with_the_same_samples(jobs, saved):
    with speedtune.make_loader(jobs[saved["job"]], speedtune.Config(library="torch", batch_size=3)) as loader:
        loader.load_state_dict(saved["state"])
        assert labels_of(loader) + labels_of(loader) == saved["rest"]


def test_its_profile_is_read():
    saved = json.loads((FOLDER / "profile.json").read_text())
    profile = load_profile(FOLDER / "profile.json")
    assert [stage["seconds"] for stage in profile.stages] == [stage["seconds"] for stage in saved["stages"]]
