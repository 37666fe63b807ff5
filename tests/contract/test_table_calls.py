"""Rows of pandas, h5py and Hugging Face datasets on the fast path, against the libraries themselves."""

import warnings

import datasets
import h5py
import numpy as np
import pandas as pd
import pytest
from observing import attempt, epochs, plainly
from oracle import assert_same, assert_same_calls
from torch.utils.data import DataLoader
from torchvision import transforms as T

pytestmark = pytest.mark.usefixtures("kernels", "every_result_is_worth_storing")
COLUMNS = {
    "numbers": {"a": [1.5, 2, np.nan], "b": [1, 2**60 + 1, 3], "c": np.float32([0.1, 2, 3]), "d": [4.0, 5, 6]},
    "integers": {"a": np.uint8([1, 2, 3]), "b": np.int16([-1, 2, 3]), "c": [7, 8, 9]},
    "one type": {"a": [1.0, 2, 3], "b": [4.0, 5, 6], "c": [7.0, 8, 9]},
    "text": {"a": ["x", "y", None], "b": [1, 2, 3], "c": [True, False, True]},
    "nullable": {"a": pd.array([1, None, 3]), "b": pd.Categorical(list("xyx")), "c": pd.to_datetime([1, 2, 3])},
}


def labelled(value):
    if not isinstance(value, pd.Series | pd.DataFrame):
        return repr(value), type(value)
    axes = [(type(axis), axis.tolist(), axis.names, axis.dtype) for axis in value.axes]
    values = value.to_numpy()
    return repr(value), axes, value.attrs, repr(values.tolist()), values.strides, values.flags.writeable


@pytest.mark.parametrize("kind", COLUMNS)
def test_rows_and_their_fields_follow_edits_to_the_frame(kind):
    def calls():
        frame, seen = pd.DataFrame(COLUMNS[kind], index=[10, 5, 7]), []
        edits = ["", "frame.iloc[1, 2] = frame.iloc[0, 2]", "frame.columns.name = 'x'", "frame.attrs['unit'] = 'm'"]
        for edit in [*edits, "frame.attrs.clear(); frame.columns = [*frame.columns[::-1]]", "frame['e'] = 1"]:
            exec(edit)
            for row in (frame.iloc[1], frame.iloc[-1], frame.loc[10], frame.iloc[np.int64(0)]):
                for key in ("a", ["c", "a"], ["a", "a"], ["b"], ["a", "nothing"], [*frame.columns]):
                    seen.append(attempt(lambda: labelled(row[key])))  # noqa: B023
            seen += [labelled(frame[["b", "a"]]), attempt(lambda: frame.iloc[3]), labelled(frame.loc[5, ["c", "a"]])]
        return seen

    assert_same_calls(calls, "pandas")


@pytest.mark.parametrize("kind", ["numbers", "one type"])
def test_an_edit_to_a_row_reaches_what_it_would_have(kind):
    def calls():
        frame = pd.DataFrame(COLUMNS[kind])
        with warnings.catch_warnings(record=True, action="always") as warned:
            row, fields = frame.iloc[0], frame.iloc[1][["c", "a"]]
            row["a"] = fields["a"] = 99
            fields.index.name = "renamed"
        return [labelled(each) for each in (frame, row, fields, frame.iloc[1][["c", "a"]])], len(warned)

    assert_same_calls(calls, "pandas")


def write_volumes(path, seed):
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rng.integers(9, size=(12, 70, 70)), compression="gzip", chunks=(4, 70, 70))
        file.create_dataset("y", data=rng.random(12).astype(">f4"), compression="lzf")
        file.create_dataset("names", data=[f"name {n}" for n in range(12)], compression="gzip")
        file["plain"] = rng.random((12, 3))
    return path


@pytest.mark.usefixtures("files_settle_at_once")
def test_hdf5_reads_give_the_librarys_values_and_errors(tmp_path):
    paths = [write_volumes(tmp_path / f"{seed}.h5", seed) for seed in (0, 1)]
    keys = [3, np.int64(-1), np.s_[2:9:3], [1, 4], np.arange(12) > 8, (), ..., 12, [4, 1], np.s_[1, 2:5, ::2], "x"]

    def calls():
        seen = []
        for path in paths:
            with h5py.File(path) as file:
                views = [file["x"], file["y"], file["plain"], file["x"].astype("f2")]
                seen += [attempt(view.__getitem__, key) for view in views for key in keys]
                seen += [file["names"][3], file["names"].asstr()[2:4].tolist()]
            seen.append(attempt(views[0].__getitem__, 3)[0])
        return seen

    assert_same_calls(calls, "h5py", "hits")


def test_an_hdf5_file_that_is_being_written_is_read_anew(tmp_path):
    def calls():
        seen = []
        for seed in (0, 1):
            with h5py.File(write_volumes(tmp_path / "file.h5", seed)) as file:
                seen += [file["x"][0], file["x"][0]]
            with h5py.File(tmp_path / "file.h5", "r+") as file:
                seen.append(file["x"][0])
                file["x"][0] = 77
                seen.append(file["x"][0])
        return plainly(seen)

    assert not assert_same_calls(calls)["hits"]


@pytest.mark.slow
@pytest.mark.usefixtures("files_settle_at_once")
def test_workers_share_the_rows_of_an_hdf5_file_and_see_it_replaced(tmp_path):
    def read(row):
        with h5py.File(tmp_path / "file.h5") as file:
            return file["x"][row]

    def job():
        write_volumes(tmp_path / "file.h5", 0)
        loader = DataLoader(range(12), None, True, num_workers=2, collate_fn=read)
        return epochs(loader, 5, lambda epoch: epoch == 2 and write_volumes(tmp_path / "file.h5", 1))

    assert_same(job, "h5py", "hits")


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_hugging_face_dataset_decodes_each_image_once(photos, is_streamed):
    images = [{"bytes": path.read_bytes(), "path": None} for path in sorted(photos.glob("*/*"))]
    table = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    crop = T.Compose([T.RandomResizedCrop(24), T.ToTensor()])

    def transform(rows):
        return {"image": [crop(image.convert("RGB")) for image in rows["image"]]}

    def job():
        stream = table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=5).map(transform, batched=True, batch_size=3)
        return epochs(DataLoader(stream if is_streamed else table.with_transform(transform), 4, num_workers=2))

    assert_same(job, "decode", "hits")
