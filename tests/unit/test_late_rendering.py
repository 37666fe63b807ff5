"""A tensor is rendered at collation only where no code of the user's can see it before."""

import functools

import pytest
import torch
from observing import epochs, observed
from oracle import assert_same, switching
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms as T
from torchvision.datasets.folder import pil_loader

STEPS = T.Compose([T.RandomResizedCrop(16), T.ToTensor(), T.Normalize([0.5], [0.2])])
KEPT = []


def in_a_local(image):
    sample = STEPS(image)
    label = int(torch.randint(9, ()))
    return {"image": sample, "label": label}


def edited(image):
    sample = STEPS(image)
    sample[0] = 0
    return sample


def typed(image):
    sample = STEPS(image)
    return sample, type(sample) is torch.Tensor


def kept(image):
    KEPT.append(sample := STEPS(image))
    return sample


def in_a_closure(image):
    def look():
        return type(sample).__name__

    sample = STEPS(image)
    return sample, look()


def in_a_handler(image):
    sample = STEPS(image)
    try:
        return 1 / 0
    except ZeroDivisionError:
        return type(sample).__name__


def through_locals(image):
    sample = STEPS(image)
    return sample, type(locals()["sample"]).__name__


def collated(image):
    frames = []
    frames.extend(map(STEPS, [image, image]))
    return default_collate(frames).flip(0)


LATE = [STEPS, in_a_local, lambda image: [STEPS(image), STEPS(image)], lambda image: [STEPS(image) for _ in range(2)]]
AT_ONCE = [collated, lambda image: list(map(torch.tensor, map(STEPS, [image])))]
AT_ONCE += [edited, typed, kept, in_a_closure, in_a_handler, through_locals, lambda image: STEPS(image).numpy()]
AT_ONCE += [lambda image: torch.stack([STEPS(image), STEPS(image)]), lambda image: sum(map(STEPS, [image, image]))]


class Photos:
    def __init__(self, root, make):
        self.paths, self.make = sorted(root.glob("*/*")), make

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.make(pil_loader(self.paths[index]))


@pytest.mark.parametrize("make", LATE + AT_ONCE)
def test_it_is_late_only_if_it_is_just_returned(make, photos):
    counts = assert_same(lambda: epochs(DataLoader(Photos(photos, make), 6), 2), "to_tensor")
    assert bool(counts["stack"]) == (make in LATE)


@pytest.mark.parametrize("more", [{"batch_size": None}, {"collate_fn": list}, {"collate_fn": lambda rows: str(rows)}])
def test_any_other_collation_gets_plain_tensors(more, photos):
    assert_same(lambda: epochs(DataLoader(Photos(photos, STEPS), **{"batch_size": 4, **more}), 2), "to_tensor")


def test_a_tensor_that_compiled_code_keeps_is_real_by_the_next_batch(photos):
    def job():
        dataset = Photos(photos, STEPS)
        remembering = type("Remembering", (), {"__getitem__": staticmethod(functools.cache(dataset.__getitem__))})
        return epochs(DataLoader(remembering(), 4, sampler=[number // 2 for number in range(72)]))

    assert_same(job, "stack")


def test_a_collation_that_the_user_has_registered_gets_finished_tensors(photos, monkeypatch):
    def flipped(rows, **_):
        return default_collate([row["image"] for row in rows]).flip(3)

    monkeypatch.setitem(default_collate_fn_map, dict, flipped)
    assert_same(lambda: epochs(DataLoader(Photos(photos, in_a_local), 6), 2), "to_tensor")


def test_a_stream_of_maps_gets_finished_tensors(photos):
    class Stream(IterableDataset):
        def __iter__(self):
            return map(torch.tensor, map(Photos(photos, STEPS).__getitem__, range(36)))

    assert_same(lambda: epochs(DataLoader(Stream(), 6), 2), "to_tensor")


@pytest.mark.slow
@pytest.mark.last
def test_what_torch_compiles_is_left_to_the_library(photos):
    steps = torch.compile(
        T.Compose([T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.2])]), backend="eager"
    )
    dataset = Photos(photos, lambda image: steps(image.resize((16, 16))))
    with switching([{}]) as counts:  # It is first traced while the patches are in place.
        got = observed(epochs, DataLoader(dataset, 6), 2)
    assert got[0] == observed(epochs, DataLoader(dataset, 6), 2)[0]
    assert (counts["resize"], counts["to_tensor"]) == (72, 0)
