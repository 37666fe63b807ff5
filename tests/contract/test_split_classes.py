"""A split that lacks a class numbers the others as its training split does."""

import io

import pandas
import pytest
from PIL import Image
from tabular import in_order

SPLITS = {"train": ["ant", "bee", "cat"], "test": ["bee", "cat", "cat"], "val": ["cat", "dog", "dog"]}


@pytest.fixture
def root(tmp_path):
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    for split, labels in SPLITS.items():
        for folder in ("hub/data", f"folders/{split}", f"contest/{split}_images"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        pandas.DataFrame({"image": image.getvalue(), "label": labels}).to_parquet(
            tmp_path / f"hub/data/{split}-00000-of-00001.parquet"
        )
        table = pandas.DataFrame({"file_name": f"{split}_0.jpg", "label": labels})
        table.to_csv(tmp_path / f"folders/{split}/metadata.csv", index=False)
        table.to_csv(tmp_path / f"contest/{split}_labels.csv", index=False)
        for folder in (f"folders/{split}", f"contest/{split}_images"):
            (tmp_path / folder / f"{split}_0.jpg").write_bytes(image.getvalue())
    return tmp_path


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("hub", "test"),
        ("hub/data/test-00000-of-00001.parquet", None),
        ("hub/data/test-*.parquet", None),
        ("folders", "test"),
        ("folders/test", None),
        ("folders/test/metadata.csv", None),
        ("contest/test_labels.csv", None),
    ],
)
def test_a_missing_class_shifts_no_labels(root, path, split):
    assert in_order(root / path, split=split)[0][1].tolist() == [1, 2, 2]


def test_the_training_images_may_lie_beside_those_that_were_named(root):
    batches = in_order(root / "contest/test_labels.csv", data_dir=root / "contest/test_images")
    assert batches[0][1].tolist() == [1, 2, 2]


def test_a_split_with_classes_of_its_own_keeps_its_numbers_and_says_so(root, caplog):
    assert in_order(root / "hub", split="val")[0][1].tolist() == [0, 1, 1]
    assert "numbered differently" in caplog.text
