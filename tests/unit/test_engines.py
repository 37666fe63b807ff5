"""How an engine is chosen, loaded and fallen back from. What each must deliver is in the conformance suite."""

import subprocess
import sys

import pytest
from helpers import SMALL, assert_one_epoch, config_for, studies
from torchvision import transforms as T

import speedtune
from speedtune.engines.compiled import CompiledEngine

COMPILED = config_for("torch", layout="decoded", options={"engine": "compiled"})


def test_an_unknown_engine_is_refused_by_name(numbered):
    with pytest.raises(speedtune.SpeedtuneError, match=r"compilled.*compiled"):
        speedtune.make_loader(numbered, config_for("torch", layout="decoded", options={"engine": "compilled"}))


def test_a_loader_whose_engine_does_not_load_goes_on_with_numpy(numbered, monkeypatch):
    def load(self):
        raise ImportError("Numba needs NumPy 1.0 or less")

    monkeypatch.setattr(CompiledEngine, "load", load)
    with pytest.warns(UserWarning, match=r"slower numpy engine.*needs NumPy 1\.0.*pip install --upgrade numba"):
        loader = speedtune.make_loader(numbered, COMPILED, transform=T.ToTensor())
    with loader:
        assert loader.config.options["engine"] == "numpy"
        assert_one_epoch(loader)


@pytest.mark.slow
def test_a_search_goes_on_with_numpy_where_numba_crashes(numbered, tmp_path, monkeypatch, new_interpreter):
    (tmp_path / "numba.py").write_text("import ctypes; ctypes.string_at(0)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    best = speedtune.tune(numbered, **{**SMALL, "trials": 5})
    assert any("compiled" in name and "Segmentation fault" in why for name, why in best._record.left_out.items())
    assert {trial.state.name for trial in studies()[0].trials} <= {"COMPLETE", "PRUNED"}
    assert {trial.params.get("engine") for trial in studies()[0].trials} - {None} == {"numpy"}


@pytest.mark.slow
def test_a_second_process_compiles_nothing(numbered):
    CompiledEngine().load()
    script = f"""
import numba.core.event, speedtune
from speedtune import Config
with numba.core.event.install_recorder("numba:compile") as recorder:
    config = Config(library="torch", layout="decoded", batch_size=8, num_workers=0, options={COMPILED.options!r})
    loader = speedtune.make_loader({str(numbered)!r}, config)
    print(len(list(loader)), loader.config.options["engine"], len(recorder.buffer))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.split() == ["13", "compiled", "0"], run.stderr
