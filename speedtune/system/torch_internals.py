"""Wrap every private torch name that speedtune uses, so that a new torch version needs only this module reviewed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling, worker
from torch.utils.data._utils.collate import default_collate_fn_map as collate_handlers

__all__ = ["BatchNorm", "collate_handlers", "set_eval_frame"]

FETCH_MODULE, COLLATE_MODULE = "torch.utils.data._utils.fetch", "torch.utils.data._utils.collate"
CREATE_FETCHER = dataloader._DatasetKind, "create_fetcher"
ITERATOR_INIT, ITERATOR_RESET, ITERATOR_NEXT_INDEX, ITERATOR_NEXT = (
    (dataloader._BaseDataLoaderIter, name) for name in ("__init__", "_reset", "_next_index", "__next__")
)
_COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


def map_fetcher(dataset: Any, is_batched: bool, collate: Callable[[Any], Any]) -> Any:
    """Return the object through which a `DataLoader` reads and collates the samples of one batch."""
    return dataloader._DatasetKind.create_fetcher(dataloader._DatasetKind.Map, dataset, is_batched, collate, False)


def describe(iterator: Any) -> tuple[int, bool, bool]:
    """Return an iterator's number of workers, whether it batches automatically, and whether it pins memory."""
    return iterator._num_workers, iterator._auto_collation, iterator._pin_memory


def replace_collate(iterator: Any, change: Callable[[Any], Any]) -> None:
    iterator._collate_fn = change(iterator._collate_fn)


def has_stock_iterator(loader: Any) -> bool:
    return type(loader)._get_iterator is dataloader.DataLoader._get_iterator


def workers_of(iterator: Any) -> list[Any]:
    return getattr(iterator, "_workers", [])


def stop_workers(iterator: Any, *, kill: bool = False) -> None:
    """Stop an iterator's workers now. Otherwise they live for as long as a traceback refers to the iterator."""
    if kill and workers_of(iterator):
        if iterator._worker_pids_set:  # Otherwise torch would raise an error of its own about the kill.
            signal_handling._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
        for process in workers_of(iterator):
            process.kill()
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def stop_persistent_workers(loader: Any, unless: tuple[int, int]) -> None:
    """Stop a loader's persistent workers, unless their count and prefetch factor equal `unless`."""
    if (running := loader._iterator) is not None and (running._num_workers, running._prefetch_factor) != unless:
        loader._iterator = None
        stop_workers(running)


@contextmanager
def worker_info(info: Any) -> Iterator[None]:
    """Make `get_worker_info` return `info` inside the block."""
    usual, worker._worker_info = worker._worker_info, info
    try:
        yield
    finally:
        worker._worker_info = usual


def torch_is_plain() -> bool:
    """Return whether new tensors are float32 on the CPU, with no mode or tracer watching the calls."""
    return (
        torch.get_default_dtype() is torch.float32
        and not torch._C._is_torch_function_mode_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_tracing()
        and torch._C._get_default_device() == "cpu"
    )


def uses_nnpack() -> bool:
    return torch._C._get_nnpack_enabled()


def print_options() -> list[Any]:
    return list(vars(torch._tensor_str.PRINT_OPTS).values())


def has_hooks(step: Any) -> bool:
    """Return whether calling a module does more than its `forward`."""
    own = vars(step)
    if own.get("_forward_hooks") or own.get("_forward_pre_hooks") or own.get("_compiled_call_impl"):
        return True
    return isinstance(step, torch.nn.Module) and bool(
        modules._global_forward_hooks or modules._global_forward_pre_hooks
    )


def is_compiled(module: Any) -> bool:
    call = module._compiled_call_impl or module.forward
    return hasattr(module, "_orig_mod") or hasattr(call, "_torchdynamo_orig_callable")


def compiled_function(function: FunctionType) -> Any:
    """Return the function that `torch.compile` has wrapped in this one, or None."""
    return vars(function).get("_torchdynamo_orig_callable")


def has_layers(attributes: dict[str, Any]) -> bool:
    """Return whether these are the attributes of a module with parameters or submodules."""
    return bool(attributes.get("_parameters") or attributes.get("_modules"))


def is_compiling() -> bool:
    """Return whether `torch.compile` is compiling on any thread."""
    for innermost in sys._current_frames().values():
        frame: Any = innermost
        while frame:
            if frame.f_code.co_filename.endswith(_COMPILER_FILES):
                return True
            frame = frame.f_back
    return False


def compiler_skip() -> Callable[[CodeType], None] | None:
    """Return Dynamo's `skip_code`, which makes `torch.compile` skip a code object, or None until Dynamo is imported."""
    spec = getattr(sys.modules.get("torch._dynamo"), "__spec__", None)
    is_imported = spec is not None and not getattr(spec, "_initializing", False)
    return sys.modules["torch._dynamo.eval_frame"].skip_code if is_imported else None


def trace_instead(function: FunctionType, original: FunctionType | None) -> None:
    """Make `torch.compile` trace `original` wherever it meets `function`. Passing None undoes that."""
    vars(function).pop("_torchdynamo_inline", None)
    vars(function).update({"_torchdynamo_inline": original} if original else {})


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def generator_address(generator: Any) -> int:
    return generator._cdata


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def edit_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def new_shared_storage(size: int) -> Any:
    return torch.UntypedStorage._new_shared(size)


def storage_identity(storage: Any) -> int:
    return storage._cdata


def storage_users(storage: Any) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def storage_reducer() -> Callable[[Any], Any]:
    """Return the reducer with which multiprocessing currently pickles a storage."""
    return vars(ForkingPickler)["_extra_reducers"][torch.UntypedStorage]


def untyped(storage: Any) -> Any:
    return storage._untyped_storage


def typed(storage: Any, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
