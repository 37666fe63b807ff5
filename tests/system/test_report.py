"""`speedtune report` and `speedtune compare`, with the page in a real browser."""

import csv
import json
import re
import shutil
from collections import Counter

import optuna
import pytest
from helpers import RELEASED, SMALL, studies
from playwright.sync_api import expect
from samples import coco_content, write_coco

import speedtune
from speedtune.search import grid
from speedtune.store.database import Store

NASTY = '=1+1 <img src=x onerror="document.title=1"> <!-- $a$ ```é'
GRID = ["--libraries", "torch,webdataset", "--batch-size", "4,8", "--num-workers", "0", "--cutoff-batches", "2"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def opened(page, path):
    """With no request, error or missing chart."""
    problems = []
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.goto(path.as_uri())
    expect(page.locator(".plotly-graph-div:has(.point)")).to_have_count(page.locator(".plotly-graph-div").count())
    assert problems == []
    return page.locator("body")


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_the_report_has_every_part_and_the_users_text_stays_text(run, page, numbered, here):
    data = shutil.copytree(numbered, here / NASTY)
    (data / "class0").rename(data / f"{NASTY}!")
    search = {**SMALL, "libraries": "torch,webdataset,dali", "trials": 4, "classes": [f"{NASTY}!", "class1"]}
    best = speedtune.tune(data, transform=lambda image: __import__("torch").ones(2), name=NASTY, **search)
    assert run("report", "--csv", "trials.csv")[0] == 0
    body = opened(page, here / "speedtune-report.html")
    titles = ["Libraries", "by workers", "by batch size", "against memory", "search's progress"]
    for text in (*titles, "Verdict", str(best.config), "Left out", "dali", f"{NASTY}!", str(data)):
        expect(body).to_contain_text(text)
    assert (page.title(), page.locator("img").count()) == (f"speedtune: {NASTY} #1", 0)
    rows = rows_of(here / "trials.csv")
    assert [float(row["samples_per_second"]) for row in rows] == [trial.value for trial in studies()[0].trials]
    assert {(row["study"], row["dataset"]) for row in rows} == {(f"'{NASTY} #1", str(data))}


def test_a_study_is_found_by_name_and_its_result_outlives_a_renaming_or_deletion(run, here):
    store = Store(shutil.copy(RELEASED / "0.1" / "speedtune.db", here))
    (record,) = store.results()

    def report(*arguments):
        code, out, err = run("report", "--storage", store.name, "--json", *arguments)
        return (json.loads(out)["study"], (here / "speedtune-report.html").read_text()) if code == 0 else (code, err)

    assert "comparison" in report()[0]
    assert report("--study", record.study.removesuffix(" #1"))[0] == record.study
    optuna.copy_study(from_study_name=record.study, from_storage=store.url, to_storage=store.url, to_study_name="new")
    optuna.delete_study(study_name=record.study, storage=store.url)
    assert str(record.winner.config) in report("--study", "new")[1]
    optuna.delete_study(study_name="new", storage=store.url)
    assert "trials have been deleted" in report("--study", record.study)[1]
    assert report("--study", "nope")[0] == 2
    before = (here / "speedtune.db").read_bytes()
    assert report("--output", store.name)[0] == report("--output", "no/such.html")[0] == 2
    assert (here / "speedtune.db").read_bytes() == before


def test_with_nothing_stored_no_file_is_written(run, here):
    code, _, err = run("report")
    assert (code, "no studies" in err, list(here.iterdir())) == (1, True, [])


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_a_comparison_repeats_its_grid_resumes_and_never_feeds_load_best(run, page, numbered, here, monkeypatch):
    arguments = ["compare", "--dataset", numbered, *GRID, "--repeats", 2, "--classes", "0,1", "--json"]
    attempt, calls = grid.attempt, iter(range(5))
    with monkeypatch.context() as patch:
        patch.setattr(grid, "attempt", lambda *a, **k: attempt(*a, **k) if next(calls, None) is not None else stop())
        assert run(*arguments)[0] == 130
    assert run("report")[0] == 0
    assert "has not finished" in (unfinished := (here / "speedtune-report.html").read_text())
    assert "In the filtered run: Kept" in unfinished
    assert re.search(r"Choose from: '[^']+, comparison #1'", run("report", "--study", "nope")[2])
    code, out, err = run(*arguments)
    assert (code, "after 5 trials" in err) == (0, True)
    result = json.loads(out)
    assert Counter((row["run"], len(row["repeats"])) for row in result["rows"]) == {("plain", 2): 6, ("filtered", 2): 6}
    assert all(row["first_batch_seconds"] > 0 for row in result["rows"])
    assert [(each["name"], each["samples"]) for each in result["formats"]] == [
        ("pack (encoded)", 103),
        ("webdataset (encoded)", 103),
    ]
    (study,) = studies()
    settings = [{**trial.params, "run": None} for trial in study.trials]
    assert (len(settings), settings[::2]) == (24, settings[1::2])  # a setting's two runs follow each other
    assert list(dict.fromkeys(row["run"] for row in result["rows"])) == ["plain", "filtered"]
    with pytest.raises(speedtune.NotTunedError):
        speedtune.load_best(numbered)
    assert run("report", "--csv", "grid.csv")[0] == 0
    body = opened(page, here / "speedtune-report.html")
    for text in ("Plain", "Filtered", "plain DataLoader", "Formats"):
        expect(body).to_contain_text(text)
    assert Counter(row["run"] for row in rows_of(here / "grid.csv")) == {"plain": 12, "filtered": 12}


def stop():
    raise KeyboardInterrupt


def test_the_paper_preset_is_the_papers_experiment(run, monkeypatch):
    grids = []
    monkeypatch.setattr(grid, "run_grid", lambda plan, store: grids.append(plan) or stop())
    assert "no remote run" in run("compare", "--preset", "paper", "--dataset", "random:count=40,size=8")[2]
    run("compare", "--preset", "paper", "--dataset", "cifar10", "--model", "none")
    noise, cifar = grids
    assert (noise.space.batch_size, noise.space.num_workers, noise.limits.bound.batches) == (
        (16, 64, 128),
        (0, 1, 2),
        10,
    )
    assert [(each.name, each.ranks) for each in noise.conditions] == [("plain", 1), ("filtered", 1), ("2-rank", 2)]
    assert (noise.training.model, list(noise.parts), list(cifar.parts)) == ("resnet18", ["loader", "both"], ["loader"])
    assert [each.conditions[1].job.source.key_options["only"] for each in grids] == [[0, 13], [5, 9]]


def test_the_paper_preset_on_coco_has_its_classes_batches_and_model(run, monkeypatch, tmp_path):
    grids, content = [], coco_content()
    for category, name in zip(content["categories"], ["cat", "couch", "person"], strict=True):
        category["name"] = name
    content["categories"].append({"id": 59, "name": "pizza"})
    monkeypatch.setattr(grid, "run_grid", lambda plan, store: grids.append(plan) or stop())
    run("compare", "--preset", "paper", "--dataset", write_coco(tmp_path / "coco", content))
    (coco,) = grids
    assert (coco.space.batch_size, coco.space.num_workers, coco.training.model) == ((1, 2, 4), (0, 1, 2), "fasterrcnn")
    assert [(each.name, len(each.job.source)) for each in coco.conditions] == [
        ("plain", 7),
        ("filtered", 4),
        ("2-rank", 7),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "papr"], "Did you mean 'paper'"),
        (["--runs", "plain,remote"], "needs --remote"),
        (["--runs", "fast"], "Unknown run"),
        (["--remote", "/tmp"], "s3://"),
        (["--repeats", "0"], "repeats must be"),
    ],
)
def test_a_mistake_in_a_comparison_is_named(run, numbered, arguments, message):
    code, _, err = run("compare", "--dataset", numbered, *arguments)
    assert (code, message in err) == (2, True)


def test_a_runs_report_shows_its_course_and_its_calls(photos, tmp_path, run, page):
    from torch.utils.data import DataLoader
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    loader = DataLoader(ImageFolder(photos, T.Compose([T.RandomResizedCrop(16), T.ToTensor()])), 6)
    with speedtune.enable():
        for _ in range(3):
            list(loader)
    assert run("report", "--output", tmp_path / "run.html")[0] == 0
    page.goto((tmp_path / "run.html").as_uri())
    assert all(page.locator(f"#chart-{number} .bars path").count() for number in (0, 1))
    assert re.search(
        r"reading and decoding\s+test_report\.py:\d+\s+[\d.]+ [mµ]s\s+(1|0\.\d+)\b", page.inner_text("body")
    )
