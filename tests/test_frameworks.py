"""Checkpoints of Lightning and Accelerate carry the loader's position."""

import pytest
import torch
from helpers import config_for, numbers_of

from speedtune import make_loader

pytestmark = pytest.mark.slow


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
