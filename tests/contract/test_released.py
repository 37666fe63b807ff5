"""What each release wrote opens whole in this one. The files in released/ are never changed."""

import json
import shutil

import pytest
from helpers import RELEASED, assert_one_epoch, numbers_of, studies

import speedtune
from speedtune.search.history import read_history
from speedtune.store import lookup
from speedtune.store.database import Store

pytestmark = pytest.mark.parametrize("release", [RELEASED / "0.1"], ids=lambda folder: folder.name)


def test_its_store_gives_the_same_result_trials_and_report(release, run, tmp_path):
    path = shutil.copy(release / "speedtune.db", tmp_path)
    then, now = json.loads((release / "best.json").read_text()), json.loads(run("best", "--storage", path, "--json")[1])
    assert {key: now[key] for key in then if key != "storage"} == {key: then[key] for key in then if key != "storage"}
    for study in studies(path):
        assert len(read_history(Store(path), study.study_name).entries) == len(study.trials) > 0
        assert run("report", "--storage", path, "--study", study.study_name, "-o", tmp_path / "report.html")[0] == 0


@pytest.mark.filterwarnings("ignore:This result may be stale")
def test_its_result_is_found_for_the_same_job_and_the_same_call(release, tmp_path, monkeypatch):
    path = shutil.copy(release / "speedtune.db", tmp_path)
    (record,) = Store(path).results()
    machine = {name: value for name, value in record.workload.machine.items() if name != "storage"}
    monkeypatch.setattr(lookup, "machine_identity", lambda: machine)
    monkeypatch.setattr(speedtune.api, "_search", None)
    call = json.loads((release / "call.json").read_text())
    monkeypatch.setattr(speedtune.api, "usable_cores", lambda ranks: machine["cores"])
    assert speedtune.load_best("cifar10", storage=path).config == record.winner.config
    assert speedtune.tune("cifar10", storage=path, **call).samples_per_second == record.winner.rate


def test_its_loader_json_gives_a_loader(release, numbered):
    written = json.loads((release / "loader.json").read_text())
    with speedtune.make_loader(numbered, release / "loader.json") as loader:
        assert (loader.config.library, loader.config.layout) == (written["library"], written["layout"])
        assert_one_epoch(loader)


@pytest.mark.slow
def test_a_state_from_mid_epoch_goes_on_with_the_same_samples(release, numbered):
    for saved in json.loads((release / "states.json").read_text()):
        with speedtune.make_loader(numbered, speedtune.Config(**saved["state"]["config"])) as loader:
            loader.load_state_dict(saved["state"])
            assert numbers_of(loader) == saved["rest"]
