"""Whether a `Dataset` still reads as the stock class that it comes from."""

from typing import Any

_READING = ("__getitem__", "__getitems__", "__len__")


class NotStock(Exception):
    """Says why a dataset cannot be taken apart."""


def reads_as(dataset: Any, base: type, *more: str) -> bool:
    """`more` names other methods through which that class reads."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), method, None) is getattr(base, method, None) for method in (*_READING, *more)
    )
