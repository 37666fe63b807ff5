"""Jobs keep their keys, and loader states their places, whatever later releases know of the steps."""

import json
import sys
from functools import cache
from importlib import util
from importlib.metadata import version

import numpy as np
import pytest
from helpers import RELEASED, config_for
from packaging.version import Version

import speedtune
from speedtune.store import lookup

RELEASES = [RELEASED / "0.1"]


def cases(file):
    return [
        (release, number, case)
        for release in RELEASES
        for number, case in enumerate(json.loads((release / file).read_text()))
    ]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A release's module of jobs, and the jobs themselves."""

    @cache
    def recorded(release):
        spec = util.spec_from_file_location("jobs", release / "jobs.py")
        spec.loader.exec_module(module := util.module_from_spec(spec))
        return module, module.jobs(module.write_data(tmp_path_factory.mktemp("released")))

    return recorded


class Asked(Exception):
    pass


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="keys hold bytecode, and these are from Python 3.11")
@pytest.mark.parametrize(
    ("release", "case"), [pytest.param(release, case, id=case["job"]) for release, _, case in cases("keys.json")]
)
def test_a_job_has_the_keys_that_it_had(release, case, recorded, monkeypatch):
    def search(request, store):
        raise Asked(request)

    if case["job"] in ("v2 RandAugment", "v2 RandomRotation") and Version(version("torchvision")) < Version("0.29"):
        pytest.skip("their keys hold attributes that were other ones in this torchvision")
    machine = dict(case["workload"]["machine"])
    del machine["storage"]
    monkeypatch.setattr("speedtune.api._search", search)
    monkeypatch.setattr("speedtune.api.usable_cores", lambda ranks: machine["cores"] // ranks)
    monkeypatch.setattr(lookup, "machine_identity", lambda: machine)
    monkeypatch.setattr(lookup, "storage_kind", lambda path: "local" if path else "memory")
    data, keywords = recorded(release)[1][case["job"]]
    with pytest.raises(Asked) as asked:
        speedtune.tune(data, **keywords, **case["call"])
    (request,) = asked.value.args
    assert request.workload.to_json() == case["workload"]
    assert (request.study_key, request.key) == (case["study"], case["request"])


def position(release, number, case):
    library = case["state"]["config"]["library"]
    marks = [] if library == "torch" else [pytest.mark.slow, pytest.mark.matrix]
    return pytest.param(release, number, case, id=f"{case['job']}-{library}-{number}", marks=marks)


@pytest.mark.parametrize(("release", "number", "case"), [position(*each) for each in cases("positions.json")])
def test_a_state_from_mid_epoch_goes_on_with_as_many_values(release, number, case, recorded):
    module, jobs = recorded(release)
    (data, keywords), library = jobs[case["job"]], case["state"]["config"]["library"]
    config_for(library)
    # As a later search would have set it up. The state brings its own setting back.
    with speedtune.make_loader(data, config_for("torch", 3, 0), **keywords) as loader:
        loader.load_state_dict(case["state"])
        assert {**loader.state_dict(), "config": None} == {**case["state"], "config": None}
        assert (loader.config.library, loader.config.layout) == (library, case["state"]["config"]["layout"])
        batches = [*loader, next(iter(loader))]
    with np.load(release / "batches.npz") as saved:
        expected = saved[f"arr_{number}"]
    # A random crop decides how many boxes stay, and its draws need not be those of another release.
    assert len(module.values_in(batches)) == pytest.approx(len(expected), abs=60 * ("coco" in case["job"].lower()))
