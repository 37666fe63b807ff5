"""Find the fastest CIFAR-10 loader on this machine and store it. Then run train_cifar10.py."""

import argparse

import speedtune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", help="where CIFAR-10 is, or is downloaded to")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--cutoff", type=float, default=2.0)
arguments = parser.parse_args()

# Batch size changes what a model learns, so a real job usually pins it.
best = speedtune.tune(
    "cifar10", data_dir=arguments.data_dir, batch_size=128, trials=arguments.trials, cutoff=arguments.cutoff
)
print(best)
