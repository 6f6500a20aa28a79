"""Tell three spirals apart, with plain DistributedDataParallel. It needs only torch, and makes its own data.

    phalanx run --nodes 2 spirals.py

It uses a GPU for each rank if there are any, and it also runs under torchrun.
"""

import argparse
import os
import socket

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ARMS = 3


def sample(count, device):
    """Noisy points, each labeled with the arm that it lies on."""
    arms, radius = torch.randint(ARMS, (count,)), 0.1 + torch.rand(count)
    angle = arms * 2 * torch.pi / ARMS + 5 * radius + 0.3 * torch.randn(count)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points.to(device), arms.to(device)


def build_model():
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", default="model.pt")
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    print(f"rank {rank} of {dist.get_world_size()} trains on {socket.gethostname()}")

    torch.manual_seed(rank)
    model = DistributedDataParallel(build_model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(args.steps):
        points, arms = sample(64, device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), arms).backward()
        optimizer.step()

    if rank == 0:
        points, arms = sample(2000, device)
        accuracy = (model.module(points).argmax(1) == arms).float().mean().item()
        torch.save(model.module.cpu().state_dict(), args.output)
        print(f"accuracy {accuracy:.1%}, saved {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
