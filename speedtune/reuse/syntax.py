"""A function's source as statements that do one thing each, and new code compiled from those."""

import ast
import copy
import gc
import inspect
import linecache
import types
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch

from speedtune.identity.fingerprint import code_key
from speedtune.reuse.albumentations import stand_in_for
from speedtune.reuse.inputs import is_users
from speedtune.reuse.liveness import read_late, targets_of
from speedtune.system.patches import unpatched

RUN = "_speedtune"
"""The name by which rewritten code reaches the object that keeps its values."""

Block = list[ast.stmt]

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SEES_ITS_SCOPE = {"locals", "eval", "exec", "_getframe"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class CannotCut(Exception):
    """Says why, as the end of a sentence."""


def function_behind(callee: Any) -> tuple[types.FunctionType, tuple[Any, ...]] | None:
    """The Python function that calling this runs, and the arguments that come before the caller's."""
    if isinstance(callee, torch.nn.Module) and type(callee).__call__ is torch.nn.Module.__call__:
        callee = None if any(getattr(callee, hooks) for hooks in _HOOKS) else callee.forward
    elif not isinstance(callee, types.FunctionType | types.MethodType | type) and callable(callee):
        callee = callee.__call__
    if isinstance(callee, types.MethodType) and isinstance(callee.__func__, types.FunctionType):
        return stand_in_for(unpatched(callee.__func__)), (callee.__self__,)
    return (callee, ()) if isinstance(callee, types.FunctionType) else None


def statements(text: str, at: ast.AST, **parts: ast.AST | Block) -> Block:
    """Parsed from `text`, on the line of `at`. A name in `parts` is replaced by that expression or block."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            is_block = isinstance(node.value, ast.Name) and node.value.id in parts
            return parts[node.value.id] if is_block else self.generic_visit(node)  # type: ignore[attr-defined]

    parsed = _parse(text)
    for node in ast.walk(parsed):
        ast.copy_location(node, at)
    return Fill().visit(parsed).body


class Source:
    """One function, with its body in a form where each statement makes at most one call."""

    def __init__(self, function: types.FunctionType) -> None:
        self.code = code = function.__code__
        if code.co_flags & _SUSPENDS or not _SEES_ITS_SCOPE.isdisjoint(code.co_names):
            raise CannotCut("it is a generator, or looks at its own variables")
        self.variables = {*code.co_varnames, *code.co_cellvars}
        self._temporaries = count()
        for self._class, self._definition in _definitions(code, function.__globals__):
            if code_key(self.compile(self._definition.body, calls_run=False)) == code_key(code):
                break
        else:
            raise CannotCut("its source cannot be found, or has changed since it was imported")
        nodes = [node for each in self._definition.body for node in ast.walk(each)]
        if any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
            raise CannotCut("it sets a global or nonlocal variable")
        if any(isinstance(node, ast.Name) and node.id.startswith("__") and node.id[-2:] != "__" for node in nodes):
            raise CannotCut("it has a variable whose name begins with two underscores")
        self.body = self._block(self._definition.body)
        self.always_needed = read_late(self._definition.body) & set(code.co_cellvars)
        self.is_users = is_users(code)

    def where(self, node: ast.stmt | None = None) -> str:
        return f"{self.code.co_filename}, line {node.lineno if node else self.code.co_firstlineno}"

    def temporary(self) -> str:
        self.variables.add(name := f"{RUN}_{next(self._temporaries)}")
        return name

    def compile(self, body: Block, *, calls_run: bool = True) -> types.CodeType:
        """With another body. The free variables are the function's own, and `RUN`."""
        definition = copy.copy(self._definition)
        definition.name, definition.body, definition.decorator_list = f"{RUN}_function", body or [ast.Pass()], []
        free = ", ".join([*self.code.co_freevars, *[RUN] * calls_run])
        # A class of the same name but for underscores mangles private names alike, and hides no global.
        inner = f"class ____{self._class}:\n  BODY" if self._class else "BODY"
        module = ast.Module(statements(f"def outer({free}):\n {inner}", self._definition, BODY=[definition]), [])
        code = compile(ast.fix_missing_locations(module), self.code.co_filename, "exec", dont_inherit=True)
        while code.co_name != definition.name:
            inside = [each for each in code.co_consts if isinstance(each, types.CodeType)]
            code = inside[-1]
        return code.replace(co_name=self.code.co_name, co_qualname=self.code.co_qualname)

    def _block(self, body: Sequence[ast.stmt]) -> Block:
        return [each for statement in body for each in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> Block:
        before: Block = []
        node = copy.copy(node)
        if isinstance(node, ast.If):
            test = self._named(_expression("True if TEST else False", node, TEST=node.test), before)
            node.test, node.body, node.orelse = test, self._block(node.body), self._block(node.orelse)
        elif isinstance(node, ast.With | ast.Try):
            node.body = self._block(node.body)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr) and node.value is not None:
            if isinstance(choice := node.value, ast.IfExp):
                one, other = copy.copy(node), copy.copy(node)
                one.value, other.value = choice.body, choice.orelse
                return self._statement(ast.copy_location(ast.If(choice.test, [one], [other]), node))
            if not any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
                node.value = self._operands(node.value, before)
            is_plain = isinstance(node, ast.Expr) or all(isinstance(each, ast.Name) for each in targets_of(node))
            if isinstance(node, ast.Return) or not is_plain:
                node.value = self._named(node.value, before)
        return [*before, node]

    def _named(self, value: ast.expr, before: Block) -> ast.expr:
        if isinstance(value, ast.Name | ast.Constant):
            return value
        before += statements(f"{(name := self.temporary())} = VALUE", value, VALUE=value)
        return ast.copy_location(ast.Name(name, ast.Load()), value)

    def _atom(self, node: Any, before: Block) -> Any:
        """What is left in place of an operand once it has been worked out: names, attributes and constants."""
        if node is None or isinstance(node, ast.Name | ast.Constant):
            return node
        node = self._operands(node, before)
        stays = isinstance(node, ast.Attribute | ast.Slice | ast.Tuple | ast.keyword) and not _unpacks(node)
        return node if stays else self._named(node, before)

    def _operands(self, node: Any, before: Block) -> Any:
        node = copy.copy(node)
        if isinstance(node, ast.Dict) and not _unpacks(node):
            pairs = [
                (self._atom(key, before), self._atom(value, before))
                for key, value in zip(node.keys, node.values, strict=True)
            ]
            node.keys, node.values = [key for key, _ in pairs], [value for _, value in pairs]
        elif type(node) in _OPERANDS:
            for name in _OPERANDS[type(node)][: 1 if _unpacks(node) and isinstance(node, ast.Call) else None]:
                if isinstance(part := getattr(node, name), list):
                    setattr(node, name, part if _unpacks(node) else [self._atom(each, before) for each in part])
                else:
                    setattr(node, name, self._atom(part, before))
        return node


_OPERANDS: dict[type, tuple[str, ...]] = {
    ast.Call: ("func", "args", "keywords"),
    ast.keyword: ("value",),
    ast.Attribute: ("value",),
    ast.Subscript: ("value", "slice"),
    ast.Slice: ("lower", "upper", "step"),
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.Tuple: ("elts",),
    ast.List: ("elts",),
}
"""The expressions that work out all their operands, in this order."""


def _unpacks(node: ast.AST) -> bool:
    parts = [*getattr(node, "args", ()), *getattr(node, "elts", ()), *getattr(node, "keys", ())]
    keywords = getattr(node, "keywords", ())
    return any(part is None or isinstance(part, ast.Starred) for part in parts) or any(
        not each.arg for each in keywords
    )


def _parse(text: str) -> ast.Module:
    """In Python 3.11 it fails if a finaliser parses meanwhile, as one does whose error is printed."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return ast.parse(text)
    finally:
        if collects:
            gc.enable()


def _definitions(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str | None, ast.FunctionDef]]:
    """Those on the code's first line, each with the name of the class that it stands in."""
    text = "".join(linecache.getlines(code.co_filename, namespace))
    try:
        module = _parse(text)
    except SyntaxError:  # a notebook's cell may hold commands of its own
        lines = ("" if line.lstrip().startswith(("%", "!")) else line for line in text.split("\n"))
        try:
            module = _parse("\n".join(lines))
        except SyntaxError:
            return
    waiting: list[tuple[str | None, ast.AST]] = [(None, module)]
    while waiting:
        kind, node = waiting.pop()
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            (definition,) = statements("def function():\n return BODY", node, BODY=node.body)
            assert isinstance(definition, ast.FunctionDef)
            definition.args = node.args
            yield kind, definition
        elif isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
            yield kind, node
        waiting += [
            (node.name if isinstance(node, ast.ClassDef) else kind, each) for each in ast.iter_child_nodes(node)
        ]


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def with_code(function: types.FunctionType, code: types.CodeType, run: object) -> types.FunctionType:
    """The function with code from `Source.compile`. It shares its globals and closure."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells.get(name) or types.CellType(run) if name == RUN else cells[name] for name in code.co_freevars)
    twin = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def routed(node: ast.stmt, place: int) -> ast.stmt | None:
    """The statement, with `RUN.callee` choosing the function that it calls. None if it is no call."""
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr) else None
    if isinstance(value, ast.Subscript) and not any(isinstance(each, ast.Slice) for each in ast.walk(value.slice)):
        if _unpacks(value.slice):
            return None
        value = ast.Call(_expression("ITEMS.__getitem__", node, ITEMS=value.value), [value.slice], [])
    if not isinstance(value, ast.Call):
        return None
    function = _expression(f"{RUN}.callee({place}, FUNCTION)", node, FUNCTION=value.func)
    done: Any = copy.copy(node)
    done.value = ast.copy_location(ast.Call(function, value.args, value.keywords), node.value)  # type: ignore[attr-defined]
    return done


def is_loop_over_steps(node: ast.stmt) -> bool:
    """Whether it can be run a turn at a time."""
    if not isinstance(node, ast.For) or node.orelse:
        return False
    steps = node.iter
    while isinstance(steps, ast.Attribute):
        steps = steps.value
    inside = [each for part in node.body for each in ast.walk(part)]
    names = {each.id for each in inside if isinstance(each, ast.Name)}
    leaves = any(isinstance(each, ast.Break | ast.Return) for each in inside)
    return isinstance(steps, ast.Name) and not leaves and (steps is not node.iter or steps.id not in names)


def with_steps(loop: ast.For, text: str) -> ast.For:
    """The loop over what `text` makes of its own STEPS."""
    done = copy.copy(loop)
    done.iter = _expression(text, loop, STEPS=loop.iter)
    return done


def turn(loop: ast.For, start: int, stop: int | None) -> ast.For:
    return with_steps(loop, f"{RUN}.turns(STEPS, {start}, {stop})")


def _expression(text: str, at: ast.AST, **parts: ast.AST) -> ast.expr:
    return statements(f"({text},)", at, **parts)[0].value.elts[0]  # type: ignore[attr-defined]
