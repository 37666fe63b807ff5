"""Find a function's regions, and compile a version of it that looks each one up before it runs it as written."""

import ast
import builtins
import linecache
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from enum import IntEnum
from types import CodeType, FunctionType, ModuleType
from typing import Any

from speedtune.fastpath.escape import SEE_LOCALS
from speedtune.regions import known
from speedtune.regions.purity import Effects, names_in
from speedtune.regions.running import Region

_CALL, _FIRST, _RESULT = "_speedtune_call", "_speedtune_first", "_speedtune_result"
_TEMPLATE = """
try:
    {call} = {region!r}.enter({roots})
except NameError:
    {call} = {region!r}.uncached
if {call}.is_hit:
    [{outputs}] = {call}.result
    {unused}{call} = None
else:
    with {call}:
        pass
    {call} = {call}.store([{outputs}], [{sliced}])
"""
_DRAWS = re.compile("rand|rng|uniform|choice|get_params")
_MAKES_ANOTHER = re.compile(r"^(cv2|torch)\.[\w.]+$|\.(array|astype|copy|frombuffer|load)$")


class _Origin(IntEnum):
    """Where a local's value comes from. This only guesses whether keys will repeat, and never decides what is pure."""

    KNOWN = 0
    UNKNOWN = 1
    """It may be random, so a statement that brings it in starts a region of its own."""
    RANDOM = 2
    """Statements that read it are left out, unless they read a file."""


def rewrite(functions: Sequence[FunctionType]) -> dict[FunctionType, CodeType]:
    """Return new code for those of one file's functions that have regions, and whose source is still what they run."""
    path = functions[0].__code__.co_filename
    source = "".join(linecache.getlines(path, functions[0].__globals__))
    if "numba" in source:  # It compiles a function's bytecode when that is first called.
        return {}
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
        regions: dict[str, Region] = {}
        changed = []
        places = {(node.name, _first_line(node)): node for node in _definitions_in(tree)}
        for function in functions:
            code, count = function.__code__, len(regions)
            if node := places.pop(place := (code.co_name, code.co_firstlineno), None):
                node.body = _Rewriter(function, node, regions).block(node.body)
                ast.fix_missing_locations(node)
                changed += [(place, code)] * (len(regions) > count)
        if not changed:
            return {}
        compiled, made = (_codes_in(compile(each, path, "exec", dont_inherit=True)) for each in (source, tree))
    placed = {function: (function.__code__.co_name, function.__code__.co_firstlineno) for function in functions}
    return {
        function: _holding(made[place], regions)
        for function, place in placed.items()
        if (place, function.__code__) in changed and compiled.get(place) == function.__code__
    }


def _definitions_in(node: ast.AST) -> Iterator[ast.FunctionDef]:
    """Yield the functions that are defined at any depth. Expressions hold none, and are most of a file."""
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.FunctionDef) else ()
        yield from () if isinstance(child, ast.expr) else _definitions_in(child)


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def _codes_in(code: CodeType) -> dict[tuple[str, int], CodeType]:
    nested = (_codes_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {(code.co_name, code.co_firstlineno): code, **{key: each for codes in nested for key, each in codes.items()}}


def _holding(code: CodeType, regions: dict[str, Region]) -> CodeType:
    """Put each region in the place of the constant that names it."""
    constants = (_holding(each, regions) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_consts=tuple(regions.get(each, each) if type(each) is str else each for each in constants))


class _Rewriter:
    """The state of the rewriting of one function, as it goes through the statements in order."""

    def __init__(self, function: FunctionType, node: ast.FunctionDef, regions: dict[str, Region]) -> None:
        code, self._regions = function.__code__, regions
        self._own = frozenset({*code.co_varnames, *code.co_cellvars, _FIRST, _RESULT})
        self._cells = set(code.co_cellvars)
        self._is_inspected = bool(SEE_LOCALS.intersection(code.co_names))
        parameters = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name != "self"]
        self._origins = dict.fromkeys(parameters[1:], _Origin.UNKNOWN)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._outside = vars(builtins) | function.__globals__ | {name: _content(cell) for name, cell in cells}
        self._imports = dict(_imports_in(node))

    def block(self, statements: list[ast.stmt], later: Sequence[ast.AST] = (), loops: Sequence[ast.AST] = ()) -> Any:
        """Return the statements with each region wrapped. `later` and `loops` are the code that can run after them."""
        if self._is_inspected:
            return statements
        waiting, done = list(statements), list[ast.stmt]()
        while waiting:
            effects, count = self._longest_region(waiting)
            if effects is None and (parts := self._hoisted(waiting[0])):
                done.append(parts[0])
                waiting[:1] = parts[1:]
                self._follow(parts[0], _Origin.UNKNOWN)
                effects, count = self._longest_region(waiting)
            taken, waiting = waiting[: count or 1], waiting[count or 1 :]
            if effects is None:
                done.append(self._entered(taken[0], [*waiting, *later], loops))
                continue
            ending = [_placed(f"return {_RESULT}", taken[-1])[0]] * isinstance(taken[-1], ast.Return)
            done += [*self._wrapped(effects, taken, [*ending, *waiting], later, loops), *ending]
            done += _placed(f"del {_FIRST}", taken[-1]) * (_FIRST in names_in(effects.reads.values()) and not ending)
        return done

    def _entered(self, node: ast.stmt, later: list[ast.AST], loops: Sequence[ast.AST]) -> ast.stmt:
        """Look for regions inside a statement that belongs to none."""
        is_pure = Effects(self._dotted, self._own).then(node) is not None
        self._follow(node, _Origin.KNOWN if is_pure else _Origin.UNKNOWN)
        if isinstance(node, ast.For | ast.While):
            loops = [*loops, node]
        if isinstance(node, ast.If | ast.With | ast.For | ast.While):
            for name in {"body", "orelse"}.intersection(node._fields):
                setattr(node, name, self.block(getattr(node, name), later, loops))
        elif isinstance(node, ast.Try):
            node.body = self.block(node.body, [*node.handlers, *node.orelse, *node.finalbody, *later], loops)
        return node

    def _follow(self, node: ast.stmt, least: _Origin) -> None:
        """Record the origin of the locals that a statement assigns. Those inside a block come later."""
        parts = [node.target, node.iter] if isinstance(node, ast.For) else [] if hasattr(node, "body") else [node]
        called = (ast.unparse(each.func) for part in parts for each in ast.walk(part) if isinstance(each, ast.Call))
        origins = [self._origins.get(name, least) for name in names_in(parts, ast.Load)]
        origin = _Origin.RANDOM if any(map(_DRAWS.search, called)) else max([least, *origins])
        self._origins.update(dict.fromkeys(names_in(parts, ast.Store), origin))

    def _longest_region(self, statements: list[ast.stmt]) -> tuple[Effects | None, int]:
        """Return the region that starts at the first statement, and how many statements it has."""
        effects, longest = Effects(self._dotted, self._own), None
        for statement in statements:
            if (longer := effects.then(_as_assignment(statement, effects))) is None or not longer.is_costly:
                break
            new = names_in(longer.reads.values()) - names_in(effects.reads.values()) - effects.assigned
            origin = max((self._origins.get(name, _Origin.KNOWN) for name in new), default=_Origin.KNOWN)
            if origin and (effects.statements or (origin is _Origin.RANDOM and not longer.readers)):
                break
            computes = any(isinstance(part, ast.Call | ast.BinOp | ast.AugAssign) for part in ast.walk(statement))
            if not computes and len(longer.reads) > len(effects.reads):  # Its result would be a part of the dataset.
                break
            effects, longest = longer, longer if computes else longest
            if isinstance(statement, ast.Return):
                break
        return longest, len(longest.statements) if longest else 0

    def _hoisted(self, statement: ast.stmt) -> list[ast.stmt] | None:
        """Split off an unknown call that a statement evaluates first, as in `np.frombuffer(file.read())`.

        NumPy computes `read() - mean` in the memory of the nameless array, whose layout the result then has. Such an
        array must stay nameless.
        """
        holder: Any = statement
        slot, may_be_reused = "value", False
        while isinstance(statement, ast.Assign | ast.Return) and (node := _get(holder, slot)) is not None:
            if holder is not statement and isinstance(node, ast.Call) and not self._is_known(node):
                if may_be_reused:
                    break
                _set(holder, slot, ast.copy_location(ast.Name(_FIRST, ast.Load()), node))
                first = ast.copy_location(ast.Assign([ast.Name(_FIRST, ast.Store())], node), node)
                self._follow(first, _Origin.UNKNOWN)
                if self._longest_region([statement])[0]:
                    return [first, statement]
                _set(holder, slot, node)
                break
            if isinstance(node, ast.BinOp):
                may_be_reused = not isinstance(node.right, ast.Constant)
            if isinstance(node, ast.Call):
                called = self._dotted(node.func) or ast.unparse(node.func)
                may_be_reused &= bool(node.keywords) or not _MAKES_ANOTHER.search(called)
                holder, slot = (node, "args") if self._dotted(node.func) else (node.func, "value")
            elif isinstance(node, ast.BinOp | ast.Subscript | ast.Attribute):
                holder, slot = node, "left" if isinstance(node, ast.BinOp) else "value"
            else:
                break
        return None

    def _is_known(self, call: ast.Call) -> bool:
        if name := self._dotted(call.func):
            return name in known.CHEAP | known.COSTLY
        return isinstance(call.func, ast.Attribute) and call.func.attr in known.COSTLY_METHODS - {"size"}

    def _wrapped(
        self,
        effects: Effects,
        taken: list[ast.stmt],
        following: list[ast.stmt],
        later: Sequence[ast.AST],
        loops: Sequence[ast.AST],
    ) -> list[ast.stmt]:
        inside = {id(part) for statement in taken for part in ast.walk(statement)}
        again = [part for loop in loops for part in ast.walk(loop) if id(part) not in inside]
        again = [*(part for part in again if isinstance(part, ast.Name | ast.AugAssign)), *later]
        live = _read_in([*following, *again]) | self._cells | (names_in(effects.reads.values()) if loops else set())
        outputs = sorted(effects.assigned & live)
        sliced = [name for name in outputs if name not in self._cells and _is_only_sliced(name, following, again)]
        self._regions[name := f"speedtune's region {len(self._regions)}"] = region = Region(effects, outputs)
        for statement in taken:
            self._follow(statement, _Origin.KNOWN)
        for call in effects.readers:
            reads = ast.Attribute(ast.Name(_CALL, ast.Load()), "reads", ast.Load())
            call.args[0] = ast.copy_location(ast.Call(reads, [call.args[0]], []), call.args[0])
        listed = {"roots": region.roots, "outputs": outputs, "sliced": sliced}
        unused = "".join(f"{each} = " for each in sorted(effects.assigned - live))
        texts = {key: ", ".join(names) for key, names in listed.items()}
        wrapped: Any = _placed(_TEMPLATE.format(call=_CALL, region=name, unused=unused, **texts), taken[0])
        wrapped[1].orelse[0].body = effects.statements
        return wrapped

    def _dotted(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute):
            return (module := self._dotted(node.value)) and f"{module}.{node.attr}"
        if not isinstance(node, ast.Name) or node.id in self._own:
            return self._imports.get(node.id) if isinstance(node, ast.Name) else None
        if type(value := self._outside.get(node.id)) is ModuleType:
            return value.__name__
        homes = (home for home in known.MODULES if home in sys.modules and node.id in vars(sys.modules[home]))
        return next((f"{home}.{node.id}" for home in homes if vars(sys.modules[home])[node.id] is value), None)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _get(holder: Any, slot: str) -> Any:
    return next(iter(holder.args), None) if slot == "args" else getattr(holder, slot, None)


def _set(holder: Any, slot: str, node: ast.expr) -> None:
    setattr(holder, slot, [node, *holder.args[1:]] if slot == "args" else node)


def _imports_in(function: ast.FunctionDef) -> Iterator[tuple[str, str]]:
    for node in ast.walk(function):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"
            else:
                yield (alias.asname, alias.name) if alias.asname else (alias.name.partition(".")[0],) * 2


def _as_assignment(statement: ast.stmt, effects: Effects) -> ast.stmt:
    """Return a `return` as an assignment, unless it passes on a value from outside, which a hit could not restore."""
    if not isinstance(statement, ast.Return) or (value := statement.value) is None:
        return statement
    parts = value.elts if isinstance(value, ast.Tuple | ast.List) else getattr(value, "values", [value])
    if any(isinstance(part, ast.Name) and part.id not in effects.bound for part in parts):
        return statement
    return ast.copy_location(ast.Assign([ast.Name(_RESULT, ast.Store())], value), statement)


def _placed(source: str, like: ast.stmt) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, like)
    return tree.body


def _read_in(nodes: Sequence[ast.AST]) -> set[str]:
    updated = [part.target for node in nodes for part in ast.walk(node) if isinstance(part, ast.AugAssign)]
    return names_in(nodes, ast.Load, ast.Del) | names_in(updated)


def _is_only_sliced(name: str, following: Sequence[ast.stmt], others: Sequence[ast.AST]) -> bool:
    """Return whether later code sees only an array's shape and slices, and so cannot tell who owns its memory."""
    for statement in following:
        parts = [part for part in ast.walk(statement) if isinstance(part, ast.Subscript | ast.Attribute)]
        seen = {id(part.value) for part in parts if isinstance(part, ast.Subscript) or part.attr in ("shape", "ndim")}
        uses = [part for part in ast.walk(statement) if isinstance(part, ast.Name) and part.id == name]
        is_rebound = isinstance(statement, ast.Assign) and any(isinstance(use.ctx, ast.Store) for use in uses)
        if any(id(use) not in seen and not (is_rebound and isinstance(use.ctx, ast.Store)) for use in uses):
            return False
        if is_rebound:
            return True
    return name not in _read_in(others)
