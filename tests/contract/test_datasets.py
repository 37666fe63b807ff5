"""Dataset objects: the recognised ones are taken apart, and all give what a plain DataLoader gives."""

import random
import threading

import numpy as np
import psutil
import pytest
import torch
from helpers import Numbers, wait_until
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as T

from speedtune import Config, InputError, SpeedtuneError, UnsupportedError, make_loader
from speedtune.cache.store import Cache

TRANSFORM = T.Compose([T.CenterCrop(20), T.ToTensor(), T.Normalize([0.5], [0.25])])


def in_memory(kind, shape):
    """A real torchvision dataset, filled without its download."""
    dataset = kind.__new__(kind)
    datasets.VisionDataset.__init__(dataset, "unused", transform=TRANSFORM)
    pixels, labels = np.random.default_rng(0).integers(0, 256, (30, *shape), np.uint8), list(range(30))
    dataset.data, dataset.targets = (
        (pixels, labels) if len(shape) == 3 else (torch.tensor(pixels), torch.tensor(labels))
    )
    if kind is datasets.QMNIST:
        dataset.compat, dataset.targets = True, dataset.targets[:, None].repeat(1, 8)
    return dataset


def edited(root):
    dataset = datasets.ImageFolder(root, TRANSFORM)
    dataset.samples = [(path, 7 - label) for path, label in dataset.samples[::-3]]
    return dataset


class Renamed(datasets.ImageFolder):
    def describe(self):
        return "adds a method, and reads as its parent does"


class Inverting(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return -image, label


RECOGNISED = {
    "ImageFolder": lambda root: datasets.ImageFolder(root, TRANSFORM),
    "edited samples": edited,
    "harmless subclass": lambda root: Renamed(root, TRANSFORM),
    "target_transform": lambda root: datasets.ImageFolder(root, TRANSFORM, lambda label: torch.eye(5)[label]),
    "nested subsets": lambda root: Subset(Subset(edited(root), torch.arange(30)), [5, -1, 5, 0]),
    "random_split": lambda root: torch.utils.data.random_split(in_memory(datasets.CIFAR10, (32, 32, 3)), [20, 10])[0],
    "CIFAR100": lambda root: in_memory(datasets.CIFAR100, (32, 32, 3)),
    **{
        kind.__name__: lambda root, kind=kind: in_memory(kind, (28, 28))
        for kind in (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST, datasets.EMNIST, datasets.QMNIST)
    },
    "uint8 tensors": lambda root: TensorDataset(torch.randint(256, (20, 3, 8, 8), dtype=torch.uint8), torch.arange(20)),
}
OPAQUE = {
    "its own code": lambda root: Inverting(root, TRANSFORM),
    "its own loader": lambda root: datasets.ImageFolder(
        root, TRANSFORM, loader=lambda path: Image.open(path).rotate(90)
    ),
    "not uint8 images": lambda root: Subset(TensorDataset(torch.rand(20, 5), torch.rand(20), torch.arange(20)), [3, 9]),
    "Numbers reads": lambda root: Numbers(),
}


def assert_as_dataloader(dataset, **config):
    with make_loader(dataset, Config(batch_size=7, **config), shuffle=False) as loader:
        torch.testing.assert_close(list(loader), list(DataLoader(dataset, 7)))
        assert loader.dataset is dataset


@pytest.mark.parametrize("layout", ["source", "decoded"])
@pytest.mark.parametrize("name", RECOGNISED)
def test_a_recognised_dataset_can_be_copied_and_stays_the_same(numbered, name, layout):
    assert_as_dataloader(RECOGNISED[name](numbered), library="torch", layout=layout)


@pytest.mark.parametrize("why", OPAQUE)
def test_an_opaque_dataset_is_read_in_place_and_never_copied(numbered, why):
    dataset = OPAQUE[why](numbered)
    for library in ("torch", "torchdata"):
        assert_as_dataloader(dataset, library=library, num_workers=2)
    # No release has stored a copying setting for tensors, so none needs its nearest.
    told = pytest.raises if "uint8" in why else pytest.warns
    with told(UnsupportedError if "uint8" in why else UserWarning, match=f"{why}.*convert=True"):
        assert make_loader(dataset, Config(library="webdataset", batch_size=4)).config.layout == "source"
    assert not Cache().root.exists() or all(entry.name.startswith("calls-") for entry in Cache().entries())


def test_samples_may_be_dicts_with_text():
    samples = [{"x": torch.ones(2) * index, "name": f"n{index}"} for index in range(3)]
    (batch,) = make_loader(samples, Config(library="torch", batch_size=4, num_workers=1), shuffle=False)
    assert (batch["name"], batch["x"].shape) == (["n0", "n1", "n2"], (3, 2))


@pytest.mark.parametrize("library", ["torch", "torchdata", "webdataset"])
def test_the_users_random_streams_differ_by_batch_and_epoch_and_repeat_by_seed(numbered, library):
    def draws(image):
        return torch.tensor([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64)])

    def two_epochs():
        config = Config(library=library, batch_size=8, num_workers=2)
        with make_loader(numbered, config, transform=draws, seed=3) as loader:
            return torch.cat([values for _ in range(2) for values, _ in loader])

    values = two_epochs()
    assert len(values.unique()) == values.numel()
    assert torch.equal(values, two_epochs())


@pytest.mark.parametrize("library", ["torch", "torchdata"])
@pytest.mark.parametrize(("fault", "message"), [("raise", "is unreadable"), ("die", "(?i)killed|died|exited")])
def test_a_workers_error_or_death_reaches_the_caller(library, fault, message):
    config = Config(library=library, batch_size=4, num_workers=2, prefetch=4)
    with make_loader(Numbers(fault), config) as loader, pytest.raises(Exception, match=message):
        list(loader)


def test_workers_limit_their_thread_pools():
    import threadpoolctl

    def most_threads(sample):
        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

    before = most_threads(None)
    for library in ("torch", "torchdata"):
        with make_loader(
            [1, 2], Config(library=library, batch_size=2, num_workers=1), transform=most_threads
        ) as loader:
            assert next(iter(loader)).tolist() == [1, 1]
    assert most_threads(None) == before


def test_limiting_them_starts_no_thread():
    def native_threads(_=None):
        return psutil.Process().num_threads() - threading.active_count()

    def multiply(sample):
        wait_until(lambda: native_threads() <= as_stock, 10)  # one that has just ended is still counted
        return (np.ones((300, 300)) @ np.ones(300))[0]

    (as_stock,) = DataLoader([1], num_workers=1, collate_fn=native_threads)  # some libraries start one at a fork
    with make_loader([1], Config(library="torch", batch_size=1, num_workers=1), transform=multiply) as loader:
        assert next(iter(loader)).item() == 300


def test_torch_manual_seed_makes_an_unseeded_loader_repeat():
    def order(seed):
        torch.manual_seed(seed)
        return next(iter(make_loader(range(50), Config(library="torch", batch_size=50)))).tolist()

    assert order(1) == order(1) != order(2)


def test_hub_is_deeplake():
    from speedtune.libraries.registry import canonical_name

    assert canonical_name("hub") == canonical_name("DeepLake") == "deeplake"


def test_mistakes_are_named(numbered):
    config = Config(library="torch", batch_size=4)
    with pytest.raises(InputError, match="Keep one"):
        make_loader(datasets.ImageFolder(numbered, TRANSFORM), config, transform=T.ToTensor())
    with pytest.raises(InputError, match="not a generator"):
        make_loader((number for number in range(3)), config)
    with pytest.raises(InputError, match="no samples"):
        make_loader(Numbers(count=0), config)
    with pytest.raises(InputError, match="persistent"):
        make_loader(numbered, Config(library="torch", batch_size=4, options={"persistant": True}))
    with pytest.raises(UnsupportedError, match="no source layout"):
        make_loader(numbered, Config(library="webdataset", batch_size=4, layout="source"))
    with pytest.raises(SpeedtuneError, match="prepare=True"):
        make_loader(numbered, Config(library="webdataset", batch_size=4), prepare=False)
    loader = make_loader(numbered, config)
    next(iter(loader))
    with pytest.raises(InputError, match="mid-epoch"):
        make_loader(numbered, config, shuffle=False).load_state_dict(loader.state_dict())
    loader.close()
    with pytest.raises(SpeedtuneError, match="closed"):
        iter(loader)


@pytest.mark.parametrize("library", ["torch", "torchdata"])
def test_workers_see_what_changes_between_epochs(library):
    dataset = [0, 0]
    config = Config(
        library=library, batch_size=8, num_workers=1, options={"persistent": True} if library == "torch" else {}
    )
    with make_loader(dataset, config) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 0]]
        dataset[:] = [1, 1, 1]
        assert [batch.tolist() for batch in loader] == [[1, 1, 1]]


def test_the_default_dtype_is_honoured(numbered):
    torch.set_default_dtype(torch.float64)
    try:
        assert_as_dataloader(datasets.ImageFolder(numbered, TRANSFORM), library="torch")
    finally:
        torch.set_default_dtype(torch.float32)
