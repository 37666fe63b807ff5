"""Tune from the shell with this file's own objects, then run it to train from the result.

speedtune optimize --dataset job.py:Shapes --transform job.py:transform --model job.py:build_model --convert
python job.py
"""

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import transforms as T

import speedtune


class Shapes(torch.utils.data.Dataset):
    """It has no augmentation inside, so --convert may copy it into each library's format."""

    def __len__(self) -> int:
        return 600

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = Image.new("RGB", (32, 32))
        draw = ImageDraw.Draw(image)
        (draw.ellipse if index % 2 else draw.line)([4, 4, 16 + index % 13, 16 + index % 11], fill="orange")
        return image, index % 2


transform = T.Compose([T.RandomCrop(32, padding=2), T.RandomHorizontalFlip(), T.ToTensor()])


def build_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 8 * 8, 2))


if __name__ == "__main__":
    model = build_model()
    loader = speedtune.load_best(Shapes(), transform=transform, model=model, convert=True).loader()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
        print(f"Epoch {epoch}: loss {loss.item():.4f} with {loader.config}")
