"""loader.json, and checkpoints that outlive the result that they were made with."""

import json

import pytest
import torch
from helpers import config_for
from torchvision import transforms as T

from speedtune import InputError, UnsupportedError, make_loader
from speedtune.config import load_config, save_config

CONFIG = config_for("torch", 16, 2, prefetch=4, layout="decoded", options={"persistent": False, "engine": "compiled"})


@pytest.fixture
def saved(tmp_path):
    save_config(tmp_path / "loader.json", CONFIG, "cpu")
    return tmp_path / "loader.json"


def test_a_loader_is_made_from_the_file_with_no_store(numbered, saved, home):
    assert make_loader(numbered, saved).config == make_loader(numbered, str(saved)).config == CONFIG
    assert not (home / "speedtune.db").exists()
    assert "/" not in saved.read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.upper().replace("FALSE", '"False"').encode(),
        lambda text: text.replace("16", '" 16"').replace("4", "4.0").replace("batch_size", "batch-size").encode(),
    ],
)
def test_a_file_as_people_save_it(saved, change):
    saved.write_bytes(change(saved.read_text()))
    assert load_config(saved) == (CONFIG, "cpu", None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"prefetch"', '"prefech"', "Did you mean 'prefetch'"),
        ('"prefetch"', '"Batch_Size"', "batch_size is given twice, as 16 and 4"),
        ("16", '"1,024"', "batch_size must be a whole number"),
        ('"format_version": 1', '"format_version": 2', "newer speedtune"),
        ('"library": "torch",', "", "library is missing"),
        ('"cpu"', '"cpu",', "not valid JSON"),
    ],
)
def test_a_mistake_is_named_with_the_file(saved, old, new, message):
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"loader\.json.*{message}"):
        load_config(saved)


def test_a_failed_save_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    for target in ("folder", "no/such.json"):
        with pytest.raises(InputError, match="Cannot write"):
            save_config(tmp_path / target, CONFIG, "cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_checkpoint_pins_its_setting(numbered):
    transform = T.Compose([T.RandomCrop(12), T.ToTensor()])
    loader = make_loader(numbered, config_for("webdataset"), transform=transform)
    list(loader)
    batches = iter(loader)
    next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    retuned = make_loader(numbered, CONFIG, transform=transform)
    retuned.load_state_dict(state)
    iter(retuned)  # as frameworks do
    assert (retuned.config, retuned.batch_size, len(retuned)) == (loader.config, 8, len(loader))
    torch.testing.assert_close([*retuned, *retuned], [*batches, *loader])
    with pytest.raises(UnsupportedError, match="mid-epoch with gone"):
        retuned.load_state_dict({**state, "config": {**state["config"], "library": "gone"}})
