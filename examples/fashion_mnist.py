"""A small convolutional net on Fashion-MNIST, with plain DistributedDataParallel.

    phalanx run --nodes 2 --procs-per-node 2 fashion_mnist.py

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import gzip
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

DEBIAN_PACKAGE = Path("/usr/share/datasets/fashion-mnist")


def find_data(folder):
    """The folder with the idx files. If there is none, rank 0 has torchvision download them."""
    candidates = [folder, folder / "FashionMNIST/raw"] if folder else [Path("data/FashionMNIST/raw"), DEBIAN_PACKAGE]
    found = [next((each for each in candidates if any(each.glob("t10k-labels-idx1-ubyte*"))), None)]
    if dist.get_rank() == 0 and not found[0]:
        from torchvision.datasets import FashionMNIST

        found = [Path(FashionMNIST(folder or "data", download=True).raw_folder)]
    dist.broadcast_object_list(found)
    return found[0]


def read_idx(path):
    content = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
    shape = [int.from_bytes(content[4 + 4 * axis : 8 + 4 * axis], "big") for axis in range(content[3])]
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def load(folder, part):
    images = read_idx(folder / f"{part}-images-idx3-ubyte").unsqueeze(1)
    return TensorDataset(images, read_idx(folder / f"{part}-labels-idx1-ubyte").long())


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 96),
        nn.ReLU(),
        nn.Linear(96, 10),
    )


@torch.no_grad()
def accuracy(model, dataset, device):
    """Each rank takes every Nth image, so none is counted twice."""
    images, labels = dataset[dist.get_rank() :: dist.get_world_size()]
    correct = (model(images.to(device) / 255).argmax(1) == labels.to(device)).sum()
    dist.all_reduce(correct)
    return correct.item() / len(dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with the idx files, or to download them to")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256, help="over all ranks")
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    folder = find_data(args.data)
    train_set, test_set = load(folder, "train"), load(folder, "t10k")
    sampler = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=args.batch_size // world_size, sampler=sampler)
    torch.manual_seed(0)
    model = DistributedDataParallel(build_model().to(device))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.epochs * len(loader))
    if rank == 0:
        print(f"training on {len(train_set):,} images with {world_size} ranks")

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device) / 255), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        score = accuracy(model.module, test_set, device)
        if rank == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}, test accuracy {score:.2%}")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print(f"weights {hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]}")
    if rank == 0:
        torch.save(model.module.state_dict(), "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
