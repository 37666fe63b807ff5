"""The CUDA paths. The unmarked tests run anywhere, and cover only what can be seen without a GPU."""

import re
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import LIBRARIES, SMALL, Numbers, studies
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder

import speedtune
from speedtune.cache.store import Cache
from speedtune.copies.materialize import materialize
from speedtune.libraries import Task
from speedtune.libraries.registry import library_names
from speedtune.loading import device as delivery
from speedtune.loading.device import PendingBatch, deliver
from speedtune.planning.job import Job
from speedtune.planning.plans import build_plan
from speedtune.planning.preparing import copy_for, surveyed
from speedtune.sources.resolve import open_source
from speedtune.testing.contract import require

TRANSFORM = T.Compose([T.RandomCrop(32, 4), T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])])
TABLE = np.random.default_rng(0).random((3, 256), np.float32)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_devices_floats_are_the_cpus():
    levels = torch.randint(256, (4, 3, 5, 5), dtype=torch.uint8)
    expected = torch.stack([torch.from_numpy(TABLE[channel])[levels[:, channel].long()] for channel in range(3)], 1)
    assert torch.equal(delivery._as_floats_on_device(levels, TABLE), expected)
    assert torch.equal(delivery._as_floats(levels, TABLE), expected)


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
    pending = [PendingBatch([torch.zeros(2, 3, 4, 4, dtype=torch.uint8)], (((0,), TABLE),))] * 2
    for (images,) in deliver(pending, SimpleNamespace(device="meta", options=SimpleNamespace(pin_memory=False))):
        calls.append((images.device.type, images.dtype))
    arrived = ("meta", torch.float32)
    assert calls == [torch.uint8, "sent", torch.uint8, "sent", "await 1", arrived, "await 2", arrived]


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_batches_bound_for_a_gpu_leave_the_library_as_uint8(numbered, name):
    library, batches = require(name), {}
    options = {knob: library.knobs[knob][-1] for knob in library.cuda_knobs if knob in library.knobs}
    for device in ("cpu", "cuda"):
        job = surveyed(Job(open_source(numbered, Cache()), TRANSFORM, device, Cache()))
        plan = build_plan(job, speedtune.Config(library=name, batch_size=4, layout="decoded", options=options))
        with materialize(copy_for(job, plan.config, for_shuffling=False)) as copy:
            reader = library.open(plan, copy.path)
            (batches[device],) = reader.epoch([Task(torch.arange(4).numpy(), 1)])
            reader.close()
    assert batches["cuda"].batch[0].dtype == torch.uint8
    torch.testing.assert_close(delivery.finished(batches["cuda"], delivery._as_floats_on_device), batches["cpu"].batch)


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


@needs_gpu
@pytest.mark.gpu
def test_a_job_with_tensors_on_the_gpu_and_a_step_that_moves_its_batches_is_tuned():
    mean, model = torch.ones(4).cuda(), torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 2)).cuda()
    own = DataLoader(Numbers(), 8, collate_fn=lambda samples: default_collate(samples)[0].cuda() - mean)
    speedtune.tune(own, step=lambda batch: model(batch).sum().backward(), **{**SMALL, "num_workers": 0, "trials": 1})
    assert [trial.state.name for trial in studies()[0].trials] == ["COMPLETE"]


@needs_gpu
@pytest.mark.gpu
def test_pin_memory_gives_pinned_floats(numbered):
    own = DataLoader(ImageFolder(numbered, T.ToTensor()), 8, pin_memory=True)
    loader = speedtune.make_loader(own, speedtune.Config(library="torch", batch_size=8, num_workers=2))
    for ours, theirs in zip(loader, own, strict=True):
        assert all(part.is_pinned() for part in ours)
        torch.testing.assert_close(ours, theirs)


@needs_gpu
@pytest.mark.gpu
def test_packed_sequences_and_boxes_arrive_on_the_gpu_as_what_they_are():
    def collate(samples):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(5, 6))
        return pack_sequence([values for values, _ in samples]), boxes

    config = speedtune.Config(library="torch", batch_size=8, num_workers=1)
    packed, boxes = next(iter(speedtune.make_loader(DataLoader(Numbers(), collate_fn=collate), config, device="cuda")))
    assert (packed.is_cuda, packed.batch_sizes.is_cuda, boxes.is_cuda, boxes.canvas_size) == (True, False, True, (5, 6))


@pytest.mark.slow
def test_the_gpu_check_is_rehearsed_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--rehearse"])
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # two would spin, while the other tests take the cores
    try:
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"), run_name="__main__")
    finally:
        torch.set_num_threads(threads)
    row = r"(resnet\d+): stock [\d,]+ samples/s, busy \d+%; tuned [\d,]+ samples/s, busy \d+%"
    assert re.findall(row, said := capsys.readouterr().out) == ["resnet18", "resnet50"] * 3
    assert said.count("unedited: batches identical") == 2
