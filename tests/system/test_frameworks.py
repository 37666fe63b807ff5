"""The frameworks' loaders can be tuned, and their checkpoints find our loader's position."""

import pytest
import torch
from helpers import config_for, further, numbers_of
from observing import plainly, seed_all
from torch.utils.data import DataLoader

from speedtune import make_loader, tune

pytestmark = pytest.mark.slow


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=50):
        self.values = torch.arange(3.0 * count).reshape(count, 3)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index].sqrt(), int(index)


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
    return seen, plainly(dict(model.state_dict()))


def test_lightning_resumes_in_mid_epoch(numbered, tmp_path):
    import lightning

    def fit(seed, steps, checkpoint=None):
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                seen.append(batch)
                return self.weight * 0

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        seen, model = [], Model()
        model.weight = torch.nn.Parameter(torch.ones(()))
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=17, save_top_k=-1)
        trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", logger=False, callbacks=[saving])
        trainer.fit(model, make_loader(numbered, config_for("torch"), seed=seed), ckpt_path=checkpoint)
        return numbers_of(seen)

    unbroken = fit(1, 39)
    assert unbroken[:103] != unbroken[103:206]
    assert fit(2, 39, tmp_path / "step=17.ckpt") == unbroken[103 + 4 * 8 :]


def test_accelerate_resumes_in_mid_epoch(numbered, tmp_path):
    from accelerate import Accelerator

    def prepared():
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(make_loader(numbered, config_for("torch")))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepared()
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path / "checkpoint")
    accelerator, resumed = prepared()
    accelerator.load_state(tmp_path / "checkpoint")
    assert numbers_of(resumed) == numbers_of(batches)


@pytest.mark.parametrize(("made_from", "workers"), [("loader", 2), further("loader", 0), ("dataset", 1)])
def test_the_trainer_of_transformers_resumes_in_mid_epoch(tmp_path, made_from, workers):
    def loader():
        own = DataLoader(Sentences(), 4, shuffle=True)
        return make_loader(own if made_from == "loader" else Sentences(), config_for("torch", 4, workers))

    seed_all()
    unbroken, _ = trained(tmp_path, False, loader)
    seed_all()
    rest, _ = trained(tmp_path, True, loader)
    assert sorted(number for batch in unbroken[13:17] + rest[:9] for number in batch) == list(range(50))
    assert rest == unbroken[17:]


def test_skipping_batches_of_an_unknown_epoch_is_not_silent(numbered):
    from accelerate import skip_first_batches

    loader, twin = (make_loader(numbered, config_for("torch", num_workers=0), seed=1) for _ in range(2))
    with pytest.warns(UserWarning, match="has not been told the epoch"):
        assert numbers_of(skip_first_batches(loader, 3)) == numbers_of(twin)[24:]
    assert numbers_of(loader) == numbers_of(twin)


def of_accelerate(folder, numbered):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(DataLoader(Rows(), 4))


def of_timm(folder, numbered):
    import timm.data

    dataset, cpu = timm.data.create_dataset("", numbered), torch.device("cpu")
    return timm.data.create_loader(dataset, (3, 16, 16), 8, num_workers=1, device=cpu, use_multi_epochs_loader=True)


def of_torchdata(folder, numbered):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Rows(), 4, drop_last=True)


def of_webdataset(folder, numbered):
    import webdataset

    with webdataset.TarWriter(str(folder / "0.tar")) as shard:
        for number in range(30):
            shard.write({"__key__": str(number), "cls": number})
    batches = webdataset.WebDataset(str(folder / "0.tar"), shardshuffle=False).decode().to_tuple("cls").batched(4)
    return webdataset.WebLoader(batches, batch_size=None).unbatched().batched(7)


@pytest.mark.parametrize("make", [of_accelerate, of_timm, of_torchdata, of_webdataset])
def test_tune_takes_a_frameworks_loader(make, tmp_path, numbered):
    own = make(tmp_path, numbered)
    loader = tune(own, libraries="torch", num_workers=1, reuse=False, trials=1, cutoff=0.05).loader()
    assert plainly(list(loader)) == plainly(list(loader)) == plainly(list(own))
    if make is of_accelerate:
        assert [loader.end_of_dataloader for _ in loader] == [False] * 12 + [True]
