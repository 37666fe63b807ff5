"""Unedited training scripts through the command itself: the same batches, and the same weights at the end."""

import pytest
from helpers import further
from oracle import TORCHRUN, assert_same_script

pytestmark = pytest.mark.slow
FUSED = {"decode", "resize", "to_tensor", "hits"}

SHARED = """
import sys
import torch
from observing import plainly, save, seed_all
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

seed_all()
steps = [T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ColorJitter(0.2, 0.2), T.ToTensor()]
steps.append(T.Normalize([0.5], [0.2]))
dataset, seen = ImageFolder(sys.argv[1], T.Compose(steps)), []
layers = torch.nn.Conv2d(3, 4, 16, 16), torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(64, 3)
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def loss_of(model, batch):
    seen.append(plainly(batch))
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

def train(model, optimizer, loader, backward=torch.Tensor.backward):
    for epoch in range(3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            backward(loss_of(model, batch))
            optimizer.step()
    save((seen, plainly(model.state_dict())))
"""

PLAIN = SHARED + "train(model, optimizer, DataLoader(dataset, 6, shuffle=True, num_workers=2))"

LIGHTNING = f"""
import lightning
{SHARED}
class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(dataset, 6, shuffle=True, num_workers=2, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(dataset, 12)

class Model(lightning.LightningModule):
    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        loss_of(self.model, batch)

    def configure_optimizers(self):
        return optimizer

(module := Model()).model = model
lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, val_check_interval=0.5).fit(module, Data())
save((seen, plainly(model.state_dict())))
"""

FABRIC = f"""
from lightning.fabric import Fabric
{SHARED}
def main(fabric):
    loader = fabric.setup_dataloaders(DataLoader(dataset, 6, shuffle=True, num_workers=2))
    train(*fabric.setup(model, optimizer), loader, fabric.backward)

Fabric(accelerator="cpu").launch(main)
"""

ACCELERATE = f"""
from accelerate import Accelerator
{SHARED}
accelerator = Accelerator(cpu=True)
train(*accelerator.prepare(model, optimizer, DataLoader(dataset, 6, shuffle=True, num_workers=2)), accelerator.backward)
"""

TRAINER = f"""
import transformers
{SHARED}
class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return loss_of(model, [inputs["pixel_values"], inputs["labels"]])

def collate(rows):
    return {{"pixel_values": torch.stack([row[0] for row in rows]), "labels": torch.tensor([row[1] for row in rows])}}

arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, dataloader_num_workers=2, use_cpu=True,
    report_to=[], remove_unused_columns=False,
)
Trainer(model, arguments, collate, dataset).train()
save((seen, plainly(model.state_dict())))
"""

TIMM = f"""
import timm.data
{SHARED}
loader = timm.data.create_loader(
    timm.data.create_dataset("", sys.argv[1]), (3, 64, 64), 6, is_training=True, auto_augment="rand-m9-mstd0.5-inc1",
    interpolation="random", re_prob=0.5, re_mode="pixel", num_workers=2, device=torch.device("cpu"),
    use_prefetcher=sys.argv[2] == "prefetcher", use_multi_epochs_loader=sys.argv[2] == "multi_epochs",
)
train(model, optimizer, loader)
"""

RANKS = f"""
{SHARED}
torch.distributed.init_process_group("gloo")
alike = [plainly(batch) for batch in DataLoader(dataset, 6, shuffle=True, num_workers=2)]
save(alike, "result-alike")
loader = DataLoader(dataset, 6, sampler=torch.utils.data.DistributedSampler(dataset), num_workers=1)
train(torch.nn.parallel.DistributedDataParallel(model), optimizer, loader)
torch.distributed.destroy_process_group()
"""

START_METHODS = f"""
{SHARED}
if __name__ == "__main__":
    from observing import epochs
    workers = dict(num_workers=1, multiprocessing_context=sys.argv[2], persistent_workers=True)
    save(epochs(DataLoader(dataset, 6, shuffle=True, **workers)))
"""


@pytest.mark.parametrize("name", ["PLAIN", "LIGHTNING", "FABRIC", "ACCELERATE", "TRAINER"])
def test_a_framework_trains_the_same_model(name, photos, tmp_path):
    assert_same_script(tmp_path, globals()[name], photos, features={*FUSED, "draws", "enhance", "handover"})


@pytest.mark.parametrize("kind", ["prefetcher", further("plain"), further("multi_epochs")])
def test_timm_trains_the_same_model_with_rand_augment(kind, photos, tmp_path):
    assert_same_script(tmp_path, TIMM, photos, kind, features={*FUSED, "affine", "levels"})


def test_two_ranks_train_the_same_model_and_agree_where_they_are_seeded_alike(photos, tmp_path):
    results = assert_same_script(tmp_path, RANKS, photos, features=FUSED, launcher=TORCHRUN)
    alike, other, (first, _), (second, _) = results
    assert alike == other
    assert (first[0] != second[0], first[1] == second[1]) == (True, True)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_are_joined(method, photos, tmp_path):
    assert_same_script(tmp_path, START_METHODS, photos, method, features={*FUSED, "handover"})
