"""Copy process-wide settings of torch and Pillow from the user's process into trials."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # These are a getter and a setter.

_BACKENDS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.benchmark_limit", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction"),
    *("cuda.matmul.allow_fp16_accumulation", "mkldnn.enabled", "mkldnn.deterministic"),
    # These exist from torch 2.9 on. They come after the older switches, which also set them.
    *(f"{part}fp32_precision" for part in ("", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul.")),
    *(f"mkldnn.{part}fp32_precision" for part in ("", "matmul.", "conv.", "rnn.")),
)


def _attribute(module: str, path: str) -> Setting:
    def change(value: Any) -> None:
        above, _, name = path.rpartition(".")
        setattr(attrgetter(above)(import_module(module)) if above else import_module(module), name, value)

    return lambda: attrgetter(path)(import_module(module)), change


def _functions(module: str, read: str, change: str, *arguments: Any) -> Setting:
    return (
        lambda: getattr(import_module(module), read)(*arguments),
        lambda value: getattr(import_module(module), change)(*arguments, value),
    )


def _determinism() -> Setting:
    return (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    )


_torch = partial(_functions, "torch")
_SETTINGS: dict[str, Setting] = {
    "default dtype": _torch("get_default_dtype", "set_default_dtype"),
    "matmul precision": _torch("get_float32_matmul_precision", "set_float32_matmul_precision"),
    **{path: _attribute("torch.backends", path) for path in _BACKENDS},
    **{
        f"{kind} attention": _functions("torch.backends.cuda", f"{kind}_sdp_enabled", f"enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"{device} autocast {part}": _torch(read, f"set_autocast_{part}", device)
        for device in ("cpu", "cuda")
        for part, read in [("dtype", "get_autocast_dtype"), ("enabled", "is_autocast_enabled")]
    },
    "determinism": _determinism(),
    "anomaly detection": _torch("is_anomaly_enabled", "set_anomaly_enabled"),
    "flushing denormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "sharing strategy": _functions("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    "truncated images": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    "largest image": _attribute("PIL.Image", "MAX_IMAGE_PIXELS"),
}


def _read() -> dict[str, Any]:
    """Return the readable settings. torch refuses to read an older switch once a newer one disagrees with it."""
    values = {}
    for name, (read, _) in _SETTINGS.items():
        with suppress(AttributeError, RuntimeError), warnings.catch_warnings(action="ignore"):
            values[name] = read()
    return values


@dataclass(frozen=True)
class ProcessSettings:
    """The process-wide settings of the user's process, which trials must share in order to run as the job would."""

    values: dict[str, Any]
    threads: int
    gpus: int
    gpu: int | None  # This is the current CUDA device, or None if CUDA has not started.
    default_device: str

    @classmethod
    def here(cls) -> "ProcessSettings":
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        return cls(_read(), torch.get_num_threads(), torch.cuda.device_count(), gpu, str(torch.get_default_device()))

    def apply_in_a_host(self) -> None:
        """Apply the settings without starting CUDA, as trials fork from here. With MIG, even a GPU query starts it."""
        for name, value in self.values.items():
            read, change = _SETTINGS[name]
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                if read() == value:
                    continue
            change(value)
        if self.gpus:
            torch.cuda.is_available, torch.cuda.device_count = _always(True), _always(self.gpus)

    def apply_in_a_trial(self, gpu: int | None) -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        if self.default_device != "cpu":
            torch.set_default_device(torch.device(self.default_device).type)


def _always(answer: Any) -> Any:
    return lambda: answer
