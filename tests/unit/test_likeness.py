"""Which stored results apply to a job, nearly apply, or differ, and how that is said."""

import time
from argparse import Namespace

import pytest
import torch
from helpers import SMALL, Numbers, further, studies
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import speedtune
from speedtune import NotTunedError
from speedtune.cache.store import Cache
from speedtune.identity.fingerprint import essentials_only, fingerprint
from speedtune.testing.pictures import COUNT

ONCE = {**SMALL, "num_workers": 0, "trials": 1}


def step_reading(args, how="attribute"):
    return {"attribute": lambda batch: args.lr, "key": lambda batch: args["lr"], "all": lambda batch: vars(args)}[how]


def config_class(**settings):
    return type("CFG", (), settings)


@pytest.mark.parametrize(
    ("holder", "how"), [(Namespace, "attribute"), (config_class, "attribute"), (dict, "key"), (Namespace, "all")]
)
def test_only_the_settings_that_code_names_are_essential(holder, how):
    with essentials_only():
        usual, other_out, other_lr = (
            fingerprint(step_reading(holder(lr=lr, out=out), how)) for lr, out in [(1, "a"), (1, "b"), (2, "a")]
        )
    assert (usual == other_out, usual == other_lr) == (how != "all", False)


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_an_unused_argument_hides_no_result_and_a_used_one_is_named():
    best = speedtune.tune(Numbers(), step=step_reading(Namespace(lr=0.1, out="one")), **ONCE)
    other = step_reading(Namespace(lr=0.1, out="two"))
    assert speedtune.load_best(Numbers(), step=other)._record == best._record
    assert speedtune.tune(Numbers(), step=other, **ONCE)._record == best._record
    with pytest.raises(NotTunedError, match=r"differs in:\n  model: args.lr 0.1 there, 0.2 here\n"):
        speedtune.load_best(Numbers(), step=step_reading(Namespace(lr=0.2, out="one")))
    with pytest.raises(NotTunedError, match=r"differs in:\n  data: workers None there, 3 here\n"):
        speedtune.load_best(Numbers(workers=3))


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_the_epoch_of_a_hugging_face_stream_hides_no_result():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": list(range(20))}).to_iterable_dataset(2).shuffle(seed=0)
    best = speedtune.tune(stream, **ONCE)
    list(stream)
    stream.set_epoch(3)
    assert speedtune.load_best(stream)._record == best._record


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_other_steps_are_named_in_the_users_words(numbered):
    def pipeline(crop=24, jitter=0.4, more=()):
        return T.Compose([T.RandomResizedCrop(crop), *more, T.ColorJitter(jitter), T.ToTensor()])

    speedtune.tune(numbered, transform=pipeline(), **ONCE)
    for other, line in [
        (pipeline(crop=28), "RandomResizedCrop size 24 there, 28 here"),
        (pipeline(jitter=0.5), "ColorJitter.brightness (0.6, 1.4) there, (0.5, 1.5) here"),
        (pipeline(more=[T.RandomHorizontalFlip()]), "Flip only here"),
    ]:
        with pytest.raises(NotTunedError) as error:
            speedtune.load_best(numbered, transform=other)
        assert str(error.value).split("\n")[1:-1] == [f"  transform: {line}"]


def origins():
    return [{trial.user_attrs["origin"] for trial in study.trials} for study in studies()]


@pytest.mark.slow
@pytest.mark.parametrize("folds", [2, further(5)])
@pytest.mark.usefixtures("no_trials")
def test_folds_take_one_search_and_one_copy(numbered, monkeypatch, folds):
    monkeypatch.setattr("speedtune.search.near._holds", lambda *scores: True)  # whatever the other tests' load

    def fold(number, crop=200):
        parent = ImageFolder(numbered, T.Compose([T.Resize(400), T.RandomCrop(crop), T.ToTensor()]))
        return Subset(parent, [row for row in range(COUNT) if row % 5 != number])

    # The baseline has other workers, and so may not win.
    search = {**SMALL, "num_workers": 1, "trials": 2, "cutoff": 0.2}
    results = [speedtune.tune(fold(number), **search, name=f"fold {number}") for number in range(folds)]
    assert [each._record.near for each in results] == [None, *["fold 0 #1"] * (folds - 1)]
    assert origins()[1:] == [{"check"}] * (folds - 1)
    for number, best in enumerate(results):
        with best.loader() as loader:
            assert sum(len(labels) for _, labels in loader) == len(fold(number))
    assert (results[0].config.layout, len(Cache().entries())) == ("decoded", 1)
    with pytest.raises(NotTunedError):
        speedtune.load_best(fold(0, crop=224))
    assert speedtune.load_best(fold(0, crop=224), near=True)._record == results[0]._record
    assert "A short check confirmed" in str(speedtune.tune(fold(0, crop=224), **search))
    assert speedtune.tune(fold(0, crop=216), **search, fresh=True)._record.near is None


class Sleeping(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


@pytest.mark.slow
@pytest.mark.usefixtures("real_clock")
def test_a_check_that_finds_other_speeds_is_followed_by_a_search(capsys):
    def near(count, seconds):
        loader = DataLoader(Sleeping(count, seconds), 2)
        return speedtune.tune(loader, **{**ONCE, "batch_size": 2}, reuse=False)._record.near

    near(40, 0.02)
    assert near(41, 0.02)
    assert near(400, 0.02) is None
    said = capsys.readouterr().err
    assert ("does not confirm" in said, said.count("40 there, 41 here")) == (False, 1)
    assert near(40, 0.08) is None
    assert "does not confirm" in capsys.readouterr().err
