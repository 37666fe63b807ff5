"""Describe what a training script can see, in values that compare with `==`. Nothing here imports speedtune."""

import multiprocessing
import os
import pickle
import random
import sys
import warnings
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path

import numpy as np
import torch
from PIL import Image


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def digest(content):
    return blake2b(content, digest_size=8).hexdigest()


def plainly(value):
    """Return the bytes, types, shapes and strides of a value."""
    kind = type(value).__qualname__
    if isinstance(value, torch.Tensor):
        content = value.detach().as_subclass(torch.Tensor).contiguous().clone().reshape(-1).view(torch.uint8)
        return kind, str(value.dtype), tuple(value.shape), value.stride(), digest(content.numpy().tobytes())
    if isinstance(value, np.ndarray):
        return kind, str(value.dtype), value.shape, value.strides, value.flags.writeable, digest(value.tobytes())
    if isinstance(value, Image.Image):
        return kind, value.mode, value.size, digest(value.tobytes()), value.getpalette(), repr(value.info)
    if isinstance(value, Mapping):
        return kind, [(key, plainly(each)) for key, each in value.items()]
    if isinstance(value, Exception):
        return kind, str(value).strip().splitlines()[-1:]
    return (kind, list(map(plainly, value))) if isinstance(value, list | tuple) else value


def attempt(function, *arguments, **keywords):
    """Return a call's result or its error, plainly."""
    try:
        return plainly(function(*arguments, **keywords))
    except Exception as error:
        return plainly(error)


def generators():
    return digest(repr((random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:])).encode()), (
        plainly(torch.get_rng_state())
    )


def epochs(loader, count=3, after=lambda epoch: None):
    """Return every batch or error, each with the generators' states. An error does not end its epoch."""
    seen = []
    for epoch in range(count):
        batches = iter(loader)
        while True:
            try:
                seen.append((plainly(next(batches)), generators()))
            except StopIteration:
                break
            except Exception as error:
                seen.append((plainly(error), generators()))
        after(epoch)
    return seen


def observed(job, *arguments):
    """Run a job from a seed, and return its result, its warnings and where it left the generators."""
    seed_all()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # As in a script. A call whose warning shows is not cached.
        result = job(*arguments)
    return result, [str(each.message) for each in warned if each.category is UserWarning], generators()


def save(result, name="result"):
    """A script leaves its result in its working directory."""
    Path(f"{name}{os.environ.get('RANK', '')}.pickle").write_bytes(pickle.dumps((result, generators())))


def run_programs(programs):
    """Run each program in a process of its own. They are forked, so that torch is imported only once."""

    def run(name):
        os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT), 2)
        os.mkdir(name)
        save(observed(programs[name], Path(sys.argv[1]), Path(name)), name)

    for name in programs:
        (process := multiprocessing.get_context("fork").Process(target=run, args=(name,))).start()
        process.join(120)
        process.kill()
