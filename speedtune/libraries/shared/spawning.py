"""Send a dataset to workers that are not forked."""

import io
import pickle
import sys
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, ClassVar

import cloudpickle
from torch.utils.data import IterableDataset

from speedtune.batches.plan import Plan
from speedtune.sources.options import LoaderOptions

_STAY = ("sampler", "batch_sampler", "generator")


class _ByValue(cloudpickle.Pickler):
    """A cloudpickle pickler that also has multiprocessing's reducers for shared tensors, queues and the like."""

    dispatch_table: ClassVar[Any] = ChainMap(
        vars(ForkingPickler)["_extra_reducers"], cloudpickle.Pickler.dispatch_table
    )

    def reducer_override(self, value: Any) -> Any:
        if type(value) is LoaderOptions:  # A DataLoader does not send its sampler either.
            kept = {name: each for name, each in vars(value).items() if name not in _STAY}
            return LoaderOptions, (), kept
        return NotImplemented if _is_in_the_script(value) else super().reducer_override(value)


def _is_in_the_script(value: Any) -> bool:
    """Return whether the main script defines this. It then goes by name, as in `DataLoader`, to use worker globals."""
    script = sys.modules["__main__"]
    is_named = isinstance(value, type | FunctionType) and value.__module__ in ("__main__", "__mp_main__")
    return is_named and hasattr(script, "__file__") and getattr(script, value.__qualname__, None) is value


class _Sent:
    def __init__(self, dataset: Any, plan: Plan) -> None:
        self._dataset, self.plan = dataset, plan

    def __reduce__(self) -> tuple[Any, ...]:
        _ByValue(file := io.BytesIO()).dump((self._dataset, self.plan))
        return _received, (type(self), file.getvalue())


def _received(kind: type[_Sent], pickled: bytes) -> _Sent:
    return kind(*pickle.loads(pickled))


class _SentMap(_Sent):
    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]


class _SentStream(_Sent, IterableDataset[Any]):
    def __iter__(self) -> Any:
        return iter(self._dataset)


def sent(dataset: Any, plan: Plan) -> Any:
    """Wrap a dataset so that it is pickled by value, and has the plan as an attribute in its worker."""
    return (_SentStream if isinstance(dataset, IterableDataset) else _SentMap)(dataset, plan)
