"""The net of fashion_mnist.py with phalanx.train. Kill any rank at any time: the weights come out the same.

phalanx run --nodes 2 --procs-per-node 2 --max-restarts 3 fashion_mnist_resumable.py
"""

import argparse
from pathlib import Path

import torch
from fashion_mnist import accuracy, build_model, find_data, load
from torch import nn
from torch.utils.data import DataLoader, Dataset

from phalanx import train


class Flipped(Dataset):
    """Mirrors half of the images, at random."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        return (image.flip(-1) if torch.rand(()) < 0.5 else image) / 255, label


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with the idx files, or to download them to")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    net = build_model()
    model = train.prepare_model(net.insert(-1, nn.Dropout(0.1)))
    folder = find_data(args.data)
    loader = DataLoader(Flipped(load(folder, "train")), shuffle=True, num_workers=2)
    loader = train.prepare_data_loader(loader, global_batch_size=256)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.epochs * len(loader))
    saver = train.Checkpointer(model=model, optimizer=optimizer, schedule=schedule, loader=loader, every_steps=10)

    for epoch in saver.epochs(args.epochs):
        model.train()
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            train.report({"loss": loss})
            saver.step()
        score = accuracy(model.eval(), load(folder, "t10k"), train.get_device())
        train.report({"test_accuracy": score})
        if train.get_context().get_world_rank() == 0:
            print(f"epoch {epoch + 1}: test accuracy {score:.2%}")
    train.save_weights(model, "model.pt")


if __name__ == "__main__":
    main()
