"""How the files beside this one were written: `python record.py`, with commit 605edc2 installed."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import jobs, train, write_data

import speedtune
from speedtune import profiling

HERE = Path(__file__).parent
CALL = {"trials": 5, "cutoff": 0.3, "libraries": "torch", "num_workers": [1, 2], "prefetch": 2, "batch_size": 4}
IN_PLACE = {"library": "torch", "layout": "source"}
SETTINGS = {
    "photos": [
        {"library": "torch", "layout": "decoded", "options": {"engine": "compiled"}},
        {"library": "torchdata", "layout": "decoded", "options": {"engine": "numpy"}},
        {**IN_PLACE, "options": {"reuse": "reads", "engine": "compiled"}},
        {**IN_PLACE, "options": {"reuse": "transforms", "engine": "compiled"}},
    ],
    "features": [{**IN_PLACE, "options": {"reuse": "fixed"}}],
    "stream": [{**IN_PLACE, "options": {"reuse": "reads"}}],
    "own step": [{**IN_PLACE, "options": {"reuse": "fixed", "engine": "compiled"}}],
    "fold": [{"library": "webdataset", "layout": "decoded"}, {"library": "torch", "layout": "decoded"}],
}


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "speedtune", *map(str, arguments)], check=True, stdout=-1).stdout


def main(folder):
    os.environ["SPEEDTUNE_HOME"] = str(folder / "home")
    every, store, states, results = jobs(root := write_data(folder / "images")), folder / "speedtune.db", [], {}
    for name in ("photos", "features", "stream", "own step"):
        best = speedtune.tune(every[name], storage=store, name=name, **CALL)
        best.save(HERE / f"loader-{name.replace(' ', '-')}.json")
        results[name] = json.loads(command("best", "--storage", store, "--name", name, "--json"))
    with speedtune.enable(storage=store):
        train(root, 25)
    results["run"] = json.loads(command("best", "--storage", store, "--json"))
    with sqlite3.connect(store) as database:
        database.execute("PRAGMA journal_mode = DELETE")
    for name, settings in SETTINGS.items():
        for setting in settings:
            config = speedtune.Config(batch_size=4, num_workers=1, **setting)
            with speedtune.make_loader(every[name], config, seed=7) as loader:
                list(loader)
                rest = iter(loader)
                next(rest), next(rest)
                state = loader.state_dict()
                states.append({"job": name, "state": state, "rest": [y.tolist() for _, y in [*rest, *loader]]})
    profile = profiling.as_json(speedtune.profile(every["photos"]))
    for file, content in (("states", states), ("results", results), ("call", CALL), ("profile", profile)):
        (HERE / f"{file}.json").write_text(json.dumps(content).replace(str(folder), "/data") + "\n")
    shutil.copy(store, HERE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
