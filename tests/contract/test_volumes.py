"""MONAI's transforms and the readers of medical volumes give their own results, with all their metadata."""

import random

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset, MetaTensor, set_track_meta
from monai.utils import set_determinism
from observing import attempt, plainly
from oracle import assert_same, assert_same_calls, settled

from speedtune.adapters import patches

pytestmark = pytest.mark.usefixtures("files_settle_at_once", "every_result_is_worth_storing")
BOTH = ["image", "label"]


@pytest.fixture(autouse=True)
def _undo_determinism():
    yield
    set_determinism(None)


def write_scan(folder, seed, suffix=".nii.gz", shape=(60, 56, 44)):
    rng, paths = np.random.default_rng(seed), {name: str(folder / f"{name}{seed % 10}{suffix}") for name in BOTH}
    image = np.pad(rng.normal(40, 30, shape), 2, constant_values=-1000).astype(np.int16)
    for name, voxels in zip(BOTH, (image, (image > 90).astype(np.uint8)), strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-0.9, 0.9, 2.5, 1])), paths[name])
    return {**paths, "tags": ["scan", seed]}


def in_full(value):
    """Return a value plainly, with its metadata. The address of a transform differs from run to run."""
    if isinstance(value, MetaTensor):
        return plainly(value), in_full(vars(value))
    if isinstance(value, dict):
        return [(repr(key), in_full(each)) for key, each in value.items() if key != "id"]
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(in_full, value))
    return type(value).__name__, repr(plainly(value))


def preparing(reader=None):
    return [
        T.LoadImaged(BOTH, reader),
        T.EnsureChannelFirstd(BOTH),
        T.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        T.CropForegroundd(BOTH, "image", allow_smaller=True),
        T.Orientationd(BOTH, "RAS", labels=None),
        T.Spacingd(BOTH, (1.0, 1.0, 2.0), mode=("bilinear", "nearest")),
    ]


ENDINGS = {
    "nothing": lambda: [],
    "positive_patches": lambda: [T.RandCropByPosNegLabeld(BOTH, "label", 16, num_samples=2, image_key="image")],
    "class_patches": lambda: [T.RandCropByLabelClassesd(BOTH, "label", 16, num_classes=2), T.RandFlipd(BOTH, 0.5)],
    "in_place": lambda: [T.RandSpatialCropd(BOTH, 24), T.Lambdad("image", lambda image: image.mul_(random.random()))],
    "more": lambda: [
        T.NormalizeIntensityd("image", nonzero=True),
        T.ResizeWithPadOrCropd(BOTH, 48),
        T.ToNumpyd("label"),
    ],
}


@pytest.mark.parametrize(("ending", "lazy"), [*((name, False) for name in ENDINGS), ("positive_patches", True)])
def test_a_pipeline_gives_its_own_tensors_metadata_and_operations(ending, lazy, tmp_path):
    scan = write_scan(tmp_path, 0)

    def calls():
        steps = T.Compose([*preparing(), *ENDINGS[ending]()], lazy=lazy).set_random_state(0)
        results = [steps(scan) for _ in range(2)]
        return in_full(results), [each["tags"] is scan["tags"] for each in results if type(each) is dict]

    assert_same_calls(calls, "monai", *["monai_indices"] * ("patches" in ending and not lazy))


def test_a_result_from_the_cache_can_be_inverted_by_its_own_transforms(tmp_path):
    scan = write_scan(tmp_path, 0)

    def calls():
        steps = T.Compose(preparing())
        result = steps(scan)
        assert result["image"].applied_operations[-2]["id"] == id(steps.transforms[4].ornt_transform)
        return in_full(steps.inverse(result))

    assert_same_calls(calls, "monai")


def test_the_users_steps_run_every_time_and_changed_settings_show(tmp_path):
    class Drifting(T.ScaleIntensity):
        def __call__(self, image):
            return super().__call__(image) + random.random()

    path = write_scan(tmp_path, 0)["image"]

    def calls():
        own = [Drifting(), T.Lambda(lambda image: image * random.random()), T.RandShiftIntensity(1, prob=1)]
        own.append(T.CropForeground(lambda image: image > random.uniform(60, 150), allow_smaller=True))
        load, scale, seen = T.LoadImage(ensure_channel_first=True), T.ScaleIntensityRange(0, 99, 0, 1), []
        for step in own * 2:
            seen.append(T.Compose([load, scale, step, T.Flip(0)]).set_random_state(len(seen))(path))
        scale.a_max = 50
        seen.append(T.Compose([load, scale])(path))
        set_track_meta(False)
        seen.append(T.Compose([load, scale])(path))
        set_track_meta(True)
        return in_full(seen), attempt(T.Compose([load]), f"{path}.missing.nii")[0]

    assert_same_calls(calls, "monai")


@pytest.mark.parametrize("suffix", [".nii.gz", ".img"])
def test_workers_see_a_scan_that_is_written_again(suffix, tmp_path):
    def job():
        set_determinism(0)
        scans, seen = [write_scan(tmp_path, seed, suffix, (20, 20, 20)) for seed in range(4)], []
        steps = T.Compose([*preparing("NibabelReader"), *ENDINGS["positive_patches"]()])
        for epoch in range(3):
            seen += map(in_full, DataLoader(Dataset(scans, steps), num_workers=2, shuffle=True))
            write_scan(tmp_path, 10 + epoch, suffix, (20, 20, 20))
        return seen

    assert ("monai" in assert_same(job)) == (suffix == ".nii.gz")


def test_nibabel_gives_its_own_voxels_whole_or_in_part(tmp_path):
    path = write_scan(tmp_path, 0, shape=(80, 70, 60))["image"]
    (cut := tmp_path / "cut.nii.gz").write_bytes((tmp_path / path).read_bytes()[:300_000])
    parts = [np.s_[...], np.s_[3:20, 5:9, 7:30], np.s_[..., 4], np.s_[::-3, None, 2], np.s_[99], np.s_[[1, 2]]]

    def calls():
        images = [nibabel.load(each) for each in (path, cut)]
        return [[attempt(each.get_fdata), *(attempt(each.dataobj.__getitem__, p) for p in parts)] for each in images]

    assert_same_calls(calls, "nibabel")


def test_a_region_may_read_a_volume_unless_that_lies_in_two_files(tmp_path):
    def with_nibabel(path):
        return nibabel.load(path).get_fdata().clip(0, 99).astype(np.float32)

    def with_itk(path):
        return torch.tensor(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))).float()

    def with_pydicom(path):
        record = pydicom.dcmread(path)
        return record.pixel_array.astype(np.float32) / 99

    def calls_of(read, suffix):
        def calls():
            seen = []
            for level in (1, 1, 1, 2):
                image = SimpleITK.GetImageFromArray(np.full((1, 30, 30), level, np.int16))
                SimpleITK.WriteImage(image, path := str(tmp_path / f"volume{suffix}"))
                seen += [plainly(read(settled(path))) for _ in range(2)]
            return seen

        return calls

    patches.adopt(with_nibabel, with_itk, with_pydicom)
    for read, suffix in [(with_nibabel, ".nii"), (with_itk, ".mha"), (with_itk, ".nrrd"), (with_pydicom, ".dcm")]:
        assert_same_calls(calls_of(read, suffix), "regions")
    for read, suffix in [(with_nibabel, ".hdr"), (with_itk, ".mhd"), (with_itk, ".nhdr")]:
        assert not assert_same_calls(calls_of(read, suffix))["regions"]
