"""Batches that reach the training process through reused memory, as floats or as levels."""

import collections
import io
import threading

import numpy as np
import pytest
import torch
from observing import epochs, plainly
from oracle import assert_same, switching
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

pytestmark = pytest.mark.slow
Pair = collections.namedtuple("Pair", "images labels")
STEPS = T.Compose([T.RandomResizedCrop(128), T.ToTensor(), T.Normalize([0.4], [0.3]), T.RandomErasing(value="random")])
HANDOVERS = pytest.mark.parametrize("handover", ["floats", "uint8"])


def loader_of(photos, workers=2, **more):
    return DataLoader(ImageFolder(photos, STEPS), 12, shuffle=True, num_workers=workers, **more)


@HANDOVERS
def test_kept_batches_and_their_views_are_never_overwritten(handover, photos, request):
    if handover == "uint8":
        request.getfixturevalue("pinning")

    def job():
        loader = loader_of(photos, pin_memory=handover == "uint8")
        kept = [(images, images[1:, 0], images.numpy()[2])[turn % 3] for turn in range(9) for images, _ in loader]
        return plainly(kept)

    counts = assert_same(job, "handover", "stack", "threads", settings=[{"handover": handover, "threads": 2}])
    assert bool(counts["uint8"]) == (handover == "uint8")


def test_the_memory_of_dropped_batches_is_used_again(photos):
    with switching([{"handover": "floats"}]):
        loader = loader_of(photos, 1)
        addresses = [images.data_ptr() for _ in range(10) for images, _ in loader]
    assert len(set(addresses)) <= 6


def test_batches_that_do_not_fit_go_torchs_way(photos, monkeypatch):
    monkeypatch.setattr("speedtune.fetching.arena._SEGMENT_BYTES", 3 * 2**20)
    assert_same(lambda: plainly([batch for _ in range(3) for batch in loader_of(photos, 1)]), "handover")


def test_strides_types_and_aliasing_arrive_as_they_left(photos):
    def collate(samples):
        images, labels = default_collate(samples)
        odd = [images.bfloat16(), images > 0, images[0, 0, 0, 0], images[:0], images[:1].expand(3, -1, -1, -1)]
        last = images.contiguous(memory_format=torch.channels_last)
        return {"images": images, "view": images[1:, :, ::2], "odd": odd, "pair": Pair(last, labels), "empty": {}}

    def job():
        seen = []
        for batch in loader_of(photos, collate_fn=collate):
            batch["images"].add_(1)
            torch.save(batch["view"], file := io.BytesIO())
            seen.append(plainly([batch, torch.load(io.BytesIO(file.getvalue())), batch["view"].storage_offset()]))
        return seen

    assert_same(job, "handover", settings=[{"handover": "floats"}])


def with_a_numpy_view(samples):
    images, numbers = default_collate(samples)
    return images, numbers, numbers.numpy(), torch.from_numpy(images.numpy())


def with_views_in_a_container(samples):
    images, numbers = default_collate(samples)
    return images, numbers, Pair(*images.chunk(2, -1))


@pytest.mark.parametrize("collate", [default_collate, with_a_numpy_view, with_views_in_a_container])
def test_an_edit_of_a_batch_reaches_the_same_views_and_processes(collate):
    def job():
        seen, dataset = [], TensorDataset(torch.rand(24, 3, 40, 40), torch.arange(24))
        kept = list(DataLoader(dataset, 6, num_workers=2, collate_fn=collate))
        later = DataLoader(kept, None, num_workers=1, persistent_workers=True, collate_fn=plainly)
        for _ in range(2):
            seen.append(list(later))
            for images, numbers, *_ in kept:
                view = images.numpy()
                seen.append((images.is_shared(), numbers.is_shared()))
                images.share_memory_().add_(1), numbers.add_(1)
                seen.append(plainly(view))
        return seen, plainly(kept)

    assert_same(job, "handover", settings=[{"handover": "floats"}])


def test_a_batch_that_is_sent_to_another_process_keeps_its_memory_and_its_edits(photos):
    def edit(batches, done):
        for images in iter(batches.get, None):
            images[0] += 1
            kept.append(images)
            done.put(plainly(kept))

    def job():
        seen, batches, done = [], torch.multiprocessing.Queue(), torch.multiprocessing.Queue()
        (editor := torch.multiprocessing.Process(target=edit, args=(batches, done), daemon=True)).start()
        for images in (images for _ in range(4) for images, _ in loader_of(photos, 1)):
            view = images.numpy()
            batches.put(images)
            seen.append(done.get(timeout=30))
            view[1] = 0
            seen.append(plainly([images, view]))
        batches.put(None)
        editor.join()
        return seen

    kept, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads would hang the forked process.
    try:
        assert_same(job, "handover", settings=[{"handover": "floats"}])
    finally:
        torch.set_num_threads(threads)


@pytest.fixture
def pinning(monkeypatch):
    """Stand in for pinned memory. Give the threads that allocated pinned memory, and those that copied into it."""
    allocated, copied, pinned, empty_strided = [], [], {}, torch.empty_strided

    def allocate(*arguments, pin_memory=False, **keywords):
        tensor = empty_strided(*arguments, **keywords)
        if pin_memory:
            pinned[tensor.data_ptr()] = tensor
            allocated.append(threading.current_thread())
        return tensor

    def pin(tensor, device=None):
        if tensor.data_ptr() not in pinned and tensor.ndim == 4:
            copied.append(threading.current_thread())
        return tensor if tensor.data_ptr() in pinned else tensor.clone()

    if torch.__version__ < "2.7":
        pytest.skip("This torch asks CUDA itself whether to pin.")
    monkeypatch.setattr(torch, "empty_strided", allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    return allocated, copied


@pytest.mark.parametrize(("workers", "handover"), [(2, "uint8"), (2, "floats"), (0, "torch")])
def test_pinned_batches_are_the_same_and_are_rendered_into_pinned_memory(workers, handover, photos, pinning):
    def job():
        for threads in pinning:
            threads.clear()
        return epochs(loader_of(photos, workers, pin_memory=True))

    assert_same(job, "stack", "threads", settings=[{"handover": handover, "threads": 2}])
    allocated, copied = pinning
    assert (len(allocated) + len(copied), bool(allocated)) == (9, handover != "floats")
    assert {thread is threading.main_thread() for thread in allocated + copied} == {not workers}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a CUDA device.")
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_reach_a_gpu_from_pinned_memory(workers, photos):
    def job():
        loader = loader_of(photos, workers, pin_memory=True)
        moved = [(images.is_pinned(), images.cuda(non_blocking=True)) for _ in range(6) for images, _ in loader]
        return [(is_pinned, plainly(images.cpu())) for is_pinned, images in moved]

    assert_same(job, "stack")


def test_arrays_that_a_dataset_reuses_are_read_when_torch_would_read_them():
    class Reusing:
        def __init__(self):
            self.buffer = np.zeros(20_000, np.float32)

        def __len__(self):
            return 24

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer

    assert_same(lambda: epochs(DataLoader(Reusing(), 4, num_workers=2)), "handover")
