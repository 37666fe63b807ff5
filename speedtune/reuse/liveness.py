"""Which variables statements read, set and change."""

import ast
from collections.abc import Iterable, Sequence


def blocks_of(node: ast.stmt) -> dict[str, list[ast.stmt]]:
    """Those inside it that run at most once, and first."""
    names = (
        ("body", "orelse") if isinstance(node, ast.If) else ("body",) if isinstance(node, ast.With | ast.Try) else ()
    )
    return {name: getattr(node, name) for name in names if getattr(node, name)}


def targets_of(node: ast.stmt) -> list[ast.expr]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if hasattr(node, "target") else []
    return [part for each in targets for part in (each.elts if isinstance(each, ast.Tuple | ast.List) else [each])]


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that these read or set."""
    found = set()
    for node in (each for part in nodes for each in ast.walk(part)):
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):  # def, class, except, or a pattern
            found.add(name)
    return found


def set_by(node: ast.stmt) -> set[str]:
    """The variables that it may set."""
    stored = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)}
    return stored | (names_in([node]) - {each.id for each in ast.walk(node) if isinstance(each, ast.Name)})


def changed_by(node: ast.stmt) -> set[str]:
    """The variables whose objects it is seen to change: by a store into them, or a call made for its effect alone."""
    changed = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute | ast.Subscript) and not isinstance(each.ctx, ast.Load):
            changed |= _root(each)
        elif isinstance(each, ast.AugAssign):
            changed |= _root(each.target)
        elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):
            changed |= names_in([each.value])
    return changed


def _root(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return names_in([node])


def needed_before(block: Sequence[ast.stmt], needed: set[str]) -> set[str]:
    """The variables whose values the block, or what follows it, may read."""
    for node in reversed(block):
        if isinstance(node, ast.If):
            needed = names_in([node.test]) | needed_before(node.body, needed) | needed_before(node.orelse, needed)
        elif isinstance(node, ast.For):
            each_turn = needed_before(node.body, set()) - set_by(ast.Expr(node.target))
            needed = needed | each_turn | names_in([node.iter, *node.orelse]) | changed_by(ast.Expr(node.target))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = targets_of(node)
            plain = {each.id for each in targets if isinstance(each, ast.Name)}
            needed = needed - plain | names_in(
                [node.value, *(each for each in targets if not isinstance(each, ast.Name))]
            )
        elif isinstance(node, ast.Import | ast.ImportFrom):
            needed = needed - names_in([node])
        else:
            needed = needed | names_in([node])
    return needed


def needed_later(node: ast.stmt, needed: set[str]) -> set[str]:
    """What may still be read once the statement's call, or a block inside it, is over."""
    if isinstance(node, ast.Try):
        return needed | names_in([*node.handlers, *node.orelse, *node.finalbody])
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return needed_before([ast.Assign(targets_of(node), ast.Constant(None))], needed)
    return needed


def read_late(block: Sequence[ast.stmt]) -> set[str]:
    """The variables of inner functions and stored generators, which read them at a time that cannot be told."""
    nodes = [node for each in block for node in ast.walk(each)]
    late: list[ast.AST] = [node for node in nodes if isinstance(node, ast.Lambda | ast.FunctionDef | ast.ClassDef)]
    late += [node.value for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.GeneratorExp)]
    return names_in(late)
