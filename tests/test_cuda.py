"""The CUDA paths. The unmarked tests run anywhere, and cover only what can be seen without a GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL
from torchvision import transforms as T

import speedtune
from speedtune.cache.convert import Copy
from speedtune.cache.materialize import materialize, surveyed
from speedtune.cache.store import Cache
from speedtune.engines.floats import convert_on_device
from speedtune.engines.registry import get_engine
from speedtune.libraries import Job, Task
from speedtune.libraries.registry import library_names, normalize_config
from speedtune.loading.device import PendingBatch, deliver
from speedtune.pipeline.stages import ToFloat
from speedtune.sources.resolve import open_source
from speedtune.testing.base import require

TRANSFORM = T.Compose([T.RandomCrop(32, 4), T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])])
convert = get_engine().to_float
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_devices_arithmetic_is_the_cpus():
    images, to_float = torch.randint(256, (4, 3, 5, 5), dtype=torch.uint8), ToFloat((0.1, 0.2, 0.3), (-1.0,))
    torch.testing.assert_close(convert_on_device(images, to_float), convert(images, to_float))


def test_the_next_batch_is_sent_before_this_one_is_handed_over(monkeypatch):
    """The order of calls only, with stand-ins for the streams and torch's meta device for the GPU."""
    calls = []
    side = SimpleNamespace(record_event=lambda: calls.append("sent") or calls.count("sent"))
    own = SimpleNamespace(wait_event=lambda event: calls.append(f"await {event}"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: own)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: calls.append(tensor.dtype) or tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    pending = [PendingBatch([torch.zeros(2, 3, 4, 4, dtype=torch.uint8)], (((0,), ToFloat((0.5,))),))] * 2
    for (images,) in deliver(pending, "meta", get_engine()):
        calls.append((images.device.type, images.dtype))
    arrived = ("meta", torch.float32)
    assert calls == [torch.uint8, "sent", torch.uint8, "sent", "await 1", arrived, "await 2", arrived]


@pytest.mark.slow
@pytest.mark.parametrize("name", library_names())
def test_batches_bound_for_a_gpu_leave_the_library_as_uint8(numbered, name):
    library, batches = require(name), {}
    options = {knob: library.knobs[knob][-1] for knob in library.cuda_knobs if knob in library.knobs}
    for device in ("cpu", "cuda"):
        job = surveyed(Job(open_source(numbered, Cache()), TRANSFORM, device, Cache()))
        config = normalize_config(
            library, job, speedtune.Config(library=name, batch_size=4, layout="decoded", options=options)
        )
        with materialize(Copy(job, library.format, "decoded")) as copy:
            reader = library.open(job, config, copy.path)
            (batches[device],) = reader.epoch([Task(torch.arange(4).numpy(), 1)])
            reader.close()
    assert batches["cuda"].images.dtype == torch.uint8
    torch.testing.assert_close(convert(batches["cuda"].images, batches["cuda"].to_float), batches["cpu"].images)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", library_names())
def test_batches_arrive_on_the_gpu_as_on_the_cpu(numbered, name):
    require(name)
    config = speedtune.Config(library=name, batch_size=8, num_workers=2)
    on_cpu, on_gpu = (
        list(speedtune.make_loader(numbered, config, transform=TRANSFORM, seed=0, device=device))
        for device in ("cpu", "cuda")
    )
    for (images, labels), (gpu_images, gpu_labels) in zip(on_cpu, on_gpu, strict=True):
        assert gpu_images.is_cuda
        assert torch.equal(gpu_labels.cpu(), labels)
        assert (gpu_images.cpu() - images).abs().mean() * 0.3 * 255 < 2


@needs_gpu
@pytest.mark.gpu
def test_tuning_with_a_model_on_the_gpu(numbered):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 5)).cuda()
    assert next(iter(speedtune.tune(numbered, model=model, **SMALL).loader()))[0].is_cuda
