"""Train with Lightning from a tuned loader. Its checkpoints hold the loader's position."""

import argparse

import lightning
import torch
from torch import nn
from torchvision import transforms as T

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="an image folder")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--cutoff", type=float, default=1.0)
arguments = parser.parse_args()

transform = T.Compose([T.Resize((32, 32)), T.ToTensor()])
best = speedtune.tune(
    arguments.data, transform=transform, batch_size=16, trials=arguments.trials, cutoff=arguments.cutoff
)


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, classes))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.002)


train, validation = best.loader(), best.loader(shuffle=False)
trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Classifier(len(train.dataset.classes)), train, validation)
print(f"{trainer.global_step} steps, accuracy on the training data {trainer.callback_metrics['accuracy']:.0%}")
