"""Tune a loader for COCO annotations, and train a small Faster R-CNN for a few steps from it."""

import argparse
import itertools

import torch
import torchvision
from torchvision.transforms import v2

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("annotations", help="such as instances_val2017.json")
parser.add_argument("--images", help="their folder, if it is not beside that file")
parser.add_argument("--classes", help="such as pizza,couch,cat")
parser.add_argument("--trials", type=int, default=15)
parser.add_argument("--cutoff", type=float, default=1.0)
arguments = parser.parse_args()

transform = v2.Compose([v2.Resize(160), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
best = speedtune.tune(
    arguments.annotations,
    data_dir=arguments.images,
    classes=arguments.classes,
    transform=transform,
    trials=arguments.trials,
    cutoff=arguments.cutoff,
)
print(best)

loader = best.loader()
model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
    weights_backbone=None, num_classes=len(loader.dataset.classes), min_size=160, box_batch_size_per_image=32
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
for images, targets in itertools.islice(loader, 3):
    optimizer.zero_grad()
    (loss := sum(model(images, targets).values())).backward()
    optimizer.step()
    print(f"{len(images)} images, {sum(len(target['boxes']) for target in targets)} boxes: loss {loss.item():.3f}")
