"""What the tests run under torchrun: `ranked.py WHAT FOLDER OUTPUT`. Each rank writes what it saw to OUTPUT/RANK."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import SMALL, Numbers, numbers_of

import speedtune

what, folder, output = sys.argv[1:]


def shares():
    """Loaders are built before the group exists, unseeded, and with more workers than shards."""
    torch.manual_seed(int(os.environ["RANK"]))
    names = os.environ["LIBRARIES"].split(",")
    configs = [speedtune.Config(library=name, batch_size=17, num_workers=2) for name in names]
    loaders = {config.library: speedtune.make_loader(folder, config) for config in configs}
    dist.init_process_group("gloo")
    seen = {}
    for name, loader in loaders.items():
        seen[name] = []
        for batch in loader:
            dist.all_reduce(torch.ones(1))
            seen[name].append(numbers_of([batch]))
        loader.close()
    return seen


class Watchful(Numbers):
    def __getitem__(self, index):
        assert "TORCHELASTIC_RUN_ID" not in os.environ and "MASTER_PORT" not in os.environ
        Path(output, f"trial-{os.environ.get('RANK')}-of-{os.environ.get('WORLD_SIZE')}").touch()
        return super().__getitem__(index)


def tune():
    """Before the group exists, a call that fails. Then one with DDP, which outlasts the collectives' timeout."""
    try:
        speedtune.tune(f"{folder}/missing")
    except speedtune.InputError as error:
        problem = str(error)
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
    best = speedtune.tune(Watchful(), model=model, **{**SMALL, "num_workers": 0, "trials": 1})
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=100))
    found = speedtune.load_best(Watchful(), model=model.module)
    rows = [int(row[0]) for rows, _ in best.loader(data=Numbers()) for row in rows]
    return {"problem": problem, "results": [repr(best), repr(found)], "rows": rows, "summary": str(best)}


def frameworks():
    import lightning
    from accelerate import Accelerator

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            seen["lightning"] += numbers_of([batch])
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    seen, model, config = (
        {"lightning": []},
        Model(),
        speedtune.Config(library="webdataset", batch_size=8, num_workers=1),
    )
    model.weight = torch.nn.Parameter(torch.ones(()))
    loader = speedtune.make_loader(folder, config)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", **quiet).fit(model, loader)
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    return seen | {"accelerate": numbers_of(accelerator.prepare(speedtune.make_loader(folder, config)))}


Path(output, os.environ["RANK"]).write_text(json.dumps(globals()[what]()))
dist.barrier()
dist.destroy_process_group()
