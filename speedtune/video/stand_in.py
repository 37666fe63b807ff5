"""An object that passes for a library's. It answers from known facts, and hands anything else to the real one."""

from collections.abc import Callable
from typing import Any


class StandIn:
    def __init__(self, kind: type, **state: Any) -> None:
        vars(self).update(state, _kind=kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _real(self) -> Any:
        raise NotImplementedError

    def _known(self) -> dict[str, Any]:
        """Return the attributes that can be given without the real object."""
        return {}

    def __getattr__(self, name: str) -> Any:
        if name in (known := self._known()):
            return known[name]
        value = getattr(self._real(), name)
        return unwrapping(value) if callable(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real(), name, value)

    def __repr__(self) -> str:
        return repr(self._real())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)


def real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(real, value))
    return value._real() if issubclass(type(value), StandIn) else value


def unwrapping(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*real(arguments), **{name: real(value) for name, value in keywords.items()})

    return call
