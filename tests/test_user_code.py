"""file.py:name"""

import sys

import pytest
import torch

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
