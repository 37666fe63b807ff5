"""Build the step that a trial runs on each batch: none, a sleep that mimics a GPU, a model's step, or the user's."""

import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch.nn.parallel import DistributedDataParallel

from speedtune.errors import InputError, unknown
from speedtune.identity.fingerprint import fingerprint, name_of
from speedtune.identity.keys import key_of
from speedtune.loading.device import map_tensors
from speedtune.measure.heartbeat import with_progress
from speedtune.measure.process.setup import as_bytes
from speedtune.sources.base import Source
from speedtune.system import vision
from speedtune.system.launch import in_a_group
from speedtune.system.torch_internals import BatchNorm
from speedtune.system.units import positive
from speedtune.system.user_code import load_object

Step = Callable[[Any], object]

_ALIASES = {"fasterrcnn": "fasterrcnn_resnet50_fpn"}
_DETECTORS = ("fasterrcnn", "retinanet", "fcos", "ssd")  # These detectors train on boxes alone.


@dataclass(frozen=True)
class Training:
    """The job's training step, given as at most one of a model, a time per step, and the user's own function."""

    model: str | torch.nn.Module | None = None
    step_time: float | None = None
    step: Step | bytes | None = None
    """A step that may hold CUDA streams or a DDP model travels as a pickle, which only the trial opens."""

    @classmethod
    def of(cls, model: object, step_time: object, step: object = None) -> "Training":
        values = {"model": model, "step": step, "step_time": step_time}
        if len(given := [name for name, value in values.items() if value is not None]) > 1:
            raise InputError(f"Give {given[0]} or {given[1]}, not both: each stands for the training step.")
        model, step = load_object(model), load_object(step)
        if isinstance(model, DistributedDataParallel):
            model = model.module
        if isinstance(model, str):
            detectors = [name for name in vision.models.list_models() if name.startswith(_DETECTORS)]
            names = [*vision.models.list_models(vision.models), *_ALIASES, *detectors]
            if model.lower() not in names:
                raise unknown("torchvision model", model, names)
            model = model.lower()
        elif model is not None and not isinstance(model, torch.nn.Module):
            raise InputError(f"model must be an nn.Module or a torchvision model's name, not a {type(model).__name__}.")
        if step is not None and not callable(step):
            raise InputError(f"step must be a function that takes a batch, not a {type(step).__name__}.")
        return cls(model, None if step_time is None else positive("step_time", step_time), step)

    @property
    def device(self) -> torch.device | None:
        parameters = self.model.parameters() if isinstance(self.model, torch.nn.Module) else ()
        return next((parameter.device for parameter in parameters), None)

    def check(self, source: Source) -> None:
        if not isinstance(self.model, str) or (schema := source.image_schema) is None:
            return
        if self.model.startswith(_DETECTORS) != schema.has_boxes:
            needs, other = ("boxes", "resnet18") if self.model.startswith(_DETECTORS) else ("one label", "fasterrcnn")
            raise InputError(f"{self.model} trains on {needs} for each image, unlike this data. Try {other}.")

    def model_identity(self) -> str | None:
        if self.step is not None:
            return f"{name_of(self.step)}() {fingerprint(self.step)}"
        if not isinstance(self.model, torch.nn.Module):
            return self.model
        kinds = [type(module).__name__ for module in self.model.modules()]
        shapes = [
            None if torch.nn.parameter.is_lazy(each) else [list(each.shape), str(each.dtype), each.requires_grad]
            for each in self.model.parameters()
        ]
        code = sorted({fingerprint(kind) for kind in set(map(type, self.model.modules()))})
        return f"{kinds[0]} {key_of([kinds, shapes, code])[:10]}"

    def portable(self) -> "Training":
        """Return a version that can be unpickled in processes that must not start CUDA."""
        if self.step is not None and (torch.cuda.is_initialized() or in_a_group()):
            return Training(step=as_bytes(self.step))
        return self

    def build(
        self, source: Source, device: str, beat: Callable[[], object] = lambda: None, *, with_the_others: bool = True
    ) -> Step | None:
        """Build the step. Call this in a trial's process, where the model and the step's state are copies."""
        together = with_the_others and in_a_group()
        if (seconds := self.step_time) is not None:
            return partial(_simulated, seconds, device, together)
        if self.model is None:
            return cloudpickle.loads(self.step) if isinstance(self.step, bytes) else self.step
        model = _named(self.model, source) if isinstance(self.model, str) else self.model
        return with_progress(_training_step(model.to(device).train(), together), model, beat)


def _simulated(seconds: float, device: str, together: bool, batch: Any) -> None:
    time.sleep(seconds)
    if together:  # DDP makes every step wait for the slowest rank.
        torch.distributed.all_reduce(torch.zeros(1, device=device))


def _named(name: str, source: Source) -> torch.nn.Module:
    if name.startswith(_DETECTORS):
        classes = max(len(source.classes), 91)
        return vision.models.get_model(_ALIASES.get(name, name), weights_backbone=None, num_classes=classes)
    return vision.models.get_model(name, num_classes=max(source.label_count or 1000, len(source.classes)))


def _training_step(model: torch.nn.Module, together: bool) -> Step:
    # A learning rate of zero does the same arithmetic, and cannot diverge into NaNs, which are slow on some CPUs.
    optimizer = torch.optim.SGD([{"params": list(model.parameters())}], lr=0.0, momentum=0.9)
    parameters = inspect.signature(model.forward).parameters
    norms = [each for each in model.modules() if isinstance(each, BatchNorm)]

    trains = any(each.requires_grad for each in model.parameters())
    if together and trains:
        model = DistributedDataParallel(model, static_graph=True)  # A static graph allows unused parameters.

    def step(batch: Any) -> None:
        arguments, keywords, targets = _arguments(batch, parameters)
        if norms and arguments and isinstance(arguments[0], torch.Tensor):
            for norm in norms:
                norm.training = len(arguments[0]) > 1  # Batch norm cannot train on one sample.
        loss = _loss(model(*arguments, **keywords), targets)
        if loss.requires_grad:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return step


def _arguments(batch: Any, parameters: Mapping[str, inspect.Parameter]) -> tuple[list[Any], dict[str, Any], Any]:
    """Split a batch into the positional and keyword arguments that the model's `forward` needs, and the targets."""
    needed = [
        name for name, each in parameters.items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL
    ]
    if isinstance(batch, Mapping):
        named = {name: part for name, part in batch.items() if name in parameters}
        if named and named.keys() >= set(needed):
            return [], named, None
        if needed[:1] in (["batch"], ["inputs"], ["sample"], ["data"]):
            return [batch], {}, None
        batch = [part for part in batch.values() if isinstance(part, torch.Tensor)]
    if not isinstance(batch, list | tuple):
        return [batch], {}, None
    detection = len(batch) == 2 and isinstance(batch[1], list | tuple) and isinstance(batch[1][0], Mapping)
    if detection and len(parameters) > 1:
        return list(map(list, batch)), {}, None
    taken = max(1, len(needed))
    return list(batch[:taken]), {}, batch[-1] if len(batch) > taken else None


def _loss(outputs: Any, targets: Any) -> torch.Tensor:
    """Return the model's own loss, or else cross-entropy, or else a sum that backpropagates through every output."""
    if isinstance(loss := outputs.get("loss") if isinstance(outputs, Mapping) else None, torch.Tensor):
        return loss.mean()
    logits = getattr(outputs, "logits", outputs)
    if isinstance(logits, torch.Tensor) and isinstance(targets, torch.Tensor) and targets.dtype == torch.int64:
        fits = logits.ndim > 1 and targets.shape == logits.shape[:1] + logits.shape[2:]
        if fits:
            return torch.nn.functional.cross_entropy(logits, targets % logits.shape[1])
    parts: list[torch.Tensor] = []
    map_tensors(outputs, parts.append)
    if not parts:
        raise InputError(f"the model gave a {type(outputs).__name__}, with no tensor to train on. Pass step= instead")
    return torch.stack([part.float().mean() for part in parts]).sum()
