"""Tune a DataLoader of variable-length clips, with its sampler and collate_fn, under the job's own training step."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=10)
parser.add_argument("--cutoff", type=float, default=1.0)
arguments = parser.parse_args()


class Tones(Dataset):
    """Low tones are common and high ones rare."""

    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> dict:
        high = index % 10 == 0
        wave = torch.sin(torch.arange(4000 + 10 * index) * (1.0 if high else 0.1))
        spectrum = torch.stft(
            wave + 0.1 * torch.randn_like(wave), 64, window=torch.hann_window(64), return_complex=True
        )
        return {"frames": spectrum.abs().T, "label": int(high), "name": f"clip {index}"}


def collate(samples: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
    frames = nn.utils.rnn.pad_sequence([sample["frames"] for sample in samples], batch_first=True)
    return frames, torch.tensor([sample["label"] for sample in samples])


model = nn.Linear(33, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


def step(batch: tuple[torch.Tensor, torch.Tensor]) -> float:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch[0].mean(dim=1)), batch[1])
    loss.backward()
    optimizer.step()
    return loss.item()


balanced = WeightedRandomSampler([9.0 if index % 10 == 0 else 1.0 for index in range(400)], 400)
loader = DataLoader(Tones(), batch_size=16, sampler=balanced, collate_fn=collate, drop_last=True, num_workers=1)

# Trials train a copy, so the model and the optimiser are still untouched afterwards.
best = speedtune.tune(loader, step=step, max_memory="4GB", trials=arguments.trials, cutoff=arguments.cutoff)
print(best)

loader = best.loader()
for epoch in range(3):
    print(f"Epoch {epoch}: loss {sum(map(step, loader)) / len(loader):.4f}")
