"""Attribute a stack of Python frames to a stage of loading: reading, a transform, a line of user code, and so on."""

import linecache
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeVar

from speedtune.errors import without_secrets
from speedtune.fastpath.reasons import is_the_users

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
        (r"speedtune/(sources/decode|pipeline/undecoded|fastpath/decoding)\.py", DECODE),
    ]
]
_OURS = [
    (re.compile(pattern), label)
    for pattern, label in [
        (r"speedtune/(engines|pipeline|fastpath|adapters)/", ENGINE),
        (
            r"speedtune/(sources/(?!dataset)|cache/calls|batches/checksums|libraries/shared/(pack|mapped|joined|shards))",
            READ,
        ),
        (r"speedtune/samples/collate|torch/utils/data/_utils/collate\.py", COLLATE),
    ]
]
_DECODES_IN_C = re.compile(r"\b(imread|imdecode)\(")
"""These C functions have no Python frame, so the line that calls one counts as decoding."""
_CALLS = ("__call__", "forward")
_NO_STEPS = ("datasets", "webdataset", "speedtune", "torch")  # Their callables only wrap steps or operators.
_STRING = re.compile(r"\"[^\"]*\"|'[^']*'")
_LONGEST_LINE, _LONGEST_STRING = 60, 16


def in_stage(label: Label, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` under this label. The profiler counts only what runs inside such a call."""
    return function(*arguments)


@cache
def _about(code: CodeType) -> tuple[Label | None, Label | None, bool]:
    """Return the code's label if it reads or decodes, its label as another known stage, and whether it is user code."""
    if is_the_users(code.co_filename):
        return None, None, True
    place = f"{code.co_filename}:{code.co_name}"
    found = (next((label for pattern, label in table if pattern.search(place)), None) for table in (_INPUT, _OURS))
    return next(found), next(found), False


@cache
def source_line(file: str, number: int) -> str:
    """Return the start of a source line, without long string literals, which may be secrets."""
    text = without_secrets(linecache.getline(file, number).strip())
    text = _STRING.sub(lambda found: found[0] if len(found[0]) <= _LONGEST_STRING else '"..."', text)
    return text[:_LONGEST_LINE] + "..." * (len(text) > _LONGEST_LINE)


def _line(code: CodeType, number: int) -> str:
    """Name a stage by its line or, for code with no source, by its function."""
    if text := source_line(code.co_filename, number):
        return f"{os.path.basename(code.co_filename)}:{number} {text}"
    return f"{code.co_qualname}()"


def without_its_number(name: str) -> str:
    """Return a stage name without its line number, so that it stays the same when lines are added above it."""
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
    within = "lines"  # Later it may be a 'container' of steps, the user's 'own step', a 'library step' or 'input'.
    for frame in reversed(frames):
        code, (reads, known, is_own) = frame.f_code, _about(frame.f_code)
        package = (module := str(frame.f_globals.get("__name__"))).partition(".")[0]
        is_a_layer = module.startswith("torch.nn.")
        is_foreign = is_a_layer or (package not in _NO_STEPS and package not in sys.stdlib_module_names)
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
            line = _line(code, frame.f_lineno or code.co_firstlineno)
            label, within = Label("decode" if _DECODES_IN_C.search(line) else outer.kind, line), "lines"
        elif known and not within.endswith("step") and outer not in (DATASET, TRANSFORM, COLLATE):
            label = known
        elif label is DATASET and package not in ("torch", "speedtune") and package not in sys.stdlib_module_names:
            label = Label("dataset", f"the library {package}")
    return label


def _holds_steps(step: object) -> bool:
    attributes = getattr(step, "__dict__", {})
    held = attributes.keys() | attributes.get("_modules", {}).keys()
    return bool({"transforms", "lambd"} & held) or type(step).__name__ == "Sequential"
