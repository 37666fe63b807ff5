"""Unedited framework code under `enable()`: every epoch's samples and the final weights, also after a resume."""

import itertools

import pytest
import torch
from switching import Rows, first, plainly, seed_all, switching, trained, weights
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from speedtune.testing.pictures import numbers_in

pytestmark = pytest.mark.slow


def assert_as_stock(job, tmp_path, **keywords):
    """`job(folder, resume)` saves a checkpoint in the middle of its second epoch, or goes on from there."""
    outcomes = []
    for name in ("stock", "enabled"):
        (tmp_path / name).mkdir()
    for resume in (False, True):
        seed_all()
        stock = job(tmp_path / "stock", resume)
        seed_all()
        with switching(**keywords) as used:
            assert job(tmp_path / "enabled", resume) == stock
        assert any(used)
        outcomes.append(stock)
    assert outcomes[0] != outcomes[1]


def test_a_plain_loop(tmp_path):
    def job(folder, resume):
        model, seen, done = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout()), [], 0
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = DataLoader(Rows(), 4, shuffle=True, num_workers=2)
        if resume:
            done, state = torch.load(folder / "checkpoint")
            model.load_state_dict(state)
        for epoch in range(done // len(loader), 3):
            torch.manual_seed(epoch)
            for rows, numbers in itertools.islice(loader, done % len(loader), None):
                optimizer.zero_grad()
                model(rows).square().mean().backward()
                optimizer.step()
                seen.append(numbers.tolist())
                if (done := done + 1) == 20:
                    torch.save((done, model.state_dict()), folder / "checkpoint")
        return seen, weights(model)

    assert_as_stock(job, tmp_path)


def test_lightning(tmp_path):
    import lightning

    def job(folder, resume):
        class Model(lightning.LightningModule):
            def train_dataloader(self):
                return DataLoader(Rows(), 4, shuffle=True, num_workers=1, persistent_workers=True)

            def val_dataloader(self):
                return DataLoader(Rows(20), 2)

            def training_step(self, batch):
                seen.append(batch[1].tolist())
                return self.linear(batch[0]).square().mean()

            def validation_step(self, batch):
                seen.append(plainly(batch))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        seen, model = [], Model()
        model.linear = torch.nn.Linear(3, 1)
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=17, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=3, accelerator="cpu", callbacks=[saving], val_check_interval=0.5, **quiet
        )
        trainer.fit(model, ckpt_path=folder / "step=17.ckpt" if resume else None)
        return seen, weights(model)

    assert_as_stock(job, tmp_path)


def test_accelerate_with_accumulate_and_gather_for_metrics(tmp_path):
    from accelerate import Accelerator

    def job(folder, resume):
        accelerator, seen = Accelerator(cpu=True, gradient_accumulation_steps=3), []
        model = torch.nn.Linear(3, 1)
        parts = model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(Rows(), 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(*parts)
        if resume:
            accelerator.load_state(folder)
        for epoch in range(resume, 3):
            batches = accelerator.skip_first_batches(loader, 6) if resume and epoch == 1 else loader
            for step, (rows, numbers) in enumerate(batches):
                with accelerator.accumulate(model):
                    accelerator.backward(model(rows).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                seen.append((accelerator.gather_for_metrics(numbers).tolist(), accelerator.sync_gradients))
                if (epoch, step, resume) == (1, 5, False):
                    accelerator.save_state(folder)
        return seen, weights(model)

    assert_as_stock(job, tmp_path)


def test_the_trainer_of_transformers(tmp_path):
    assert_as_stock(trained, tmp_path)


@pytest.mark.parametrize("multi_epochs", [False, True])
def test_the_loaders_of_timm(numbered, tmp_path, multi_epochs):
    import timm.data

    def job(folder, resume, is_training):
        loader = timm.data.create_loader(
            timm.data.create_dataset("", numbered),
            (3, 16, 16),
            8,
            is_training=is_training,
            num_workers=2,
            device=torch.device("cpu"),
            use_multi_epochs_loader=multi_epochs,
        )
        epochs = [list(itertools.islice(loader, 5 * resume * (epoch == 1), None)) for epoch in range(resume, 3)]
        return [
            [(images.shape, labels.tolist()) if is_training else plainly(images) for images, labels in each]
            for each in epochs
        ]

    assert_as_stock(lambda *arguments: job(*arguments, not multi_epochs), tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader(tmp_path, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def job(folder, resume):
        loader, seen = StatefulDataLoader(Rows(), 4, shuffle=True, num_workers=workers), []
        if resume:
            loader.load_state_dict(torch.load(folder / "state", weights_only=False))
        for epoch in range(resume, 4):
            for step, batch in enumerate(loader):
                seen.append(plainly(batch))
                if (epoch, step, resume) == (1, 5, False):
                    torch.save(loader.state_dict(), folder / "state")
        return seen

    assert_as_stock(job, tmp_path, choose=first)


def test_a_web_loader(numbered, tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=26, verbose=0) as shards:
        for number, (image, label) in enumerate(ImageFolder(numbered)):
            shards.write({"__key__": str(number), "png": image, "cls": label})
    transform = T.Compose([T.Resize((32, 32)), T.RandomHorizontalFlip(), T.ToTensor()])

    def job(folder, resume):
        shards = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=False).shuffle(20, seed=1)
        pairs = shards.decode("pilrgb").to_tuple("png", "__key__").map_tuple(transform, str).batched(8)
        loader = webdataset.WebLoader(pairs, batch_size=None, num_workers=2)
        epochs = [itertools.islice(loader, 5 * resume * (epoch == 1), None) for epoch in range(resume, 3)]
        return [[(images.shape, images.dtype, numbers_in(images), keys) for images, keys in each] for each in epochs]

    assert_as_stock(job, tmp_path, choose=first)
