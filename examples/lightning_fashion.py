"""A Lightning model on Fashion-MNIST, as lightning.sbatch runs it.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from fashion_mnist import build_model, find_data, load
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, data):
        super().__init__()
        self.net, self.data = build_model(), data

    def setup(self, stage):
        self.data = find_data(self.data)
        print(f"rank {self.global_rank} of {self.trainer.world_size} is on {os.uname().nodename}")

    def train_dataloader(self):
        return DataLoader(load(self.data, "train"), batch_size=64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(load(self.data, "t10k"), batch_size=500)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(images / 255), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images / 255).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ.get("SLURM_NTASKS_PER_NODE", 1)),
        num_nodes=int(os.environ.get("SLURM_NNODES", 1)),
        max_epochs=args.epochs,
        logger=False,
        callbacks=ModelCheckpoint("checkpoints", save_last=True),
    )
    trainer.fit(Classifier(args.data), ckpt_path="last")
    if trainer.is_global_zero and "accuracy" in trainer.callback_metrics:
        print(f"test accuracy {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
