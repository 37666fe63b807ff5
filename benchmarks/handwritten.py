"""speedtune's FFCV and DALI loaders against pipelines written by hand from those libraries' stock operations.

Both sides deliver shuffled, augmented, normalised float32 NCHW batches that the caller may keep, on two threads.
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import MEAN, STD, Workload, alternate, files_of, parse_workloads, rate, ratio, row
from torchvision.datasets import ImageFolder

import speedtune

TARGET = 0.85
THREADS, PREFETCH = 2, 2


class HandFFCV:
    def __init__(self, workload: Workload, folder: Path) -> None:
        from ffcv import transforms as ops
        from ffcv.fields import IntField, RGBImageField, decoders
        from ffcv.loader import Loader, OrderOption
        from ffcv.writer import DatasetWriter

        path = str(folder / f"{workload.name}.beton")
        fields = {"image": RGBImageField("raw"), "label": IntField()}
        DatasetWriter(path, fields, num_workers=THREADS).from_indexed_dataset(ImageFolder(workload.root))
        if workload.name == "cifar10":
            crop = [decoders.SimpleRGBImageDecoder(), ops.RandomTranslate(4)]
        else:
            crop = [decoders.RandomResizedCropRGBImageDecoder((224, 224))]
        normalize = ops.NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, np.float32)
        pipelines = {"image": [*crop, ops.RandomHorizontalFlip(), normalize], "label": [decoders.IntDecoder()]}
        self._loader = Loader(
            path,
            workload.batch_size,
            THREADS,
            order=OrderOption.RANDOM,
            pipelines=pipelines,
            drop_last=False,
            batches_ahead=THREADS * PREFETCH,
        )

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        try:
            for images, labels in batches:
                # One copy takes the batch out of FFCV's ring of buffers and puts the channels first.
                yield torch.from_numpy(images.transpose(0, 3, 1, 2).copy()), torch.from_numpy(labels[:, 0].copy())
        finally:
            batches.close()


class HandDALI:
    def __init__(self, workload: Workload, folder: Path) -> None:
        from nvidia.dali import Pipeline, fn, types

        paths, labels = zip(*ImageFolder(workload.root).samples, strict=True)
        self._batches = -(-len(paths) // workload.batch_size)
        self._pipeline = Pipeline(workload.batch_size, THREADS, None, prefetch_queue_depth=THREADS * PREFETCH)
        with self._pipeline:
            data, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True, dont_use_mmap=True)
            if workload.name == "cifar10":
                corner = fn.random.uniform(values=list(range(-4, 5)), shape=2, dtype=types.INT32)
                images = fn.decoders.image(data)
                images = fn.slice(images, start=corner, shape=(32, 32), axes=(0, 1), out_of_bounds_policy="pad")
            else:
                images = fn.decoders.image_random_crop(
                    data, random_area=(0.08, 1.0), random_aspect_ratio=(3 / 4, 4 / 3)
                )
                images = fn.resize(images, size=(224, 224))
            mean, std = ([255 * value for value in values] for values in (MEAN, STD))
            images = fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip())
            self._pipeline.set_outputs(images, label)
        self._pipeline.build()

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._batches):
            images, labels = (torch.from_dlpack(output.as_tensor()) for output in self._pipeline.run())
            yield images, labels[:, 0].long()


def main() -> int:
    workloads, arguments = parse_workloads(__doc__)
    worst = np.inf
    row("Workload", "Library", "By hand, samples/s", "speedtune, samples/s", "Ratio")
    for workload in workloads:
        for library, layout, by_hand in [("dali", "source", HandDALI), ("ffcv", "decoded", HandFFCV)]:
            config = speedtune.Config(
                library=library, layout=layout, batch_size=workload.batch_size, num_workers=THREADS, prefetch=PREFETCH
            )
            with tempfile.TemporaryDirectory() as folder, speedtune.make_loader(workload.dataset(), config) as ours:
                loaders = {"hand": by_hand(workload, Path(folder)), "ours": ours}
                kinds = {
                    tuple((part.shape, part.dtype, part.stride()) for part in next(iter(each)))
                    for each in loaders.values()
                }
                assert len(kinds) == 1, kinds
                files = {
                    "hand": workload.root if layout == "source" else Path(folder),
                    "ours": files_of(ours, workload),
                }
                runs = {name: partial(rate, loader, files[name], arguments.seconds) for name, loader in loaders.items()}
                rates = alternate(runs, arguments.rounds)
            middle, shown = ratio(rates["ours"], rates["hand"])
            worst = min(worst, middle)
            row(
                workload.name,
                f"{library} ({layout})",
                *(f"{statistics.median(each):,.0f}" for each in rates.values()),
                shown,
            )
    print(f"The lowest ratio is {worst:.2f}; the target is {TARGET}.")
    return int(worst < TARGET)


if __name__ == "__main__":
    sys.exit(main())
