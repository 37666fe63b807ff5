"""MONAI's transforms and tensors as plain values, which the call cache can describe and store."""

import threading
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
from monai.data import MetaTensor
from torch import Tensor

from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.values import is_unpatched, package_of

_META, _ID, _GIVEN = (f"speedtune's {name}" for name in ("MetaTensor", "id", "input"))
_MUTABLE = (list, dict, np.ndarray, Tensor)


def settings_of(value: Any, objects: list[Any]) -> Any:
    """Return all that a transform was set up with, and add the objects that it is made of to `objects`."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(settings_of(each, objects) for each in value)
    if kind is dict:
        return {name: settings_of(each, objects) for name, each in value.items()}
    if kind is FunctionType and package_of(value) == "monai" and not value.__closure__:
        return value.__module__, value.__qualname__
    if not kind.__module__.startswith("monai.") or isinstance(value, Enum):
        return value
    if kind is MetaTensor or not is_unpatched(kind, "monai"):
        raise Unknown
    objects.append(value)
    # A reader keeps the names of its last files, and whether a transform is traced is a setting of each thread.
    state = {name: each for name, each in vars(value).items() if type(each) is not threading.local}
    state |= {"filenames": None, "tracing": getattr(value, "tracing", None)}
    return kind.__module__, kind.__qualname__, settings_of(state, objects)


class Converter:
    """It turns a result into plain values and back. What was one object before is one object after.

    An applied operation holds the `id` of its transform, which is stored as a position in `objects`. A value of
    `given` that the result holds as it is, such as a list of labels, is stored as its key.
    """

    def __init__(self, objects: list[Any], given: Any = None) -> None:
        self._ids, self._given = list(map(id, objects)), given if type(given) is dict else {}
        self._done: dict[int, Any] = {}
        self.tensors: list[Tensor] = []

    def plain(self, result: Any) -> Any:
        self._done = {id(each): (_GIVEN, key) for key, each in self._given.items() if isinstance(each, _MUTABLE)}
        return self._plain(result)

    def _plain(self, value: Any) -> Any:
        if (kind := type(value)) is Tensor:
            self.tensors.append(value)
        if id(value) in self._done:
            return self._done[id(value)]
        if kind is MetaTensor:
            made: Any = _META, self._plain(value.as_tensor()), self._plain(vars(value))
        elif kind is dict:
            made = {key: self._plain(each) for key, each in value.items()}
            if type(made.get("id")) is int and "class" in made:
                made["id"] = _ID, self._ids.index(made["id"]) if made["id"] in self._ids else None
        elif kind in (list, tuple):
            made = kind(map(self._plain, value))
        else:
            return value
        self._done[id(value)] = made
        return made

    def restored(self, value: Any) -> Any:
        if (kind := type(value)) not in (dict, list, tuple):
            return value
        if id(value) in self._done:
            return self._done[id(value)]
        tag = value[0] if kind is tuple and value and type(value[0]) is str else None
        if tag == _META:
            made = value[1].as_subclass(MetaTensor)
            made.__dict__ = self.restored(value[2])
        elif tag == _ID:  # A transform that lived only during the call has left an address that means nothing.
            made = id(self) if value[1] is None else self._ids[value[1]]
        elif tag == _GIVEN:
            made = self._given[value[1]]
        elif kind is dict:
            made = {key: self.restored(each) for key, each in value.items()}
        else:
            made = kind(map(self.restored, value))
        self._done[id(value)] = made
        return made
