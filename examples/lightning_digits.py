"""A Lightning model on scikit-learn's handwritten digits.

    phalanx run --nodes 2 --procs-per-node 2 lightning_digits.py

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def on_train_start(self):
        print(f"rank {self.global_rank} of {self.trainer.world_size} is process {os.getpid()}")

    def on_train_epoch_start(self):
        if self.trainer.is_global_zero:
            print(f"epoch {self.current_epoch} begins")

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_set, held_out = random_split(TensorDataset(images.float() / 16, labels), [1437, 360])
    # Lightning wants to be told the layout that it was launched in.
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        devices=per_node,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // per_node,
        max_epochs=args.epochs,
        logger=False,
        callbacks=ModelCheckpoint("checkpoints", save_last=True),
    )
    # "last" picks up after a restart, and starts afresh when there is no checkpoint yet.
    loaders = DataLoader(train_set, batch_size=32, shuffle=True), DataLoader(held_out, batch_size=90)
    trainer.fit(Classifier(), *loaders, ckpt_path="last")
    if trainer.is_global_zero and "accuracy" in trainer.callback_metrics:
        print(f"held-out accuracy {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
