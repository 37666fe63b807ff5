"""How keys.json, positions.json and batches.npz were written: `python record.py`, with release 0.1 installed."""

import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from jobs import STEPS, jobs, values_in, write_data

import speedtune
import speedtune.api

HERE = Path(__file__).parent
MACHINE = {"cpu": "A CPU", "cores": 4, "memory_gib": 16, "accelerator": None}
CALLS = {
    "defaults": {},
    "everything": {
        **{"model": "resnet18", "ranks": 2, "epochs": 3, "libraries": "torch,webdataset", "batch_size": [4, 8]},
        **{"num_workers": 1, "prefetch": [2, 4], "space": "quick", "trials": 7, "cutoff": 0.5, "cutoff_batches": 9},
        **{"timeout": 600, "hang_timeout": 30, "tolerance": 1, "max_memory": "2GB", "max_disk": "1GB"},
        **{"seed": 5, "name": "a name"},
    },
}
EVERY_LIBRARY = [
    {"library": library, "layout": layout, "num_workers": 2}
    for library in ("torch", "torchdata", "webdataset", "deeplake", "squirrel", "ffcv", "dali")
    for layout in ("decoded", "encoded")
]
PER_SAMPLE = {"library": "torch", "layout": "source", "options": {"transform": "sample"}}
IN_PLACE, DECODED = {"library": "torch", "layout": "source"}, {"library": "torch", "layout": "decoded"}
SETTINGS = {
    **{f"{version} {name}": [DECODED] for version in ("v1", "v2") for name in STEPS},
    "crop": [PER_SAMPLE, IN_PLACE, *EVERY_LIBRARY],
    "resized crop": [PER_SAMPLE, *EVERY_LIBRARY],
    "ImageFolder": [DECODED],
    "DataLoader": [PER_SAMPLE, DECODED],
    "uint8 tensors": [IN_PLACE, DECODED],
    "other tensors": [IN_PLACE],
    "own Dataset": [IN_PLACE, {**IN_PLACE, "num_workers": 2}],
    "own Dataset, converted": [IN_PLACE, DECODED],
    "own samples": [IN_PLACE, {"library": "torchdata", "num_workers": 2}],
    "IterableDataset": [IN_PLACE],
    "COCO": [PER_SAMPLE, DECODED],
    "COCO, resized crop": [PER_SAMPLE, *EVERY_LIBRARY[::2]],
    "COCO, ColorJitter": [PER_SAMPLE, DECODED],
    "CocoDetection": [IN_PLACE],
}


class Asked(Exception):
    pass


def keys_of(data, keywords):
    def search(request, store):
        raise Asked({"workload": vars(request.workload), "study": request.study_key, "request": request.key})

    with (
        patch("speedtune.api._search", search),
        patch("speedtune.api.usable_cores", lambda ranks: 4 // ranks),
        patch("speedtune.store.lookup.machine_identity", lambda: MACHINE),
        patch("speedtune.store.lookup.storage_kind", lambda path: "local" if path else "memory"),
    ):
        try:
            speedtune.tune(data, **keywords)
        except Asked as asked:
            return asked.args[0]


def main(root):
    os.environ["SPEEDTUNE_HOME"] = str(root / "home")
    every = jobs(write_data(root))
    calls = [*((name, "defaults") for name in every), ("crop", "everything")]
    keys = [
        {"job": name, "call": CALLS[call], **keys_of(every[name][0], every[name][1] | CALLS[call])}
        for name, call in calls
    ]
    positions, batches = [], []
    for name, settings in SETTINGS.items():
        for setting in settings:
            config = speedtune.Config(batch_size=3, **setting)
            with speedtune.make_loader(every[name][0], config, seed=7, **every[name][1]) as loader:
                list(loader)
                rest = iter(loader)
                next(rest), next(rest)
                positions.append({"job": name, "state": loader.state_dict()})
                batches.append(values_in([*rest, next(iter(loader))]))
    for file, rows in (("keys.json", keys), ("positions.json", positions)):
        (HERE / file).write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    np.savez_compressed(HERE / "batches.npz", *batches)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
