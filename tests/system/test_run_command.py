"""`speedtune run` on real scripts, with the real clock."""

import ast
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import BIN, command, studies
from oracle import TESTS, assert_same_script, faster_calls

from speedtune.run import exec_python

pytestmark = pytest.mark.slow

JOB = """
import sys, time
from observing import plainly, save, seed_all
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

seed_all()
steps = [T.RandomResizedCrop(96, interpolation=Image.LANCZOS), T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.ToTensor()]
workers = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
loader = DataLoader(ImageFolder(sys.argv[1], T.Compose(steps)), 6, shuffle=True, **workers)
save([plainly(batch) for _ in range(3) for batch in loader])
"""


def test_a_search_is_stored_as_a_study_that_the_other_commands_show(photos, tmp_path, run):
    longer = "began = time.time()\nwhile time.time() < began + 8: list(loader)"
    (tmp_path / "train.py").write_text(JOB + longer)
    job = command("run", "train.py", photos, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(TESTS)})
    assert (job.returncode, job.stdout) == (0, ""), job.stderr
    assert all(word in job.stderr for word in ("ImageFolder", "Faster", "Slowest")), job.stderr
    study = min(studies(), key=lambda each: each.trials[0].datetime_start)
    assert [trial.params["fast_path"] for trial in study.trials[:2]] == [True, False]
    assert study.study_name in run("list")[1]
    assert "fast_path=" in run("best")[1]
    assert run("report", "--output", tmp_path / "report.html")[0] == 0
    assert "the job&#x27;s own" in (tmp_path / "report.html").read_text()
    assert len(job.stderr.partition("speedtune: ImageFolder")[2].splitlines()) <= 10


def test_check_makes_every_call_both_ways(photos, tmp_path):
    assert_same_script(tmp_path, JOB, photos, features={"resize", "hue", "draws", "to_tensor"}, flags=["--check"])


BROKEN = """
if "speedtune" in sys.modules:
    from speedtune.engines import opcodes
    opcodes.HUE = opcodes.POSTERIZE
seed_all()
"""


@pytest.mark.parametrize(("flags", "status"), [(["--check"], 1), ([], 0)])
def test_a_kernel_that_differs_is_turned_off_and_fails_the_check(flags, status, photos, tmp_path):
    (tmp_path / "train.py").write_text(JOB.replace("seed_all()", BROKEN))
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(TESTS)}}
    subprocess.run([sys.executable, "train.py", photos], check=True, **options)
    wanted = pickle.loads((tmp_path / "result.pickle").read_bytes())
    job = command("run", *flags, "train.py", photos, **options)
    assert (job.returncode, "hue differed from its library" in job.stderr) == (status, True), job.stderr
    assert ("The check failed" in job.stderr, "resize" in faster_calls(job.stderr)) == (bool(status), True)
    assert pickle.loads((tmp_path / "result.pickle").read_bytes()) == wanted


def test_an_older_python_that_the_script_starts_is_not_disturbed():
    """This Python claims to be 2.7, whose syntax has no annotations."""
    bootstrap = Path(exec_python.__file__).with_name("bootstrap") / "sitecustomize.py"
    nodes = ast.walk(ast.parse(bootstrap.read_text(), feature_version=(3, 4)))
    assert not any(getattr(node, name, None) for node in nodes for name in ("returns", "annotation", "kwonlyargs"))
    older = "import sys; sys.version_info = (2, 7); import sitecustomize; print(sys.meta_path[0].__name__)"
    done = subprocess.run([sys.executable, "-SE", "-c", older], capture_output=True, text=True, cwd=bootstrap.parent)
    assert (done.stdout, done.stderr) == ("BuiltinImporter\n", "")


def test_the_script_has_its_own_arguments_main_streams_and_status(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.customised = True")
    (tmp_path / "job/show.py").write_text(
        "import sys\n"
        "print(__name__, sys.argv, sys.path, sorted(globals()), input(), customised, 'torch' in sys.modules)\n"
        "raise SystemExit(7)"
    )
    options = {"cwd": tmp_path, "input": "typed", "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    for target in (["job/show.py"], ["-m", "job.show"]):
        arguments = [*target, "--watch", "--help", "--", "-m", "a b"]
        stock = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
        ours = command("run", "--no-reuse", *arguments, **options)
        assert (ours.returncode, ours.stdout) == (7, stock.stdout)
        assert re.fullmatch(
            r"speedtune: active, .*\nspeedtune: the script iterated no torch DataLoader.*\n", ours.stderr
        )


def test_a_signal_reaches_the_script_itself(tmp_path):
    (script := tmp_path / "wait.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)")
    with subprocess.Popen([BIN / "speedtune", "run", script], stdout=subprocess.PIPE) as job:
        assert int(job.stdout.readline()) == job.pid
        job.terminate()
    assert job.returncode == -signal.SIGTERM


def test_a_spawned_process_is_covered_and_an_error_is_the_scripts_own(tmp_path, home):
    (tmp_path / "train.py").write_text("""
import multiprocessing

def main():
    from torch.utils.data import DataLoader
    loader = DataLoader(range(10), 5)
    list(loader)
    print(loader.stats().samples)
    list(DataLoader(range(10), 5, collate_fn=lambda samples: 1 / 0))

if __name__ == "__main__":
    (rank := multiprocessing.get_context("spawn").Process(target=main)).start()
    rank.join()
    raise SystemExit(rank.exitcode)
""")
    job = command("run", "--watch", "train.py", cwd=tmp_path)
    assert (job.returncode, job.stdout) == (1, "10\n")
    assert all(text in job.stderr for text in ("ZeroDivisionError", "10 samples in", "only watched"))
    assert "iterated no" not in job.stderr and not list(home.rglob(".seen*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "There is no script missing.py"),
        (["python", "train.py"], "Name the script itself"),
        (["--wach", __file__], "no option --wach"),
        (["-m"], "needs the name of a module"),
        (["--watch", "--check", __file__], "cannot be combined"),
        (["--max-disk", "much", __file__], "max_disk"),
    ],
)
def test_a_mistake_in_the_command_is_named(run, arguments, message):
    status, _, said = run("run", *arguments)
    assert (status, message in said) == (2, True), said
