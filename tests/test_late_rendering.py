"""A tensor is rendered at collation only where no code of the user's can see it before."""

import functools

import pytest
import torch
from observing import epochs
from oracle import assert_same
from torch.utils.data import DataLoader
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


LATE = [STEPS, in_a_local, lambda image: [STEPS(image), STEPS(image)], lambda image: [STEPS(image) for _ in range(2)]]
AT_ONCE = [edited, typed, kept, in_a_closure, in_a_handler, through_locals, lambda image: STEPS(image).numpy()]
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
        return epochs(DataLoader(remembering(), 4, sampler=[0, 1, 2, 3, 3, 4, 4, 0] * 3))

    assert_same(job, "stack")
