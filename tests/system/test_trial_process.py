"""A trial sees the process as the job will. With no GPU or cluster at hand, the meta device and variables stand in."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from helpers import SMALL, Numbers, config_for, studies
from servers import free_port
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

import speedtune
from speedtune import InputError
from speedtune.measure import ranks
from speedtune.measure.hosts import start_host
from speedtune.measure.process import entry, setup
from speedtune.samples.transfer import on_device, pinned, tensors_in
from speedtune.system import launch, machine
from speedtune.system.devices import device_name

ONE_TRIAL = {**SMALL, "num_workers": 0, "trials": 1}
META = torch.device("meta")


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, is_started=False):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_started)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: count - 1)

    return pretend


@pytest.mark.slow
def test_numeric_settings_reach_the_trials(tmp_path):
    def settings():
        backends = torch.backends
        return [
            *(torch.get_float32_matmul_precision(), backends.cudnn.benchmark, backends.cudnn.allow_tf32),
            *(backends.cuda.flash_sdp_enabled(), torch.are_deterministic_algorithms_enabled()),
            *(torch.is_autocast_enabled("cpu"), str(torch.get_autocast_dtype("cpu"))),
        ]

    def change(is_on):
        torch.set_float32_matmul_precision("high" if is_on else "highest")
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = is_on, not is_on
        torch.backends.cuda.enable_flash_sdp(not is_on)
        torch.use_deterministic_algorithms(is_on, warn_only=is_on)

    usual, seen = settings(), tmp_path / "seen"
    change(True)
    try:
        with torch.autocast("cpu", torch.float16):
            speedtune.tune(Numbers(), step=lambda batch: seen.write_text(json.dumps(settings())), **ONE_TRIAL)
            expected = settings()
    finally:
        change(False)
    assert json.loads(seen.read_text()) == expected
    assert all(one != other for one, other in zip(usual, expected, strict=True))


@pytest.mark.slow
def test_a_host_never_asks_cuda_and_a_trial_takes_the_current_gpu(gpus):
    def install_and_ask(beat, facts):
        chosen = []
        torch.cuda.is_available = torch.cuda.device_count = None  # as with MIG, where calling these starts CUDA
        torch.cuda.set_device = chosen.append
        entry.install(beat, facts, pickle.dumps(None), None, [], False)
        in_the_host = torch.cuda.is_available(), torch.cuda.device_count(), list(chosen)
        entry._in_a_trial()
        return in_the_host, chosen

    gpus(2, is_started=True)
    facts = entry.Setup("cpu", False, False, [])
    with start_host() as host:
        assert host.call(install_and_ask, facts, timeout=60) == ((True, 2, []), [1])


def test_tensors_on_a_gpu_are_on_the_cpu_in_a_host_and_go_back_in_a_trial(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight, model.mean, model.generator = model[0].weight, torch.tensor([1.0, 2.0]), torch.Generator()
    model.first = model.mean[:1]
    monkeypatch.setattr(setup, "_device_of", lambda value: META)
    monkeypatch.setattr(setup, "_placing", list(setup._placing))
    packed = setup.pack(model)
    assert packed.has_gpu_tensors
    in_a_host = pickle.loads(packed.pickled)
    assert torch.equal(in_a_host[1].weight, model[0].weight)
    assert in_a_host.first.data_ptr() == in_a_host.mean.data_ptr() != model.mean.data_ptr()
    del model.generator  # the meta device has none
    setup.place_tensors(lambda was: was)
    in_a_trial = pickle.loads(setup.pack(model).pickled)
    assert {each.device for each in (in_a_trial.mean, *in_a_trial.parameters())} == {META}
    assert in_a_trial[0].weight is in_a_trial[1].weight


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_model_with_parametrizations_is_tuned():
    layers = [parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal]
    model = nn.Sequential(*(wrap(nn.Linear(4, 4)) for wrap in [*layers, nn.utils.weight_norm])).eval()
    batch = torch.rand(2, 4)
    assert torch.equal(pickle.loads(setup.as_bytes(model))(batch), model(batch))
    speedtune.tune(Numbers(), model=model, **ONE_TRIAL)
    assert [trial.state.name for trial in studies()[0].trials] == ["COMPLETE"]


def test_a_step_that_moves_its_own_batches_is_waited_for_and_refused_for_several_gpus(gpus, monkeypatch):
    gpus(2, is_started=True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *device: waits.append(device))
    waits = []
    ranks.wait_for_device("cpu")
    assert waits == [()]
    with pytest.raises(InputError, match="cannot be copied to other ranks' GPUs"):
        speedtune.tune(Numbers(), step=print, ranks=2, **ONE_TRIAL)


def test_each_rank_gets_a_gpu_of_its_own_or_only_loads(gpus, monkeypatch):
    assert ranks.rank_gpus(3, 4, 2) == [2, 3, 0]
    assert ranks.rank_gpus(3, 1, None) == [0, None, None]
    assert ranks.rank_gpus(2, 0, None) == [None, None]
    gpus(1)
    with pytest.raises(InputError, match="4 ranks need a GPU each"):
        device_name("cuda", 4)
    for pair in {**SRUN, "MASTER_ADDR": "127.0.0.1"}.items():  # as with --gpus-per-task=1
        monkeypatch.setenv(*pair)
    assert device_name("cuda", launch.ranks_on_this_node()) == "cuda"


@pytest.mark.slow
@pytest.mark.usefixtures("no_trials")
def test_a_gpus_number_is_stored_and_saved_but_not_given_to_other_ranks(gpus, monkeypatch, tmp_path):
    from dataclasses import replace

    from speedtune import api

    def search(request, store):
        record = on_the_cpu._record
        store.add(record := replace(record, workload=request.workload, request_key=request.key, device="cuda:1"))
        return record

    on_the_cpu = speedtune.tune(Numbers(), **ONE_TRIAL)
    assert on_the_cpu._record.device == "cpu"
    gpus(2)
    monkeypatch.setattr(api, "_search", search)
    speedtune.tune(Numbers(), device="cuda:1", **ONE_TRIAL).save(tmp_path / "loader.json")

    def devices():
        loaders = speedtune.load_best(Numbers()).loader(), speedtune.make_loader(Numbers(), tmp_path / "loader.json")
        return {loader.readers.job.device for loader in loaders}

    assert devices() == {"cuda:1"}
    gpus(1)
    assert devices() == {"cuda"}
    gpus(2)
    monkeypatch.setattr("speedtune.system.devices.rank_and_world", lambda: (0, 2))
    assert devices() == {"cuda"}


SRUN = {"SLURM_PROCID": "2", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "4(x1)"}


def test_cores_that_a_launcher_has_bound_are_not_divided_again(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(8, 16)))
    assert machine.usable_cores({**SRUN, "SLURM_CPUS_ON_NODE": "32"}, tmp_path, ranks=4) == 8
    assert machine.usable_cores({**SRUN, "SLURM_CPUS_ON_NODE": "8"}, tmp_path, ranks=4) == 2
    assert machine.usable_cores({}, tmp_path, ranks=4) == 2
    monkeypatch.setattr(os, "sched_getaffinity", lambda launcher: set(range(16)))  # two ranks a NUMA node
    assert machine.usable_cores({"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "4"}, tmp_path) == 4


@pytest.mark.slow
@pytest.mark.skipif(len(machine.allowed_cpus()) < 2, reason="needs two CPUs")
def test_each_rank_of_a_trial_runs_on_its_own_cores(monkeypatch, tmp_path):
    def step(batch):
        (tmp_path / f"rank{torch.distributed.get_rank()}").write_text(str(sorted(os.sched_getaffinity(0))))

    def note(batch):
        return torch.distributed.is_initialized() and step(batch)

    first, second, *_ = every = machine.allowed_cpus()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    os.sched_setaffinity(0, [first])
    try:
        speedtune.tune(Numbers(), step=note, ranks=2, **ONE_TRIAL)
    finally:
        os.sched_setaffinity(0, every)
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == [f"[{first}]", f"[{second}]"]


def test_sruns_tasks_are_ranks_only_in_a_joint_job(monkeypatch):
    for name in ("lightning", "lightning_fabric", "pytorch_lightning"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    for pair in {**SRUN, "SLURM_STEP_NODELIST": "gpu[07-09,12],big3"}.items():
        monkeypatch.setenv(*pair)
    assert launch.rank_and_world() == (0, 1)
    monkeypatch.setitem(sys.modules, "lightning", SimpleNamespace())
    assert (launch.rank_and_world(), launch.ranks_on_this_node(), launch._meeting_place()[0]) == ((2, 4), 4, "gpu07")
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.delenv("SLURM_STEP_ID")  # the batch script itself
    assert launch.rank_and_world() == (0, 1)


@pytest.mark.slow
def test_under_srun_lightnings_tasks_all_get_the_first_ones_result():
    script = (
        "import os, sys; sys.modules['lightning'] = sys; from speedtune.system.launch import from_rank_zero\n"
        "print(from_rank_zero(lambda: {'by': os.environ['SLURM_PROCID']})['by'])"
    )
    job = {**os.environ, **SRUN, "SLURM_NTASKS": "2", "SLURM_JOB_ID": str(free_port()), "SLURM_NODELIST": "127.0.0.1"}
    tasks = [
        subprocess.Popen([sys.executable, "-c", script], env=job | {"SLURM_PROCID": task}, stdout=subprocess.PIPE)
        for task in "10"
    ]
    assert [task.communicate(timeout=120)[0] for task in tasks] == [b"0\n", b"0\n"]


@dataclass(frozen=True)
class Fields:
    image: torch.Tensor


class Plain:
    def __init__(self):
        self.image, self.itself = torch.ones(2), self


class WithMethods:
    def __init__(self):
        self.calls, self.stays = [], torch.ones(1)

    def pin_memory(self):
        self.calls.append("pinned")
        return self

    def to(self, device):
        self.calls.append(device)


def test_batches_of_any_type_are_pinned_and_moved(monkeypatch):
    pins = []
    # As torchvision 0.21 has it, pinning gives a plain tensor.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pins.append(1) or tensor.as_subclass(torch.Tensor))
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYWH", canvas_size=(5, 6))
    given = [Fields(torch.ones(2)), Plain(), pack_sequence([torch.ones(2)]), WithMethods(), {"boxes": boxes}, "text"]
    fields, plain, packed, own, targets, text = moved = on_device(pinned(given), META, non_blocking=True)
    assert {each.device for each in (fields.image, plain.image, packed.data, targets["boxes"])} == {META}
    assert (packed.batch_sizes.device.type, given[1].image.device.type, text, len(pins)) == ("cpu", "cpu", "text", 4)
    assert own.calls == ["pinned", META]
    assert (type(targets["boxes"]), targets["boxes"].canvas_size) == (tv_tensors.BoundingBoxes, (5, 6))
    assert {id(fields.image), id(plain.image), id(packed.data), id(own.stays)} < set(map(id, tensors_in(moved)))


def test_for_pin_memory_batches_become_floats_and_are_pinned_off_the_training_thread(numbered, monkeypatch):
    import threading

    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    def empty(*arguments, pin_memory=False, **keywords):
        if pin_memory:
            calls.append(("floats", threading.current_thread().name))
        return torch_empty(*arguments, **keywords)

    calls, torch_empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: calls.append((x.dtype, threading.current_thread().name)) or x
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: calls.append((gpu, threading.current_thread().name)))
    dataset = datasets.ImageFolder(numbered, transforms.ToTensor())
    batches = list(speedtune.make_loader(DataLoader(dataset, 64, pin_memory=True), config_for("torch", 64, 1)))
    torch.testing.assert_close(batches[1][0][0], dataset[64][0])
    assert [what for what, _ in calls] == [1, *["floats", torch.float32, torch.int64] * 2]
    assert {thread for _, thread in calls} == {"speedtune-convert_0"}


@pytest.mark.slow
def test_ffcv_leaves_cuda_alone(numbered, monkeypatch):
    config = config_for("ffcv")
    monkeypatch.setattr("ffcv.loader.epoch_iterator.IS_CUDA", True)
    monkeypatch.setattr(torch.cuda, "Stream", None)
    monkeypatch.setattr(torch.cuda, "current_stream", None)
    assert len(list(speedtune.make_loader(numbered, config))) == 13


@pytest.mark.slow
def test_a_class_from_inside_a_function_keeps_its_name():
    class Local:
        pass

    with start_host() as host:
        name = host.call(lambda beat, sent: pickle.loads(sent).__qualname__, setup.as_bytes(Local), timeout=60)
    assert name == Local.__qualname__


def test_tensors_in_slots_and_deques_are_moved():
    class Slotted:
        __slots__ = ("image", "unset")

    (batch := Slotted()).image = deque([torch.ones(1)])
    assert on_device(batch, META, non_blocking=False).image[0].is_meta


STARTS_CUDA = """
import os, torch

STARTED_IN = os.getpid()
torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lambda: None

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if os.getpid() != STARTED_IN:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return index
"""


@pytest.mark.slow
def test_a_module_that_starts_cuda_on_import_is_imported_by_each_trial(tmp_path, monkeypatch):
    (tmp_path / "starts_cuda.py").write_text(STARTS_CUDA)
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch:
        for name in ("is_initialized", "synchronize"):  # They are put back here, where there is no GPU.
            patch.setattr(torch.cuda, name, getattr(torch.cuda, name))
        dataset = importlib.import_module("starts_cuda").Rows()
    speedtune.tune(dataset, **{**SMALL, "num_workers": 0})
    assert all(trial.value for trial in studies()[0].trials if trial.params["num_workers"] == 0)


def slow_backend(graph, inputs):
    time.sleep(8)
    return graph.forward


@pytest.mark.slow
@pytest.mark.matrix
def test_a_long_compilation_is_no_hang():
    def step(batch):
        if not compiled:
            compiled.append(torch.compile(torch.sin, backend=slow_backend))
        compiled[0](batch[0])

    compiled = []
    speedtune.tune(Numbers(), step=step, hang_timeout=5, timeout=40, **{**SMALL, "num_workers": 0, "trials": 1})
    assert studies()[0].trials[0].value
