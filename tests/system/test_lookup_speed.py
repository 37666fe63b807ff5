import subprocess
import sys

import pytest
from helpers import SMALL

import speedtune


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_a_stored_result_is_found_without_the_slow_imports(numbered):
    best = speedtune.tune(numbered, **SMALL)
    script = f"""
import sys, speedtune
found = [speedtune.load_best({str(numbered)!r}), speedtune.tune({str(numbered)!r}, **{SMALL})]
slow = {{"torchvision", "optuna", "alembic", "numba"}}
print(*(each.samples_per_second for each in found), slow & sys.modules.keys())
print(len(list(found[0].loader())))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == f"{best.samples_per_second} {best.samples_per_second} set()\n13\n", run.stderr
