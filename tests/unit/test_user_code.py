"""file.py:name"""

import runpy
import sys
import textwrap

import pytest
import torch
from helpers import further

from speedtune import InputError
from speedtune.system.user_code import load_object

SCRIPT = """
import argparse, dataclasses, torch
from neighbour import SIZE
argparse.ArgumentParser().parse_args()
print("loading")
numbers = list(range(SIZE))
def double(values): return values * 2
def build(width=3): return torch.nn.Linear(width, 1)
def broken(): return 1 / 0
@dataclasses.dataclass
class Data:
    count: int = 5
if __name__ == "__main__":
    raise SystemExit("trained")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour.py").write_text("SIZE = 4")
    (tmp_path / "random.py").write_text(SCRIPT)
    return tmp_path / "random.py"


def test_values_are_taken_and_factories_are_called(script, capsys):
    assert load_object(f"{script}:numbers") == [0, 1, 2, 3]
    assert load_object(f"{script}:double")(2) == 4
    assert isinstance(load_object(f"{script}:build"), torch.nn.Linear)
    assert load_object(f"{script}:Data").count == 5
    assert capsys.readouterr() == ("", "loading\n")


@pytest.mark.parametrize(
    ("spec", "message"),
    [("random.py:nubmers", "Did you mean 'numbers'"), ("random.py:broken", "line 9: ZeroDiv"), ("no.py:x", "no file")],
)
def test_a_mistake_is_named(script, spec, message):
    with pytest.raises(InputError, match=message):
        load_object(f"{script.parent}/{spec}")


TRAIN = """
import time, torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.zeros(2) + index
def make():
    return torch.utils.data.DataLoader(Data(), 8)
loader = make()
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["loader", further("make")])
def test_the_summary_names_the_scripts_slow_line_and_its_last_lines_work_there(tmp_path, run, monkeypatch, name):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "train.py").write_text(TRAIN)
    flags = ["--libraries", "torch", "--num-workers", "0", "--cutoff", "0.05", "--trials", "1"]
    said = run("optimize", "--dataset", f"{script}:{name}", *flags)[1]
    assert "train.py:7 time.sleep(0.004)" in said and len(said.splitlines()) <= 25
    assert "Pipeline  inside your Dataset" in run("optimize", "--dataset", f"{script}:{name}", *flags, "--verbose")[1]
    script.write_text(TRAIN + textwrap.dedent(said.partition("in your training script:")[2]))
    assert len(list(runpy.run_path(str(script), run_name="__main__")["loader"])) == 2
