"""Render tensors from lazy pixels: immediately, or at collation if no user code can see them before then."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from speedtune.engines.kernels import Destination, with_slack
from speedtune.fastpath.checks import PIXELS
from speedtune.fastpath.escape import only_returned
from speedtune.fastpath.forms import Form
from speedtune.fastpath.pixels import Origin, Pixels
from speedtune.fastpath.scope import Scope, using
from speedtune.fastpath.threads import in_parallel

Erasure = tuple[slice, slice, np.ndarray]
"""An erasure is the rows and columns of a box, and the float32 values that are written over it."""

_LEAST_FOR_THREADS = 200_000
"""For fewer pixels than this, starting threads costs more than it saves."""


class Recipe(NamedTuple):
    """A lazy tensor: its pixels, the form that they are converted to, and the boxes to erase."""

    pixels: Pixels
    form: Form
    erasures: tuple[Erasure, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        width, height = self.pixels.size
        return self.form.channels, height, width

    def empty(self) -> torch.Tensor:
        shape = self.shape
        return torch.empty_strided(shape, self.form.strides(shape[1], shape[2]), dtype=self.form.dtype)

    def tensor(self) -> torch.Tensor:
        """Render the tensor now, and check it against the library if a spot check is due."""
        checks = self.pixels.scope.checks
        if checks.is_due(PIXELS):
            with checks.checking(PIXELS):
                return self._checked()
        Render.into(self, tensor := self.empty()).run()
        tensor.__class__ = self.form.kind
        return tensor

    def _checked(self) -> torch.Tensor:
        scope = self.pixels.scope
        known = len(scope.differences)
        theirs: torch.Tensor = self.form.apply(self.pixels.checked())
        plain = theirs.as_subclass(torch.Tensor)
        erase(plain, self.erasures)
        Render.into(self, ours := self.empty()).run()
        is_equal = scope.checks.tolerance or array_of(ours).tobytes() == array_of(plain).tobytes()
        if len(scope.differences) == known and not (is_equal and ours.stride() == plain.stride()):
            scope.differs("to_tensor")
        return theirs


def erase(tensor: torch.Tensor, erasures: tuple[Erasure, ...]) -> None:
    for rows, columns, fill in erasures:
        array_of(tensor)[:, rows, columns] = fill


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a NumPy view of a dense tensor's memory. `numpy()` would make the tensor's storage non-resizable."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    dtype = np.dtype(np.float32 if tensor.dtype is torch.float32 else np.uint8)
    return np.ndarray(tuple(tensor.shape), dtype, memory, 0, [dtype.itemsize * step for step in tensor.stride()])


class Render(NamedTuple):
    """A deferred write of one image into memory that `tensor` keeps alive."""

    pixels: Pixels
    target: Destination
    tensor: torch.Tensor
    erasures: tuple[Erasure, ...] = ()

    @classmethod
    def into(cls, recipe: Recipe, tensor: torch.Tensor) -> "Render":
        target = Destination(tensor.data_ptr(), tensor.stride(2) == 1, recipe.form.table_address)
        return cls(recipe.pixels, target, tensor, recipe.erasures)

    def run(self) -> None:
        self.pixels.render_to(self.target)
        erase(self.tensor, self.erasures)


def render_all(scope: Scope, renders: list[Render]) -> None:
    """Run renders on the scope's threads. Those of one source image share a thread, so that it is read only once."""
    groups = defaultdict(list)
    for render in renders:
        if scope.differences:  # These ops were recorded before a check failed, so use the library.
            pixels = render.pixels
            with using(None):
                levels = pixels.replay().tobytes()
            pixels.rebase(Origin(pixels.mode, pixels.size, with_slack(len(levels), levels)))
        groups[id(render.pixels.source)].append(render)
    area = sum(render.pixels.extent[0] * render.pixels.extent[1] for render in renders) if scope.threads > 1 else 0
    threads = scope.threads if area >= _LEAST_FOR_THREADS else 1
    if threads > 1:
        scope.counts["threads"] += 1
    with using(None):
        in_parallel(_run_each, list(groups.values()), threads)


def _run_each(renders: list[Render]) -> None:
    for render in renders:
        render.run()


class Pending(torch.Tensor):
    """A tensor whose memory has not been written yet. Rendering turns it into an ordinary tensor.

    Bytecode analysis has shown that no Python code inspects it. Compiled code between two frames may still hold it, as
    `lru_cache` does, so any torch call renders it, and so does the end of the batch.
    """

    recipe: Recipe

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        found = list(_pending_in((arguments, list((keywords or {}).values()))))
        if found:
            _settle(found[0].recipe.pixels.scope, found)
        return function(*arguments, **(keywords or {}))


def _pending_in(value: Any) -> Iterator[Pending]:
    if type(value) is Pending:
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _pending_in(part)


def deliver(scope: Scope, recipe: Recipe, caller: FrameType) -> torch.Tensor:
    """Return the tensor for `caller`, and defer its rendering if no code could notice that."""
    if "stack" in scope.off or scope.checks.is_due(PIXELS) or not only_returned(caller, scope.fetcher):
        return recipe.tensor()
    tensor: Any = recipe.empty()
    tensor.recipe, tensor.__class__ = recipe, Pending
    scope.settlers["tensors"] = _settle_all
    scope.tensors.append(weakref.ref(tensor))
    return tensor


def _settle_all(scope: Scope) -> None:
    tensors, scope.tensors = scope.tensors, []
    _settle(scope, [tensor for reference in tensors if (tensor := reference()) is not None])


def _settle(scope: Scope, tensors: list[Any]) -> None:
    renders = []
    for tensor in tensors:
        if type(tensor) is Pending:
            recipe, tensor.__class__ = vars(tensor).pop("recipe"), torch.Tensor  # type: ignore[assignment]
            renders.append(Render.into(recipe, tensor))
            tensor.__class__ = recipe.form.kind
    render_all(scope, renders)
