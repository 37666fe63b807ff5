"""From a folder as it is to a plain loop: some classes, no bad files, loader.json, validation and a resumed epoch.

The first argument may also be WebDataset shards, as 'shard-{000..127}.tar', or a Deep Lake dataset.
"""

import argparse

from torchvision import transforms as T

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("validation")
parser.add_argument("--classes", help="such as dog,truck")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--cutoff", type=float, default=1.0)
arguments = parser.parse_args()

data = {
    "transform": T.Compose([T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.ToTensor()]),
    "classes": arguments.classes,
    "skip_bad": True,
}
best = speedtune.tune(arguments.train, **data, batch_size=16, trials=arguments.trials, cutoff=arguments.cutoff)
print(best)
best.save("loader.json")

train = best.loader()
for _ in train:
    checkpoint = {"loader": train.state_dict()}  # beside the model's and the optimiser's, for torch.save
    break

# After a restart, perhaps on a machine with no store:
train = speedtune.make_loader(arguments.train, "loader.json", **data)
train.load_state_dict(checkpoint["loader"])
print(f"Resumed: {sum(1 for _ in train)} of {len(train)} batches were left")

plain = T.Compose([T.Resize(32), T.CenterCrop(32), T.ToTensor()])
validation = best.loader(data=arguments.validation, transform=plain, shuffle=False, pad=False)
print(f"Validation labels: {sorted({label for _, labels in validation for label in labels.tolist()})}")
