"""Both dashboards, in a real browser."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from helpers import BIN, SMALL, Numbers, studies, wait_until
from playwright.sync_api import expect

import speedtune
from speedtune.store.database import Store

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("dashboard") / "s.db"
    search = {**SMALL, "num_workers": [0, 3], "trials": 3, "reuse": False}
    speedtune.tune(Numbers("raise", 3), name="<b>mine</b>", storage=path, cache_dir=path.parent, **search)
    return path


@contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: any(each.status == "LISTEN" for each in psutil.Process(server.pid).net_connections()))
            assert {each.laddr.ip for each in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.parametrize("program", ["speedtune", "optuna-dashboard"])
def test_it_shows_every_trial_with_its_parameters_value_and_reason(store, page, program):
    arguments = ["dashboard", "--storage", store] if program == "speedtune" else [f"sqlite:///{store}"]
    with serving(BIN / program, *arguments) as url:
        page.set_viewport_size({"width": 2600, "height": 1200})
        page.goto(url)
        page.get_by_text("<b>mine</b> #1").click()
        study_url = page.url
        trials = studies(store)[0].trials
        assert {trial.state.name for trial in trials} == {"COMPLETE", "FAIL"}
        for trial in trials:
            page.goto(f"{study_url}/trials?numbers={trial.number}")
            shown = page.locator("main")
            expect(shown).to_contain_text(f"{len(trials)} Trials", timeout=30_000)
            for name in ("library", "batch_size", "num_workers", "prefetch"):
                expect(shown).to_contain_text(f"{name} {trial.params[name]}")
            # The page writes a whole number without its ".0".
            expect(shown).to_contain_text(str(trial.value).removesuffix(".0") if trial.value else "is unreadable")


def test_it_shows_the_winners_note_the_metric_and_the_library_plot(store, page):
    winner = Store(store).results()[0].winner.config
    with serving(BIN / "speedtune", "dashboard", "--storage", store) as url:
        page.goto(url)
        page.get_by_text("<b>mine</b> #1").click()
        study_url, shown = page.url, page.locator("main")
        expect(shown).to_contain_text("Libraries: the best setting", timeout=30_000)
        expect(shown).to_contain_text("samples/s")
        page.goto(f"{study_url}/note")
        for text in ("The confirmed winner", str(winner), "speedtune.load_best(", "<b>mine</b>"):
            expect(shown).to_contain_text(text, timeout=30_000)


def test_deleting_a_study_succeeds_says_so_and_leaves_its_result(store, page, tmp_path):
    store = shutil.copy(store, tmp_path)
    with serving(BIN / "speedtune", "dashboard", "--storage", store) as url:
        page.goto(url)
        page.get_by_label("delete study").click()
        page.get_by_role("button", name="Yes").click()
        expect(page.locator("body")).to_contain_text("Success to delete", timeout=30_000)
    assert (studies(store), len(Store(store).results())) == ([], 1)
