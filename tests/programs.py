"""Ordinary programs whose data would change if their code were reseeded, moved, skipped or run ahead.

Each takes a folder of photos and an empty folder, and really decodes. test_run_programs.py runs them both ways.
"""

import io
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import torch
from observing import epochs, plainly, run_programs
from PIL import Image, ImageDraw, PngImagePlugin
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional

PROGRAMS = {}
AUGMENT = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.2])])
OFFSET = 0


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Photos(Dataset):
    """Its samples are whatever `make` makes of an index and an opened photo."""

    def __init__(self, root, make=lambda index, image: AUGMENT(image)):
        self.paths, self.make = sorted(root.glob("*/*")), make

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.make(index, Image.open(self.paths[index]).convert("RGB"))


def shuffled(dataset, workers=2, **more):
    return DataLoader(dataset, 6, shuffle=True, num_workers=workers, **more)


def with_and_without_workers(dataset, after=lambda epoch: None):
    return [epochs(shuffled(dataset, workers), 3, after) for workers in (2, 0)]


@program
def an_image_and_its_mask_are_turned_by_twin_generators(root, folder):
    twins = np.random.default_rng(42), np.random.default_rng(42)

    def make(index, image):
        pair = [np.rot90(np.array(image.resize((40, 40))), rng.integers(4)).copy() for rng in twins]
        assert (pair[0] == pair[1]).all()
        return pair

    return with_and_without_workers(Photos(root, make))


@program
def two_loaders_are_seeded_alike(root, folder):
    loaders = [shuffled(Photos(root), generator=torch.Generator().manual_seed(5)) for _ in range(2)]
    pairs = [pair for _ in range(3) for pair in zip(*loaders, strict=True)]
    assert all(torch.equal(*pair) for pair in pairs)
    return plainly(pairs)


@program
def validation_noise_is_pinned_by_worker_init_fn(root, folder):
    dataset = Photos(root, lambda index, image: AUGMENT(image) + torch.randn(3, 64, 64))
    loader = DataLoader(dataset, 6, num_workers=2, worker_init_fn=torch.manual_seed)
    passes = [plainly(list(loader)) for _ in range(3)]
    assert passes[0] == passes[2]
    return passes


@program
def labels_change_beside_a_step_that_pickle_refuses(root, folder):
    lock = threading.Lock()
    dataset = ImageFolder(root, T.Compose([T.Lambda(lambda image: lock and image), AUGMENT]))

    def relabel(epoch):
        dataset.samples[:] = [(path, label + 1) for path, label in dataset.samples]

    return with_and_without_workers(dataset, relabel)


@program
def labels_change_in_sqlite_and_in_shared_memory(root, folder):
    shared = torch.zeros(()).share_memory_()

    def ask(statement):
        with closing(sqlite3.connect(folder / "labels.db")) as database, database:
            return database.execute(statement).fetchone()

    def relabel(epoch):
        ask("update labels set label = label + 1")
        shared.add_(1)

    ask("create table labels as select 0 as label")
    dataset = Photos(root, lambda index, image: (AUGMENT(image), ask("select label from labels"), shared.item()))
    return epochs(shuffled(dataset, persistent_workers=True), 3, relabel), with_and_without_workers(dataset, relabel)


@program
def a_table_and_a_global_change_after_every_batch(root, folder):
    global OFFSET
    table, seen = np.zeros(3_000_000), []
    loader = shuffled(Photos(root, lambda index, image: (AUGMENT(image), table[-index], OFFSET)), 0)
    for batch in (batch for _ in range(3) for batch in loader):
        seen.append(plainly(batch))
        table += 1
        OFFSET += 1
    return seen


@program
def files_are_replaced_at_the_same_size_and_time(root, folder):
    copy = shutil.copytree(root, folder / "photos")
    paths = sorted(copy.glob("*/*.jpg"))

    def rotate(epoch):
        contents = [path.read_bytes().ljust(60_000, b"\0") for path in paths]
        for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
            with path.open("r+b") as file:
                file.write(content)
            os.utime(path, (1e9, 1e9))

    rotate(0)
    return with_and_without_workers(ImageFolder(copy, AUGMENT), rotate), with_and_without_workers(Photos(copy), rotate)


@program
def a_helper_marks_a_corrupt_file_in_its_record(root, folder):
    records = [{"path": path} for path in sorted(shutil.copytree(root, folder / "photos").glob("*/*"))]
    for record in records[::5]:
        record["path"].write_bytes(record["path"].read_bytes()[:900])

    def read(record):
        try:
            return Image.open(record["path"]).convert("RGB")
        except OSError as error:
            record["failures"] = [*record.get("failures", ()), str(error)]
            return Image.new("RGB", (50, 50))

    seen = epochs(shuffled(range(len(records)), 0, collate_fn=lambda rows: [AUGMENT(read(records[n])) for n in rows]))
    assert len(records[0]["failures"]) == 3
    return seen, records


@program
def noise_is_added_in_place(root, folder):
    table = torch.zeros(100, 8)

    def make(index, image):
        row = table[index]
        row += torch.randn(8)
        return AUGMENT(image), row

    return with_and_without_workers(Photos(root, make)), plainly(table)


@program
def a_scratch_file_a_log_and_the_c_generator_are_used_with_no_workers(root, folder):
    import ctypes

    (library := ctypes.CDLL(None)).srand(3)

    def make(index, image):
        image.resize((48, 48)).save(folder / "scratch.png")
        print(index, os.getpid() == trainer, file=log)
        return AUGMENT(Image.open(folder / "scratch.png")), library.rand()

    trainer, log = os.getpid(), io.StringIO()
    return epochs(shuffled(Photos(root, make), 0)), log.getvalue()


@program
def one_connection_is_kept_alive_with_no_workers(root, folder):
    paths = sorted(root.glob("*/*"))

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, log_message = "HTTP/1.1", True, lambda *_: None

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(content := paths[int(self.path[1:])].read_bytes()))
            self.end_headers()
            self.wfile.write(content)

    def fetch(index):
        connection.request("GET", f"/{index}")
        return AUGMENT(Image.open(io.BytesIO(connection.getresponse().read())).convert("RGB"))

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with closing(HTTPConnection(*server.server_address)) as connection:
        return epochs(shuffled(range(len(paths)), 0, collate_fn=lambda rows: torch.stack(list(map(fetch, rows)))))


@program
def a_handler_saves_when_the_process_group_is_interrupted(root, folder):
    def save_and_stop(*_):
        (folder / str(os.getpid())).write_text(str(len(seen)))
        raise TimeoutError

    def make(index, image):
        if len(seen) == 14:
            os.killpg(os.getpid(), signal.SIGINT)
        return AUGMENT(image)

    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, save_and_stop)
    seen, loader = [], shuffled(Photos(root, make), 0)
    with suppress(TimeoutError):
        seen.extend(plainly(batch) for _ in range(3) for batch in loader)
    time.sleep(0.3)
    return seen, [path.read_text() for path in folder.iterdir()]


@program
def a_pipe_is_closed_after_the_last_epoch(root, folder):
    with subprocess.Popen(["cksum"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as encoder:
        loader = shuffled(Photos(root))
        for batch in (batch for _ in range(3) for batch in loader):
            encoder.stdin.write(batch.numpy().tobytes())
        return encoder.communicate(timeout=20)[0], multiprocessing.active_children()


@program
def a_lock_is_held_through_a_stall(root, folder):
    lock, stalls = multiprocessing.Lock(), multiprocessing.Value("b", 0)

    def make(index, image):
        with lock:
            if stalls.value and index == 20:
                time.sleep(9 * bool(os.environ.get("SPEEDTUNE_RUN")))  # Python's own result needs no wait.
            return AUGMENT(image)

    return epochs(shuffled(Photos(root, make)), 3, lambda epoch: setattr(stalls, "value", epoch == 0))


@program
def batches_are_kept_under_a_low_limit_of_descriptors(root, folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    kept = [batch for _ in range(6) for batch in DataLoader(Photos(root))]
    return plainly(kept), epochs(shuffled(Photos(root)), 1)


@program
def the_parts_of_a_stock_dataset_are_patched(root, folder):
    dataset, hflip, seen = ImageFolder(root, AUGMENT), functional.hflip, []
    patches = [
        mock.patch.object(functional, "hflip", functional.vflip),
        mock.patch.object(T.ToTensor, "__call__", lambda self, image: 1 - functional.to_tensor(image)),
        mock.patch.object(Image.Image, "resize", lambda self, size, *_: hflip(self.crop((0, 0, *size)))),
        mock.patch.object(Image, "open", lambda file: Image.new("RGB", (70, 70), "red")),
        mock.patch.object(AUGMENT.transforms[3], "forward", torch.neg),
        mock.patch.object(dataset, "loader", lambda path: Image.open(path).convert("L").convert("RGB")),
    ]
    for patch in patches:
        seen.append(epochs(shuffled(dataset, 0), 1))
        with patch:
            seen.append([epochs(shuffled(dataset, workers), 1) for workers in (0, 2)])
    return seen


@program
def the_two_transforms_of_a_stock_dataset_share_state(root, folder):
    class Turn:
        def __call__(self, image):
            self.turns = random.randrange(4)
            return image.rotate(90 * self.turns, expand=True)

    turn = Turn()
    return with_and_without_workers(ImageFolder(root, T.Compose([turn, AUGMENT]), lambda label: turn.turns))


@program
def opened_images_are_edited_viewed_and_read_for_their_text(root, folder):
    photo, text = Image.open(next(root.glob("*/00.jpg"))), PngImagePlugin.PngInfo()
    text.add_text("prompt", "a cat")
    photo.save(folder / "a.webp")
    photo.save(folder / "a.png", pnginfo=text)
    Image.fromarray(np.array(photo.convert("L")).astype(np.uint16) * 255).save(folder / "deep.png")

    def make(index, image):
        webp, crop = Image.open(folder / "a.webp"), image.crop((0, 0, 40, 40))
        ImageDraw.Draw(webp).rectangle((index, 0, index + 20, 50), fill=0)
        ImageDraw.Draw(image).line((0, 0, 60, index), fill="red")
        view = np.array(crop)
        view[5:20, 5:20] = 0
        deep = np.array(Image.open(folder / "deep.png").rotate(180)).astype(np.int32)
        return AUGMENT(webp), AUGMENT(image), view, np.array(crop), deep, Image.open(folder / "a.png").text["prompt"]

    return with_and_without_workers(Photos(root, make))


@program
def batches_outlive_their_step_in_other_processes(root, folder):
    def report(value):
        go.wait()
        results.put(plainly(value if value is not None else [sent.get() for _ in range(6)]))

    go, sent, results = multiprocessing.Event(), torch.multiprocessing.Queue(), multiprocessing.Queue()
    readers, loader = [multiprocessing.Process(target=report, args=(None,))], shuffled(Photos(root))
    readers[0].start()
    for number, batch in enumerate(batch for _ in range(4) for batch in loader):
        if number < 6:
            sent.put(batch)
        elif number < 9:
            readers.append(multiprocessing.Process(target=report, args=(batch,)))
            readers[-1].start()
    go.set()
    return sorted(repr(results.get(timeout=30)) for _ in readers)


if __name__ == "__main__":
    run_programs(PROGRAMS)
