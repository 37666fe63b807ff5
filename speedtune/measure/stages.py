"""Which stage of a sample's making a stack of Python frames is in: reading, a step, a line of the user's, and so on."""

import linecache
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeVar

from speedtune.errors import without_secrets
from speedtune.reuse.inputs import is_users
from speedtune.system.patches import Hooks

T = TypeVar("T")
Kind = Literal["read", "decode", "dataset", "transform", "engine", "loader", "collate", "transfer"]


class Label(NamedTuple):
    kind: Kind
    name: str


READ, DECODE = Label("read", "reading"), Label("decode", "decoding")
DATASET, TRANSFORM = Label("dataset", "the Dataset"), Label("transform", "the transform")
COLLATE, TRANSFER = Label("collate", "collation"), Label("transfer", "hand-over")
ENGINE = Label("engine", "the engine's work on pixels")

_INPUT = [
    (re.compile(pattern), label)
    for pattern, label in [
        (r"PIL/Image\.py:open$|PIL/.*:load_read$|torchvision/io/.*:read_file$|speedtune/system/s3\.py", READ),
        (r"/(tarfile|zipfile|socket|ssl|sqlite3|h5py|lmdb|fsspec|botocore|zarr|requests)(\.py|/)", READ),
        (r"numpy/lib/_?npyio|torch/serialization\.py|pandas/io/|pathlib.*:read_(bytes|text)$", READ),
        (r"PIL/ImageFile\.py:load$|torchvision/io/|/(soundfile\.py|torchcodec/|av/|decord/|nibabel/|pydicom/)", DECODE),
        (r"speedtune/(sources/decode|engines/undecoded)\.py|speedtune/measure/stages\.py:_decode$", DECODE),
    ]
]
_OURS = [
    (re.compile(pattern), label)
    for pattern, label in [
        (r"speedtune/(engines|pipeline)/", ENGINE),
        (r"speedtune/(sources/(?!dataset)|reuse/table|libraries/(checksums|shared/(pack|mapped|joined|shards)))", READ),
        (r"speedtune/samples/collate|torch/utils/data/_utils/collate\.py", COLLATE),
    ]
]
_CALLS = ("__call__", "forward")
_NO_STEPS = ("datasets", "webdataset", "speedtune")
"""Their callables wrap the user's steps."""
_STRING = re.compile(r"\"[^\"]*\"|'[^']*'")
_LONGEST_LINE, _LONGEST_STRING = 60, 16


def in_stage(label: Label, function: Callable[..., T], *arguments: Any) -> T:
    """Only what runs below this call counts."""
    return function(*arguments)


def _decode(original: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    return original(*arguments, **keywords)


HOOKS: Hooks = dict.fromkeys(("cv2:imread", "cv2:imdecode"), _decode)
"""For functions in C, which have no frame."""


@cache
def _about(code: CodeType) -> tuple[Label | None, Label | None, bool]:
    """Its label if it reads or decodes; if it is another part that is known; and whether it is the user's."""
    if is_users(code):
        return None, None, True
    place = f"{code.co_filename}:{code.co_name}"
    found = (next((label for pattern, label in table if pattern.search(place)), None) for table in (_INPUT, _OURS))
    return next(found), next(found), False


@cache
def _line(file: str, number: int) -> str:
    """Without long strings, which may be secrets."""
    text = without_secrets(linecache.getline(file, number).strip())
    text = _STRING.sub(lambda found: found[0] if len(found[0]) <= _LONGEST_STRING else '"..."', text)
    return f"{os.path.basename(file)}:{number} {text[:_LONGEST_LINE]}{'...' * (len(text) > _LONGEST_LINE)}".strip()


def without_its_number(name: str) -> str:
    """What stays of a line's name when lines are added above it."""
    return re.sub(r"(\.py):\d+", r"\1", name)


def stage_of(frame: FrameType | None) -> Label | None:
    frames = []
    while frame and frame.f_code is not in_stage.__code__:
        frames.append(frame)
        frame = frame.f_back
    if frame is None:
        return None
    label = outer = frame.f_locals["label"]
    step: Kind = "collate" if outer is COLLATE else "transform"
    within = "lines"  # or a 'container' of steps, the 'own step' of the user, a 'library step', or 'input'
    for frame in reversed(frames):
        code, (reads, known, is_own) = frame.f_code, _about(frame.f_code)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_foreign = package not in _NO_STEPS and package not in sys.stdlib_module_names
        if reads:
            label, within = reads, "input"
        elif within == "input":
            continue
        elif code.co_name in _CALLS and (is_own or (is_foreign and within != "library step")) and code.co_argcount:
            called = frame.f_locals.get(code.co_varnames[0])
            label = Label(step, type(called).__name__)
            within = "container" if _holds_steps(called) else "own step" if is_own else "library step"
        elif is_own and within == "container":
            where = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" * (code.co_name == "<lambda>")
            label, within = Label(step, code.co_name.strip("<>") + where), "own step"
        elif is_own and within != "own step":
            label, within = Label(outer.kind, _line(code.co_filename, frame.f_lineno or code.co_firstlineno)), "lines"
        elif known and not within.endswith("step") and outer not in (DATASET, TRANSFORM, COLLATE):
            label, within = known, "container" if code.co_filename.endswith("engines/batchwise.py") else within
        elif label is DATASET and package not in ("torch", "speedtune") and package not in sys.stdlib_module_names:
            label = Label("dataset", f"the library {package}")
    return label


def _holds_steps(step: object) -> bool:
    attributes = getattr(step, "__dict__", {})
    held = attributes.keys() | attributes.get("_modules", {}).keys()
    return bool({"transforms", "lambd"} & held) or type(step).__name__ == "Sequential"
