"""A LightningModule with manual optimization, sharded by its strategy alone.

python examples/lightning_module.py
torchrun --nproc-per-node 2 examples/lightning_module.py
"""

import os
import tempfile

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from functional_fsdp.integrations.lightning import FunctionalFSDPStrategy


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, x, index):
        optimizer = self.optimizers()
        loss = nn.functional.mse_loss(self.net(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        if index == 0:
            self.print(f"epoch {self.current_epoch}: loss {loss:.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-2)


if __name__ == "__main__":
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            strategy=FunctionalFSDPStrategy(),
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
            max_epochs=4,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(Regression(), DataLoader(torch.randn(256, 8), batch_size=16))
        if trainer.is_global_zero:  # The checkpoint is an ordinary one.
            print(Regression.load_from_checkpoint(trainer.checkpoint_callback.best_model_path))
