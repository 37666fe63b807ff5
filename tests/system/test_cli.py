import json
import os
import pty
import shutil
import subprocess
from importlib.metadata import version

import pytest
from helpers import BIN, command, snapshot, studies

from speedtune import Config, make_loader
from speedtune.libraries.registry import library_names
from speedtune.testing.contract import require
from speedtune.testing.pictures import COUNT, label_of


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dataset", "cifar11"], "Unknown dataset 'cifar11'. Did you mean 'cifar10'?"),
        (["--dataset", "no/such"], "There is no folder"),
        (["--dataset", "empty"], "No images in class folders"),
        (["--dataset", "notes.txt"], "is a file"),
        (["--dataset", "random:cnt=3"], "Did you mean 'count'?"),
        (["--libraries", "torch,fcv"], "Unknown library 'fcv'. Did you mean 'ffcv'?"),
        (["--trials", "0"], "trials must be a whole number of 1 or more"),
        (["--cutoff", "nan"], "cutoff must be a number above 0"),
        (["--cutoff-batches", "0"], "cutoff_batches must be"),
        (["--batch-size", "64,big"], "batch_size must be"),
        (["--num-workers", "-1"], "num_workers must be"),
        (["--model", "resnet19"], "Did you mean"),
        (["--step-time", "0.02"], "needs one batch size"),
        (["--step-time", "0.02", "--model", "resnet18"], "not both"),
        (["--timeout", "0"], "timeout must be a number above 0"),
        (["--epochs", "0"], "epochs must be"),
        (["--max-disk", "lots"], "such as 500MB"),
        (["--space", "fast"], "Unknown search space 'fast'"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--storage", "notes.txt"], "is not a speedtune store"),
        (["--storage", "empty"], "must be a file"),
        (["--storage", "mysql://me:secret@db/x"], "sqlite:///"),
        (["--cache-dir", "notes.txt"], "must be a folder"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("These notes are not a database, and should stay as they are.\n" * 4)
    before = snapshot(tmp_path)
    code, out, err = run("optimize", "--dataset", "random:count=4,size=8", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert "secret" not in err
    assert snapshot(tmp_path) == before


def test_with_nothing_stored(run, home):
    assert run("best")[0] == 1
    assert "holds no results" in run("list")[1]
    assert run("dashboard")[0] == 2
    assert not home.exists()


def test_cache_shows_and_clears_only_what_is_ours_and_free(run, numbered, home):
    held = make_loader(numbered, Config(library="torch", batch_size=8, layout="decoded"))
    make_loader(numbered, Config(library="torch", batch_size=8, layout="encoded")).close()
    (home / "cache" / "thesis").mkdir()
    assert run("cache")[1].count("103 samples") == 2
    assert run("cache", "clear", "../thesis")[0] == 2
    assert "Kept pack-decoded" in run("cache", "clear")[1]
    held.close()
    run("cache", "clear")
    assert json.loads(run("cache", "show", "--json")[1])["copies"] == []
    assert (home / "cache" / "thesis").exists()


@pytest.mark.slow
@pytest.mark.last
def test_every_library_completes_a_trial_and_best_and_list_find_the_result_without_torch(full_finals):
    for name in library_names():
        require(name)
    dataset = "random:count=60,size=32"
    tuned = command("optimize", "--dataset", dataset, "--batch-size", 8, "--trials", 11, "--cutoff", 0.05, "--json")
    assert tuned.returncode == 0, tuned.stderr
    result = json.loads(tuned.stdout)
    assert {"format_version", "library", "batch_size", "num_workers", "prefetch", "layout", "speedup"} <= result.keys()
    assert (result["stand_in"], result["left_out"]) == (False, {})
    (study,) = studies(result["storage"])
    assert study.study_name == result["study"]
    assert {trial.params["library"] for trial in study.trials if trial.value} == set(library_names())
    assert "Trial 11/11" in tuned.stderr
    assert "\x1b" not in tuned.stderr

    outputs = []
    for arguments in (["best", "--json"], ["best", "--dataset", dataset], ["list"], ["--help"], ["optimize", "--help"]):
        shown = command(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
        assert (shown.returncode, "typer" in imported, "torch" in imported) == (0, True, False)
        outputs.append(shown.stdout)
    assert json.loads(outputs[0]) == result
    assert all(result["study"] in output for output in outputs[1:3])


@pytest.mark.slow
def test_a_named_model_trains_and_a_terminal_gets_bars(numbered, lent_hosts):
    ours, theirs = pty.openpty()
    arguments = ["--dataset", numbered, "--model", "resnet18", "--libraries", "torch", "--batch-size", "2"]
    arguments += ["--num-workers", "0", "--trials", "2", "--cutoff-batches", "1"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [BIN / "speedtune", "optimize", *arguments], stdout=subprocess.PIPE, stderr=theirs, env=environment, text=True
    ) as tuning:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # how a terminal says that it is closed
            while True:
                screen += terminal.read(4096)
        assert "resnet18" in tuning.stdout.read()
    assert tuning.returncode == 0
    for title in ("Converting to pack", "Searching", "Finals"):
        assert any(title in line and "━" in line for line in screen.decode().splitlines())


@pytest.mark.slow
def test_the_flags_that_choose_and_bound_the_data_reach_the_search(run, numbered, tmp_path):
    shutil.copytree(numbered, tmp_path / "data")
    (tmp_path / "data" / "class1" / "empty.jpg").touch()
    data = ["--dataset", tmp_path / "data", "--classes", "class1,3", "--skip-bad"]
    search = ["--libraries", "torch", "--batch-size", 8, "--num-workers", 0, "--trials", 2, "--cutoff", 0.05]
    code, out, _ = run("optimize", *data, *search, "--max-memory", "4GB", "--verbose")
    assert code == 0
    assert f"{sum(label_of(number) in (1, 3) for number in range(COUNT))} samples" in out
    assert "empty.jpg" in out
    assert run("best", *data)[:2] == (0, out)
    code, _, err = run("optimize", *data, *search, "--max-memory", "1MB")
    assert (code, "max_memory" in err) == (1, True)


def test_the_version_is_shown(run):
    assert run("--version")[:2] == (0, f"speedtune {version('speedtune')}\n")
