"""Whole steps of torchvision, timm and Albumentations: the same draws or the same distribution."""

import random
import time
from dataclasses import replace

import albumentations as A
import numpy as np
import pytest
import timm.data
import torch
from albumentations.pytorch import ToTensorV2
from augmenting import STEPS, VERSIONS, both_ways, levels, picture
from helpers import SMALL, config_for, studies, torch_and
from PIL import Image, ImageFilter, ImageOps
from reusing import let_files_settle, slow, slow_calls
from samples import write_coco
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import speedtune
from speedtune.cache.materialize import surveyed
from speedtune.cache.store import Cache
from speedtune.engines import undecoded, verification
from speedtune.engines.compiled import tables
from speedtune.engines.deferred.comparison import Differs
from speedtune.engines.registry import load_engine
from speedtune.loading.build import make_job
from speedtune.pipeline import augment, opcodes
from speedtune.pipeline.readers import read_pipeline, stages_before
from speedtune.search.candidates import enumerate_candidates
from speedtune.search.space import Space
from speedtune.sources.resolve import open_source
from speedtune.testing.pictures import COUNT

ENGINE = {"engine": "compiled"}
BEFORE = {"pictures": lambda T: [], "bytes": lambda T: [v2.ToImage() if T is v2 else T.PILToTensor()]}
NORMALIZE = T.Normalize([0.5, 0.4, 0.3], [0.25] * 3)


def translated(*steps):
    return load_engine("compiled").translate(read_pipeline(T.Compose(steps), "pil"))


def last_op(*steps):
    pipeline = translated(*steps)
    assert not pipeline.unknown
    return list(stages_before(pipeline))[-1]


@pytest.mark.parametrize(("version", "before"), [("v1", "pictures"), ("v2", "bytes")])
@pytest.mark.parametrize("name", STEPS)
def test_an_op_draws_as_its_original_does(name, version, before):
    module = VERSIONS[version]
    verification.verify_step(*last_op(*BEFORE[before](module), STEPS[name](module)))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "before"), [("v2", "pictures"), ("v1", "bytes")])
@pytest.mark.parametrize("name", STEPS)
def test_so_it_does_on_the_other_type_of_image(name, version, before):
    module = VERSIONS[version]
    verification.verify_step(*last_op(*BEFORE[before](module), STEPS[name](module)), draws=300)


@pytest.mark.parametrize("module", [T, v2])
@pytest.mark.parametrize(
    "steps",
    [
        lambda T: [T.ToTensor(), NORMALIZE, T.RandomErasing()],
        lambda T: [T.ToTensor(), NORMALIZE, T.RandomErasing(0.9, (0.2, 0.9), value="random")],
        lambda T: [T.ToTensor(), T.RandomErasing()],
        lambda T: [T.PILToTensor(), T.RandomErasing(value=(1, 2, 3))],
        lambda T: [T.ToTensor(), STEPS["jitter"](T)],
        lambda T: [T.ToTensor(), STEPS["affine"](T)],
    ],
)
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_and_on_floats(steps, module):
    verification.verify_step(*last_op(*steps(module)), draws=500)


def test_erasing_writes_noise_or_a_value_to_the_floats():
    engine, images = load_engine("compiled"), [picture()] * 200
    plain = engine.run(translated(T.ToTensor(), NORMALIZE), images, 0, finish=True)[0]
    for value in ("random", 7):
        pipeline = translated(T.ToTensor(), NORMALIZE, T.RandomErasing(0.5, value=value))
        batch, still_owed = engine.run(pipeline, images, 0, finish=False)
        written = batch[batch != plain]
        assert still_owed is None and 70 < (batch != plain).flatten(1).any(1).sum() < 130
        assert (written.mean().item(), written.std().item()) == pytest.approx(
            (7, 0) if value == 7 else (0, 1), abs=0.02
        )
    assert translated(T.ToTensor(), T.RandomErasing(value=0.5), NORMALIZE).unknown == ["Normalize"]


@pytest.mark.parametrize(("module", "channels"), [(T, 1), (v2, 3)])
def test_three_grays_of_a_tensor_with_one_channel(module, channels):
    steps = T.PILToTensor(), module.Grayscale(3)
    ours = load_engine("compiled").run(translated(*steps), [picture(channels=1)], 0, finish=True)[0][0]
    assert len(ours) == channels and torch.equal(ours, T.Compose(steps)(Image.fromarray(picture(channels=1)[..., 0])))


def scaled(op, factor):
    magnitudes = op.space.magnitudes
    return replace(op, space=replace(op.space, magnitudes=lambda *size: factor * magnitudes(*size)))


PLANTED = {
    "a skipped blur": (T.GaussianBlur(3, (0.3, 0.4)), lambda op: augment.Fixed(((opcodes.NOTHING,),)), "blur to 0%"),
    "a rare step skipped": (T.RandomInvert(0.02), lambda op: replace(op, p=0), "to 0%"),
    "a wrong probability": (T.RandomGrayscale(0.2), lambda op: replace(op, p=0.28), "gray to 2[78]%"),
    "a wrong magnitude": (T.RandAugment(), lambda op: replace(op, bin=10), "other values"),
    "magnitudes 5% off": (T.TrivialAugmentWide(), lambda op: scaled(op, 0.95), "other values"),
    "a range 5% off": (T.RandomRotation(20), lambda op: replace(op, degrees=(-19, 19)), "other values"),
    "the wrong way round": (T.RandomRotation((0, 20)), lambda op: replace(op, degrees=(0, 20)), "other values"),
    "a fixed order": (T.ColorJitter(0.2, 0.2), lambda op: augment.Apply(op.ops, 1), "order"),
    "another policy": (T.AutoAugment(), lambda op: replace(op, pairs=op.pairs[:12]), "applies"),
}


@pytest.mark.parametrize(("step", "spoil", "message"), PLANTED.values(), ids=PLANTED)
def test_a_planted_error_in_the_draws_is_found(step, spoil, message):
    before, _, op = last_op(step)
    with pytest.raises(Differs, match=message):
        verification.verify_step(before, step, spoil(op))


@pytest.fixture
def no_blurs(monkeypatch):
    """The kernels skip them."""
    programs = tables.programs

    def without(*arguments):
        rows = programs(*arguments)
        rows[np.isin(rows[..., 0], (opcodes.BLUR, opcodes.BOX_BLUR))] = 0
        return rows

    monkeypatch.setattr(tables, "programs", without)
    monkeypatch.setattr(verification, "_passed", set())


class OwnBlur:
    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 0.5)))


def batches_of(data, transform, options, workers=0, **more):
    config = config_for("torch", num_workers=workers, layout="decoded", options=options)
    with speedtune.make_loader(data, config, transform=transform, seed=0, **more) as loader:
        return list(loader), loader.config


@pytest.mark.parametrize(("blur", "message"), [(T.GaussianBlur(3, 0.4), "cannot stand in"), (OwnBlur(), "without the")])
def test_after_a_wrong_pixel_the_users_own_code_runs(numbered, no_blurs, blur, message):
    transform = T.Compose([T.CenterCrop(24), blur, T.ToTensor()])
    with pytest.warns(UserWarning, match=f"{message}.*blur differs"):
        batches, _ = batches_of(numbered, transform, ENGINE)
    torch.testing.assert_close(batches, batches_of(numbered, transform, {})[0])


@pytest.mark.slow
def test_a_search_leaves_the_engine_out_where_the_library_draws_otherwise(numbered, tmp_path, monkeypatch):
    class Patching:
        """As another version of torchvision would, in the trials' processes."""

        def __call__(self, image):
            return image

        def __reduce__(self):
            def patch():
                T.RandomRotation.get_params = staticmethod(lambda degrees: random.uniform(*degrees) / 2)
                return lambda image: image

            return patch, ()

    transform = T.Compose([T.RandomRotation(30), Patching(), T.ToTensor()])
    best = speedtune.tune(numbered, transform=transform, **{**SMALL, "num_workers": 0})
    assert any("RandomRotation: the engine draws other values" in why for why in best._record.left_out.values())
    assert {trial.params.get("engine") for trial in studies()[0].trials if trial.value} == {None, "numpy"}


def of_timm(policy, **more):
    return timm.data.create_transform(32, is_training=True, auto_augment=policy, mean=[0] * 3, std=[1] * 3, **more)


RECORDED = {
    "timm's RandAugment": of_timm("rand-m9-n3-mstd0.5-inc1", interpolation="bicubic", re_prob=0.5, re_mode="pixel"),
    "timm's AutoAugment": of_timm("original", interpolation="random", re_prob=1, re_count=3, re_mode="rand"),
    "timm's three": of_timm("3a", use_prefetcher=True),
    "timm's AugMix": of_timm("augmix-m5"),
    "AugMix": T.AugMix(),
    "v2's AugMix": v2.Compose([v2.ToImage(), v2.AugMix(8)]),
    "photometric": v2.Compose([v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.ScaleJitter((30, 30))]),
    "arrays": T.Compose([np.array, T.ToPILImage(), T.ColorJitter(0.3, 0.3), np.array, T.ToTensor()]),
}


@pytest.mark.parametrize("name", RECORDED)
def test_other_steps_make_their_own_draws_and_the_engine_their_pixels(name):
    gaps = []
    for seed in range(25):
        ours, theirs, engine = both_ways(RECORDED[name], picture(seed), seed=seed, check=True)
        assert type(ours) is type(theirs) and not engine.renderer.alarm, str(engine.renderer.alarm)
        gaps += [np.abs(levels(ours) - levels(theirs)).mean()] * bool(engine.renderer.seen)
        assert engine.renderer.magnifies or np.abs(levels(ours) - levels(theirs)).mean() < 1
    assert len(gaps) > 20 and np.mean(gaps) < 1


def test_albumentations_normalises_in_the_engine_and_keeps_its_masks():
    def work(image):
        steps = [A.Resize(32, 32), A.Affine(rotate=(-20, 20), p=1), A.Normalize(), ToTensorV2()]
        return A.Compose(steps, seed=1)(image=np.array(image), mask=np.array(image)[..., 0] // 50)

    ours, theirs, engine = both_ways(work, picture(), check=True)
    torch.testing.assert_close(ours, theirs)
    assert list(engine.renderer.seen) == ["conversion to float"]


class Views:
    def __init__(self):
        steps = T.RandomResizedCrop(16), T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1), OwnBlur()])
        self.view = T.Compose([*steps, lambda image: ImageOps.solarize(image, 256), T.ToTensor(), NORMALIZE])

    def __call__(self, image):
        return {"views": [self.view(image), self.view(image)], "width": image.width}


@pytest.mark.parametrize("workers", [0, 2])
def test_views_in_a_wrapper_get_the_same_draws(numbered, workers):
    ours, theirs = (batches_of(numbered, Views(), options, workers)[0] for options in (ENGINE, {}))
    for (one, labels), (other, expected) in zip(ours, theirs, strict=True):
        torch.testing.assert_close((labels, one["width"]), (expected, other["width"]))
        assert 0 < (torch.stack(one["views"]) - torch.stack(other["views"])).abs().mean() * 0.25 * 255 < 1


def test_known_steps_after_an_unknown_one_are_ops_again(numbered):
    transform = T.Compose([T.RandomCrop(20), OwnBlur(), T.RandomInvert(1), T.Grayscale(), T.ToTensor()])
    assert translated(transform).unknown == ["OwnBlur"]
    torch.testing.assert_close(*(batches_of(numbered, transform, each)[0] for each in (ENGINE, {})), rtol=0, atol=0.004)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("mixing", [v2.MixUp(num_classes=5), v2.CutMix(num_classes=5)])
def test_mixing_in_a_collate_fn(numbered, mixing, workers):
    dataset = ImageFolder(numbered, T.Compose([T.CenterCrop(24), T.ToTensor()]))
    given = DataLoader(dataset, 8, collate_fn=lambda samples: mixing(*default_collate(samples)))
    torch.testing.assert_close(*(batches_of(given, None, options, workers)[0] for options in (ENGINE, {})))


def test_boxes_follow_a_warp(tmp_path):
    steps = [v2.RandomAffine(30, (0.1, 0.1)), v2.ColorJitter(0.5), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    coco = write_coco(tmp_path / "coco")
    torch.testing.assert_close(*(batches_of(coco, v2.Compose(steps), options)[0] for options in (ENGINE, {})))


def test_a_step_that_is_changed_between_epochs_is_followed(numbered):
    transform = T.Compose([T.CenterCrop(8), inverting := T.RandomInvert(0), T.PILToTensor()])
    config = config_for("torch", COUNT, 1, layout="decoded", options=ENGINE)
    with speedtune.make_loader(numbered, config, transform=transform, shuffle=False) as loader:
        ((first, _),), inverting.p = list(loader), 1
        assert loader.config.options["persistent"] and torch.equal(next(iter(loader))[0], 255 - first)


@pytest.mark.parametrize("library", [each for each in torch_and("spdl", "ffcv") if "dali" not in str(each)])
def test_every_library_gives_one_augmentation_for_a_seed(numbered, library):
    transform = T.Compose([T.RandomCrop(24), T.RandAugment(), T.ToTensor(), T.RandomErasing(value="random")])
    batches = []
    for name in (library, "torch"):
        config = config_for(name, COUNT, 1, layout="decoded", options=ENGINE)
        with speedtune.make_loader(numbered, config, transform=transform, seed=0, shuffle=False) as loader:
            batches.append(list(loader))
    torch.testing.assert_close(*batches)
    assert not torch.equal(batches[0][0][0], torch.cat([each[0] for each in batches_of(numbered, transform, {})[0]]))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [T.Compose([T.RandomCrop(24), T.AutoAugment(), T.ToTensor()]), Views()])
def test_a_search_admits_the_engine(numbered, transform):
    best = speedtune.tune(numbered, transform=transform, **{**SMALL, "num_workers": 0})
    assert not best._record.left_out
    assert any(trial.value and trial.params.get("engine") == "compiled" for trial in studies()[0].trials)


def shrunk(image):
    return slow(image).resize((20, 20), Image.HAMMING)


FIXED_FIRST = T.Compose([T.Lambda(shrunk), T.RandomHorizontalFlip(), T.ColorJitter(0.3), T.ToTensor()])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_fixed_step_of_the_users_own_is_kept(numbered, workers):
    let_files_settle()
    configs = [
        config_for("torch", 8, workers, options=each)
        for each in ({"reuse": "fixed", **ENGINE}, {"transform": "sample"})
    ]
    ours, theirs = (speedtune.make_loader(numbered, each, transform=FIXED_FIRST, seed=0) for each in configs)
    for least, most in [(COUNT, 2 * COUNT), (0, 6)]:
        before, batches = slow_calls(), list(ours)
        assert least <= slow_calls() - before <= most
        torch.testing.assert_close(batches, list(theirs))


@pytest.mark.slow
def test_a_search_finds_that(numbered):
    transform = T.Compose([lambda image: time.sleep(0.005) or image, T.RandomCrop(20), T.ToTensor()])
    best = speedtune.tune(numbered, transform=transform, **{**SMALL, "num_workers": 0, "trials": 5})
    assert best.config.options["reuse"] == "fixed" and "what your transform does before" in str(best)
    assert sum(len(labels) for _, labels in best.loader()) == COUNT


@pytest.mark.parametrize(
    ("steps", "bound"),
    [
        ([T.RandomCrop(40)], 0),
        ([T.RandomResizedCrop(400)], 0),
        ([T.RandomResizedCrop(24)], 1),
        ([T.Resize((20, 31))], 1),
    ],
)
def test_a_file_is_decoded_only_as_far_and_as_finely_as_needed(tmp_path, steps, bound, monkeypatch):
    kinds = [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}, {"format": "PNG"}]
    (tmp_path / "class").mkdir()
    for number in range(20):
        image = Image.fromarray(picture(number, 300 + number, 411)).convert("L" if number == 7 else "RGB")
        image.save(tmp_path / "class" / f"{number}.jpg", **kinds[number % 5])
    transform, sizes, decode_top = T.Compose([*steps, T.PILToTensor()]), [], undecoded.decode_top
    monkeypatch.setattr(undecoded, "decode_top", lambda *given: sizes.append((made := decode_top(*given)).size) or made)
    config = config_for("torch", 20, 0, layout="source", options=ENGINE)
    with speedtune.make_loader(tmp_path, config, transform=transform, shuffle=False, seed=0) as loader:
        ((ours, _),) = loader
        monkeypatch.setattr(undecoded, "jpeg_size", lambda data: None)
        loader.set_epoch(0)
        ((whole, _),) = loader
    assert (ours.float() - whole).abs().mean(dim=(1, 2, 3)).max() <= bound
    assert len(sizes) == 16 and np.mean(sizes) < (0.3 if bound else 1) * 305 * 411 * 3


def test_known_steps_are_searched_in_threads_and_in_workers_that_stay(numbered):
    transform = T.Compose([T.RandomCrop(24), T.RandAugment(), T.ToTensor()])
    job = surveyed(make_job(open_source(numbered, Cache()), transform, None, Cache()))
    found = enumerate_candidates(
        job,
        Space(libraries=("torch", "torchdata"), layouts=("decoded",), batch_size=(8,), num_workers=(2,), prefetch=(2,)),
        2,
    )
    unusual = [each for each in found.settings if each.options.get("persistent") or "thread" in each.options.values()]
    assert {(each.library, each.options["engine"]) for each in unusual} == {
        ("torch", "compiled"),
        ("torchdata", "compiled"),
    }
    assert set(unusual) <= set(found.probes) <= {*found.settings}
