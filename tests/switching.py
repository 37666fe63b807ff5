"""Jobs under `enable()` whose setting changes every few batches, whatever the clock says."""

import itertools
import random
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import FULL_MATRIX

import speedtune
from speedtune.integrate import tuner as tuners
from speedtune.integrate.monitor import may_search


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=50):
        self.values = torch.arange(3.0 * count).reshape(count, 3)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index].sqrt(), int(index)


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def settle(preparation):
    while preparation.is_busy:
        preparation.advance()
        time.sleep(0.01)


@contextmanager
def switching(choose=None, every=5, copy=False, **keywords):
    """Gives the list of the settings that made the batches. `choose` picks those to go through, of all that may be."""
    used, most = [], 4 if choose or FULL_MATRIX else 2

    def monitor(tuner):
        while not (tuner.current.batches and may_search(tuner)):
            yield
        preparing = tuner.prepared()
        while not tuner.preparation:
            next(preparing)
            if not tuner.preparation:
                yield
        settle(tuner.preparation)
        if copy and tuner.preparation.may_copy:
            tuner.preparation.start_copy()
            settle(tuner.preparation)
        counts = [count for count in tuner.worker_counts(tuner.current.arguments.num_workers) if count <= most][::-1]
        every_one = [replace(route, num_workers=count) for count in counts for route in tuner.preparation.routes]
        for tuner.setting in itertools.cycle(choose(every_one) if choose else [*every_one, None]):
            for _ in range(every):
                yield
                if tuner.preparation:
                    settle(tuner.preparation)

    def delivered(tuner, current, step, original=tuners.Tuner.delivered):
        used.append(current.setting)
        original(tuner, current, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuners, "monitor", monitor)
        patch.setattr(tuners, "_FIRST_LOOKS", 1e9)
        patch.setattr(tuners, "_MOST_REFUSED", 1000)
        patch.setattr(tuners.Tuner, "delivered", delivered)
        with speedtune.enable(**keywords):
            yield used


def first(settings):
    return settings[:1]


def plainly(value):
    """Comparable with ==, types included."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plainly(each) for key, each in value.items()}
    return (type(value), list(map(plainly, value))) if isinstance(value, list | tuple) else value


def weights(model):
    return plainly(dict(model.state_dict()))


class Sentences(Rows):
    def __getitem__(self, index):
        return {"input_ids": torch.tensor([index, 1, 2, index % 3]), "labels": torch.tensor(index % 2)}


def trained(folder, resume, loader=None):
    """What a tiny random model sees in transformers' Trainer. `loader` makes one in place of the Trainer's own."""
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader() if loader else super().get_train_dataloader()

        def training_step(self, model, inputs, *more):
            seen.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *more)

    seen, sizes = [], {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=200, **sizes))
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=3, per_device_train_batch_size=4, save_steps=17, use_cpu=True, report_to=[]
    )
    trainer = Trainer(model, arguments, train_dataset=Sentences())
    trainer.train(str(folder / "checkpoint-17") if resume else None)
    return seen, weights(model)
