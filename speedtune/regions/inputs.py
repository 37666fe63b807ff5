"""Evaluate what a region reads from outside, such as `self.paths[index]`, without running any of the user's code."""

import ast
import copy
from collections.abc import Callable, Sequence
from pathlib import PosixPath
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.values import DESCRIBERS, Description
from speedtune.regions.known import ATTRIBUTES

CONTAINERS: set[type] = {list, tuple, dict, str, np.ndarray, np.memmap, torch.Tensor, torch.Size}
"""Indexing one of these by a plain value runs only its library's code. Adapters add to them."""
_PLAIN_LOOKUPS = (object.__getattribute__, SimpleNamespace.__getattribute__)
_ABSENT: Any = object()


def root_of(node: ast.AST) -> str | None:
    """Return the name at the start of a chain of attributes and subscripts, or None for any other expression."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and node.attr.startswith("__"):  # Python mangles it inside a class.
            return None
        if isinstance(node, ast.Subscript) and not _is_index(node.slice):
            return None
        node = node.value
    return node.id if isinstance(node, ast.Name) and not node.id.startswith("__") else None


def _is_index(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("len", "int") and not node.keywords and all(map(_is_index, node.args))
    if isinstance(node, ast.Tuple | ast.Slice | ast.BinOp | ast.UnaryOp):
        return all(_is_index(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
    return isinstance(node, ast.Constant) or root_of(node) is not None


def evaluator(roots: Sequence[str], chains: Sequence[ast.expr]) -> Callable[..., tuple[Any, ...]]:
    """Return a function from the values of the roots to those of the chains. It raises `Unknown` where it must stop."""
    guarded = "".join(f"{_guarded(chain)}, " for chain in chains)
    guards = {"__attribute": _attribute, "__item": _item, "__call": _call, "__plain": _plain, "__key": np.s_}
    return eval(f"lambda {', '.join(roots)}: ({guarded})", guards)


def _guarded(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"__attribute({_guarded(node.value)}, {node.attr!r})"
    if isinstance(node, ast.Subscript):
        key = ast.Subscript(ast.Name("__key"), _Index().visit(copy.deepcopy(node.slice)))
        return f"__item({_guarded(node.value)}, {ast.unparse(key)})"
    if isinstance(node, ast.Call):
        return f"__call({', '.join(map(_guarded, (node.func, *node.args)))})"
    return ast.unparse(node if isinstance(node, ast.Name) else _Index().visit(copy.deepcopy(node)))


class _Index(ast.NodeTransformer):
    """A transformer that makes an index compute only with plain values."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            return ast.Name(f"__plain({_guarded(node)})")
        return self.generic_visit(node)


def _plain(value: Any) -> Any:
    if type(value) is not int:
        Description().of(value)
    return value


def _call(function: Any, value: Any) -> int:
    if function is len and type(value) in CONTAINERS:
        return len(value)
    if function is int:
        return int(_plain(value))
    raise Unknown


def _item(container: Any, key: Any) -> Any:
    if type(container) not in CONTAINERS:
        raise Unknown
    return container[key]


def _attribute(holder: Any, name: str) -> Any:
    kind = type(holder)
    if kind is ModuleType:
        return vars(holder)[name] if name in vars(holder) else _from_a_lazy_module(holder, name)
    if kind in CONTAINERS or kind in DESCRIBERS or kind is PosixPath:
        if name in ATTRIBUTES or not hasattr(kind, name):  # A pandas row has an attribute for each label.
            return getattr(holder, name)
        raise Unknown
    bases = holder.__mro__ if kind is type else kind.__mro__  # Settings are often kept in a plain class.
    declared = next((vars(base)[name] for base in bases if name in vars(base)), _ABSENT)
    if kind is type and not hasattr(type(declared), "__get__"):
        return getattr(holder, name)
    if kind.__getattribute__ not in _PLAIN_LOOKUPS:
        raise Unknown
    if type(declared) is not MemberDescriptorType and hasattr(type(declared), "__get__"):
        raise Unknown
    return object.__getattribute__(holder, name)


def _from_a_lazy_module(module: ModuleType, name: str) -> Any:
    if module.__name__.partition(".")[0] not in ("librosa", "numpy", "scipy"):
        raise Unknown
    return getattr(module, name)
