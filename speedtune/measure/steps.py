"""What a trial does with each batch: nothing, a pause like an accelerator's, or a training step."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchvision

from speedtune.data.source import ImageSource, Source
from speedtune.errors import InputError, unknown
from speedtune.units import positive
from speedtune.workload import key_of


@dataclass(frozen=True)
class Training:
    model: str | torch.nn.Module | None = None
    step_time: float | None = None

    @classmethod
    def of(cls, model: object, step_time: object) -> "Training":
        if model is not None and step_time is not None:
            raise InputError("Give model or step_time, not both: step_time stands in for a model.")
        if isinstance(model, str):
            names = torchvision.models.list_models(torchvision.models)
            if model.lower() not in names:
                raise unknown("torchvision classification model", model, names)
            model = model.lower()
        elif model is not None and not isinstance(model, torch.nn.Module):
            raise InputError(f"model must be an nn.Module or a torchvision model's name, not a {type(model).__name__}.")
        return cls(model, None if step_time is None else positive("step_time", step_time))

    @property
    def device(self) -> torch.device | None:
        parameters = self.model.parameters() if isinstance(self.model, torch.nn.Module) else ()
        return next((parameter.device for parameter in parameters), None)

    def model_identity(self) -> str | None:
        if not isinstance(self.model, torch.nn.Module):
            return self.model
        kinds = [type(module).__name__ for module in self.model.modules()]
        shapes = [
            None if torch.nn.parameter.is_lazy(each) else [list(each.shape), str(each.dtype), each.requires_grad]
            for each in self.model.parameters()
        ]
        return f"{kinds[0]} {key_of([kinds, shapes])[:10]}"

    def portable(self) -> "Training":
        """With the model on the CPU, so that it can pass through processes that must not start CUDA."""
        if isinstance(self.model, torch.nn.Module) and self.device not in (None, torch.device("cpu")):
            return Training(copy.deepcopy(self.model).cpu())
        return self

    def build(self, source: Source, device: str) -> Callable[[Any], object] | None:
        """Called in a trial's process, whose model is a copy."""
        if (seconds := self.step_time) is not None:
            return lambda batch: time.sleep(seconds)
        if self.model is None:
            return None
        model = _named(self.model, source) if isinstance(self.model, str) else self.model
        model.to(device)
        # A rate of zero does the same arithmetic, and cannot diverge into NaNs, which some CPUs compute slowly.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

        def step(batch: Any) -> None:
            inputs, targets = batch[0], batch[1]
            if model.training != (len(inputs) > 1):  # batch norm cannot train on one sample
                model.train(len(inputs) > 1)
            outputs = model(inputs)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(getattr(outputs, "logits", outputs), targets).backward()
            optimizer.step()

        return step


def _named(name: str, source: Source) -> torch.nn.Module:
    seen = int(source.labels.max()) + 1 if isinstance(source, ImageSource) and not source.target_transform else 1000
    return torchvision.models.get_model(name, num_classes=max(seen, len(source.classes)))
