"""How the kernels are chosen, loaded and fallen back from."""

import subprocess
import sys

import pytest
from helpers import SMALL, assert_one_epoch, config_for, studies
from torchvision import transforms as T

import speedtune
from speedtune.engines import kit

COMPILED = config_for("torch", layout="decoded", options={"engine": "compiled"})


@pytest.fixture
def broken_numba(tmp_path, monkeypatch):
    """Nothing has been compiled yet, and Numba crashes, here and in every process that the test starts."""
    (tmp_path / "numba.py").write_text("import ctypes; ctypes.string_at(0)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "llvmlite").mkdir()  # Another install of it has other kernels.
    (tmp_path / "llvmlite" / "__init__.py").write_text("import numba")


def test_an_unknown_engine_is_refused_by_name(numbered):
    with pytest.raises(speedtune.SpeedtuneError, match=r"compilled.*compiled"):
        speedtune.make_loader(numbered, config_for("torch", layout="decoded", options={"engine": "compilled"}))


@pytest.mark.parametrize("options", [{}, {"engine": "numpy"}])
def test_a_setting_with_no_engine_or_one_that_is_gone_gets_the_kernels(numbered, options):
    with speedtune.make_loader(numbered, config_for("torch", layout="decoded", options=options)) as loader:
        assert loader.config.options["engine"] == "compiled"
        assert_one_epoch(loader)


@pytest.mark.slow
def test_a_loader_whose_kernels_do_not_compile_goes_on_with_the_users_steps(numbered, broken_numba, monkeypatch):
    monkeypatch.setattr(kit, "available", lambda looks_now=False: None)
    with pytest.warns(UserWarning, match=r"your own steps.*compiler crashed.*pip install --upgrade numba"):
        loader = speedtune.make_loader(numbered, COMPILED, transform=T.ToTensor())
    with loader:
        assert loader.config.options["engine"] == "python"
        assert_one_epoch(loader)


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_a_search_goes_on_with_the_users_steps_where_numba_crashes(numbered, broken_numba, new_interpreter):
    best = speedtune.tune(numbered, **{**SMALL, "trials": 5})
    assert any("compiled" in name and "compiler crashed" in why for name, why in best._record.left_out.items())
    assert {trial.state.name for trial in studies()[0].trials} <= {"COMPLETE", "PRUNED"}
    assert {trial.params.get("engine") for trial in studies()[0].trials} - {None} == {"python"}


@pytest.mark.slow
def test_a_second_process_does_not_even_import_the_compiler(numbered, kernels):
    script = f"""
import sys, speedtune
config = speedtune.Config(library="torch", layout="decoded", batch_size=8)
loader = speedtune.make_loader({str(numbered)!r}, config)
print(len(list(loader)), loader.config.options["engine"], "numba" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.split() == ["13", "compiled", "False"], run.stderr
    assert "Compiling" not in run.stderr
