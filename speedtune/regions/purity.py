"""Decide whether statements are pure, and collect what they read, call and assign."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from speedtune.regions import known
from speedtune.regions.inputs import root_of

_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.IfExp, ast.Tuple, ast.List, ast.Dict, ast.Slice, ast.Starred)
_OPERATIONS += (ast.JoinedStr, ast.FormattedValue, ast.Constant, ast.Compare, ast.Subscript)  # type: ignore[assignment]


class Impure(Exception):
    """A statement holds something that is not on the allow-list."""


@dataclass
class Effects:
    """What a run of pure statements reads from outside itself, and which locals it assigns."""

    dotted: Callable[[ast.expr], str | None]
    """This returns the full name of an imported module or function. It is a guess, which is tested on each run."""
    own: frozenset[str]
    """These are the function's local variables."""
    statements: list[ast.stmt] = field(default_factory=list)
    reads: dict[str, ast.expr] = field(default_factory=dict)
    functions: dict[str, tuple[ast.expr, str]] = field(default_factory=dict)
    readers: list[ast.Call] = field(default_factory=list)
    methods: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    """These locals may have been assigned so far. Those in `bound` have been, whichever branches were taken."""
    bound: set[str] = field(default_factory=set)

    @property
    def is_costly(self) -> bool:
        called = {name for _, name in self.functions.values()}
        return bool(called & known.COSTLY or self.methods & known.COSTLY_METHODS)

    def then(self, statement: ast.stmt) -> "Effects | None":
        """Return the effects with one more statement, or None if that is not pure."""
        copies = {name: value.copy() for name, value in vars(self).items() if isinstance(value, list | dict | set)}
        longer = replace(self, **copies)  # type: ignore[arg-type]
        try:
            longer._statement(statement)
        except Impure:
            return None
        longer.statements.append(statement)
        return longer

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            self._expression(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target)
        elif isinstance(node, ast.AugAssign) and self._is_bound(node.target):
            self._expression(node.target, node.value)
        elif isinstance(node, ast.Expr):
            self._expression(node.value)
        elif isinstance(node, ast.If) and self.statements:
            self._expression(node.test)
            before, ends = self.bound, []
            for branch in (node.body, node.orelse):
                self.bound = before.copy()
                for statement in branch:
                    self._statement(statement)
                ends.append(self.bound)
            self.bound = ends[0] & ends[1]
        else:
            raise Impure

    def _is_bound(self, target: ast.expr) -> bool:
        return self._is_bound(target.value) if isinstance(target, ast.Subscript) else ast.unparse(target) in self.bound

    def _assign(self, target: ast.expr) -> None:
        if isinstance(target, ast.Name) and target.id in self.own:
            self.assigned.add(target.id)
            self.bound.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._assign(part)
        elif isinstance(target, ast.Subscript) and self._is_bound(target):
            self._expression(target)
        else:
            raise Impure

    def _expression(self, *nodes: ast.expr) -> None:
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in self.bound:
                continue
            if root_of(node) and (isinstance(node, ast.Name) or self.assigned.isdisjoint(names_in([node]))):
                self.reads[ast.unparse(node)] = node
            elif isinstance(node, ast.Call):
                self._call(node)
            elif isinstance(node, ast.Attribute) and node.attr in known.ATTRIBUTES:
                self._expression(node.value)
            elif isinstance(node, _OPERATIONS) and not _compares_identities(node):
                self._expression(*(part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)))
            else:
                raise Impure

    def _call(self, node: ast.Call) -> None:
        function, count = node.func, len(node.args) + len(node.keywords)
        if (name := self.dotted(function)) is not None:
            if name not in known.CHEAP | known.COSTLY or root_of(function) in self.assigned:
                raise Impure
            if name in known.READERS:
                # With more arguments, `np.load` may map the file for writing, or unpickle the user's objects.
                if not node.args or isinstance(node.args[0], ast.Starred) or (name == "numpy.load" and count > 1):
                    raise Impure
                self.readers.append(node)
            self.functions[ast.unparse(function)] = function, name
        elif isinstance(function, ast.Attribute) and function.attr in known.CHEAP_METHODS | known.COSTLY_METHODS:
            moves_a_file = {"replace": len(node.args) != 2, "copy": count > 0}.get(function.attr)  # as a `Path`'s do
            if moves_a_file or ast.unparse(function.value) in ("self", "cls"):
                raise Impure
            self.methods.add(function.attr)
            self._expression(function.value)
        else:
            raise Impure
        self._expression(*node.args, *(keyword.value for keyword in node.keywords))


def _compares_identities(node: ast.expr) -> bool:
    pairs = zip(node.ops, node.comparators, strict=True) if isinstance(node, ast.Compare) else ()
    return any(isinstance(op, ast.Is | ast.IsNot) and ast.unparse(other) != "None" for op, other in pairs)


def names_in(nodes: Iterable[ast.AST], *contexts: type) -> set[str]:
    """Return the variables that these nodes mention, in any of the contexts or by default in all."""
    found = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in found if not contexts or isinstance(name.ctx, contexts)}
