import os
import subprocess
import sys
import types

import requests
import torch
from helpers import Numbers
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

from speedtune.identity.fingerprint import fingerprint
from speedtune.identity.holdings import files_in, generators_in
from speedtune.identity.named_settings import named_settings
from speedtune.measure.training import Training

SCRIPT = """
from speedtune.identity.fingerprint import fingerprint
{padding}
SCALE = {scale}
class Data:
    def __init__(self):
        self.root, self.tags, self.f = {root!r}, {{"a", "b", "c"}}, lambda x: x * SCALE
    def __getitem__(self, index):
        return index in {{"p", "q", "r"}} or index {operator} 1
print(fingerprint(Data()))
"""


def in_new_process(hash_seed="1", **changes):
    script = SCRIPT.format(**{"padding": "", "scale": 2, "root": "/data/a", "operator": "+", **changes})
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    return subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, env=environment).stdout


def test_it_is_the_same_in_every_process_and_folder_and_changes_with_code_or_values():
    usual = in_new_process()
    assert in_new_process("2", padding="\n\n# moved down", root="/elsewhere") == usual
    assert in_new_process(scale=3) != usual
    assert in_new_process(operator="-") != usual


def test_settings_count():
    assert fingerprint(T.ColorJitter(0.4)) == fingerprint(T.ColorJitter(0.4)) != fingerprint(T.ColorJitter(0.5))
    assert fingerprint(Numbers(count=3)) != fingerprint(Numbers(count=4))


def test_a_model_is_its_shapes_and_not_its_weights():
    one, same, wider = (Training(torch.nn.Linear(4, width)).model_identity() for width in (3, 3, 5))
    assert one == same != wider


def test_helpers_in_the_users_modules_private_settings_and_named_files_count(tmp_path):
    helpers = types.ModuleType("my_helpers")
    caller = eval("lambda x: helpers.augment(x)", {"helpers": helpers, "__name__": "__main__"})
    helpers.augment = lambda x: x + 1
    before = fingerprint(caller)
    helpers.augment = lambda x: x + 2
    assert fingerprint(caller) != before

    dataset, seen = Numbers(), set()
    dataset.file = tmp_path / "lines.txt"
    for augment, text in [(True, "a"), (False, "a"), (False, "ab")]:
        dataset._augment = augment
        dataset.file.write_text(text)
        seen.add(fingerprint(dataset, "data"))
    dataset._cache = {0: "filled"}
    assert len(seen | {fingerprint(dataset, "data")}) == 3


class Unreadable:
    def __getattribute__(self, name):
        raise RuntimeError("nothing can be asked of it")


class Endless(dict):
    def __len__(self):
        raise TypeError("it has no length")


def test_a_dataset_can_be_fingerprinted_whatever_it_holds():
    def dataset(size):
        session, fill = requests.Session(), v2.Pad(2, fill={tv_tensors.Mask: 0, tv_tensors.Image: 9})
        session.cookies.set("name", "value")
        held = {"session": session, "fill": fill, "proxy": Unreadable(), "table": Endless(), "keys": {1: 2, "a": None}}
        vars(made := Numbers(count=size)).update(held)
        return made

    assert fingerprint(dataset(4), "data") == fingerprint(dataset(4), "data") != fingerprint(dataset(5), "data")
    assert fingerprint(dataset(4), "exact") and named_settings(dataset(4))["count"] == "4"
    assert generators_in(dataset(4)) == files_in(dataset(4)) == []
