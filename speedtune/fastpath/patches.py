"""Route a library's function to its fast path while a batch is being made.

A Python function keeps its identity, and only its `__code__` is swapped. Names imported from it, registries that hold
it, `is` and pickle therefore all still work. A compiled function has to be replaced in its module.

`torch.compile` traces the library's original code, and calls made under it do not use the fast path.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import update_wrapper
from pkgutil import resolve_name
from types import CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

from speedtune.fastpath.scope import current
from speedtune.fastpath.stamps import reason_for
from speedtune.system.signals import is_from_a_handler
from speedtune.system.targets import Target, all_stock
from speedtune.system.torch_internals import set_eval_frame, trace_instead

CALLER_DEPTH = 3
"""From a fast path, `sys._getframe` finds the library function's caller this many frames up."""
_ANY_PARAMETERS = ["*arguments", "**keywords"]
_PLACEHOLDER = "speedtune's dispatcher"


class Patch:
    """A fast path for one library function.

    Args:
        target: The function, as `module:name`.
        fast: The replacement. It takes the scope and then the function's own parameters, under the same names, or
            `*arguments, **keywords`. It returns the result, or `NotImplemented` to fall back to the library.
        feature: The name under which it is counted and turned off. With None, `fast` does both itself.
        skips: The functions that the library would call and `fast` does not. If one is replaced, `fast` is not used.
        has_effects: Whether `fast` may draw random numbers or run the user's code. If not, an error in it falls back
            to the library, which raises its own error for a bad argument.
        always: Whether `fast` also runs outside a scope (it then gets None) and under `torch.compile`.
        peer: For a compiled function, an unused function of the same module. If the target has more references than
            the peer, the user's code holds one, which must stay identical to the module's. It is then not patched.
    """

    def __init__(
        self,
        target: str,
        fast: Callable[..., Any],
        feature: str | None,
        skips: Sequence[str] = (),
        *,
        has_effects: bool = False,
        always: bool = False,
        peer: Any = None,
    ) -> None:
        self.target, self._fast, self._feature = Target(target), fast, feature
        self._is_intact, self._has_effects, self._always = all_stock(*skips) if skips else None, has_effects, always
        self.original: Any = None
        """This callable behaves as the library's function did before it was patched."""
        self._function: Any = None
        self._stand_in: Any = None
        self._peer, self._own_references = peer, 0

    def resolve(self) -> bool:
        """Find the function, and return whether it is the library's own and has the expected parameters."""
        if self._function is None and (function := self.target.stock()) is not None:
            if type(function) is not FunctionType:
                # The only references of ours so far are this variable and `target.approved`.
                others = sys.getrefcount(function) - 2
                self.original = function
                kind = _CompiledMethod if type(function) is MethodDescriptorType else _Compiled
                self._stand_in = update_wrapper(kind(self.target.name, self._dispatcher(function)), function)
                self._own_references = sys.getrefcount(function) - others  # The call's own stands for the next line's.
                self._function = function
            elif _parameters(self._fast.__code__)[1:] in (_parameters(function.__code__), _ANY_PARAMETERS):
                self.original = copy_of(function)
                self._stand_in = _trampoline(function.__code__, self._dispatcher(self.original))
                self._function = function  # This comes last, so that an interrupted call can be repeated.
        return self._function is not None

    def hide(self, skip_code: Callable[[CodeType], None]) -> None:
        """Make `torch.compile` skip the patch's frames, using Dynamo's `skip_code`."""
        skip_code(self._dispatcher(self.original).__code__)
        skip_code(self._stand_in if type(self._stand_in) is CodeType else _Compiled.__call__.__code__)

    def apply(self) -> None:
        if type(self._function) is FunctionType:
            trace_instead(self._function, self.original)
            exchange(self._function, "__code__", self.original.__code__, self._stand_in)
        elif not self._peer or sys.getrefcount(self._function) - self._own_references < sys.getrefcount(self._peer):
            exchange(self.target.holder, self.target.attribute, self._function, self._stand_in)

    def undo(self) -> None:
        if type(self._function) is FunctionType:
            trace_instead(self._function, None)
            exchange(self._function, "__code__", self._stand_in, self.original.__code__)
        else:
            exchange(self.target.holder, self.target.attribute, self._stand_in, self._function)

    def _dispatcher(self, original: Callable[..., Any]) -> Callable[..., Any]:
        fast, feature, is_intact = self._fast, self._feature, self._is_intact
        has_effects, always, name = self._has_effects, self._always, self.target.name.partition(":")[2]

        def dispatch(*arguments: Any, **keywords: Any) -> Any:
            scope, reason = current.scope, "differed"
            if always or (scope is not None and feature not in scope.off):
                compiler = set_eval_frame(None)
                try:
                    is_fast = always or (compiler is None and (not is_intact or is_intact()))
                    reason = "unsupported" * bool(feature) if is_fast else "compiled" if compiler else "patched"
                    result = fast(scope, *arguments, **keywords) if is_fast else NotImplemented
                except Exception as error:
                    if has_effects or is_from_a_handler(error):
                        raise
                    reason = reason_for(error)
                else:
                    if result is not NotImplemented:
                        if feature and scope:
                            scope.counts[feature] += 1
                        return result
                finally:
                    set_eval_frame(compiler)
            if scope is None or not reason:
                return original(*arguments, **keywords)
            result = original(*arguments, **keywords)  # If this raises too, the error was the caller's and not ours.
            compiler = set_eval_frame(None)
            try:
                scope.leaves(name, reason)
            finally:
                set_eval_frame(compiler)
            return result

        return dispatch


class ClassPatch(Patch):
    """A subclass that takes the place of a compiled class in its module."""

    def __init__(self, target: str, subclass: type) -> None:
        self.target, self._subclass, self.original = Target(target), subclass, subclass.__base__

    def resolve(self) -> bool:
        return self.original.__name__ == self.target.attribute and not self.original.__dictoffset__

    def hide(self, skip_code: Callable[[CodeType], None]) -> None:
        pass

    def apply(self) -> None:
        exchange(sys.modules[self.target.module], self.target.attribute, self.original, self._subclass)

    def undo(self) -> None:
        exchange(sys.modules[self.target.module], self.target.attribute, self._subclass, self.original)


class _Compiled:
    """A replacement for a compiled function. Like one, it does not bind as a method, and it is pickled by name."""

    def __init__(self, target: str, dispatch: Callable[..., Any]) -> None:
        self._target, self._dispatch = target, dispatch

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._dispatch(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (self._target,)


class _CompiledMethod(_Compiled):
    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def is_stand_in(function: Any) -> bool:
    return type(function) is _Compiled


def exchange(holder: Any, name: str, old: Any, new: Any) -> None:
    if getattr(holder, name, None) is old:
        setattr(holder, name, new)


def _parameters(code: CodeType) -> list[str]:
    """Return a function's parameters as they would be written in a call that forwards them all."""
    found = inspect.getargs(code)
    positional, named = found.args[: code.co_argcount], found.args[code.co_argcount :]
    rest = [f"*{found.varargs}"] * bool(found.varargs), [f"**{found.varkw}"] * bool(found.varkw)
    return [*positional, *rest[0], *(f"{name}={name}" for name in named), *rest[1]]


def copy_of(function: FunctionType) -> FunctionType:
    code = function.__code__
    copy = FunctionType(code, function.__globals__, code.co_name, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _trampoline(code: CodeType, dispatch: Callable[..., Any]) -> CodeType:
    """Return code with the signature, name and source position of `code`, which passes its arguments to `dispatch`."""
    passed = _parameters(code)
    declared = [each.partition("=")[0] for each in passed]
    if code.co_kwonlyargcount and not code.co_flags & inspect.CO_VARARGS:
        declared.insert(code.co_argcount, "*")
    cells = ", ".join(code.co_freevars)
    source = (
        f"def outer({cells}):\n"
        f" def inner({', '.join(declared)}):\n"
        f"  {f'nonlocal {cells}' if cells else 'pass'}; _call = {_PLACEHOLDER!r}; return _call({', '.join(passed)})"
    )
    made = compile(source, code.co_filename, "exec")
    for _ in range(2):
        made = next(each for each in made.co_consts if isinstance(each, CodeType))
    constants = tuple(dispatch if each == _PLACEHOLDER else each for each in made.co_consts)
    names: dict[str, Any] = {"co_name": code.co_name, "co_qualname": code.co_qualname}
    return made.replace(co_consts=constants, co_firstlineno=code.co_firstlineno, **names)
