"""The comparator of batches lets nothing pass but a small difference in images, which it measures."""

import numpy as np
import pytest
import torch
from PIL import Image

from speedtune import UnsupportedError
from speedtune.measure.equivalence import image_gaps

IMAGES = torch.zeros(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((1.5, 2.5), (None, 0), (True, 1), ("a", "b"), (np.zeros(2), np.ones(2)), ([1], [1, 2])),
        *((torch.tensor([1]), torch.tensor([2])), (IMAGES, IMAGES.double()), (IMAGES, IMAGES[:1])),
        (Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2)),
        ({"boxes": torch.zeros(1, 4)}, {"boxes": torch.full((1, 4), 2.0)}),
    ],
)
def test_any_other_difference_is_refused(given, expected):
    assert set(image_gaps([IMAGES, expected], [IMAGES, expected])) == {0}
    with pytest.raises(UnsupportedError):
        list(image_gaps([IMAGES, given], [IMAGES, expected]))


def test_each_images_difference_is_measured():
    changed = IMAGES.clone()
    changed[1] += 3
    assert list(image_gaps(changed, IMAGES)) == [0, 3]
