"""DDP over one linear layer: `steps.py FOLDER STEPS`. Each rank notes in FOLDER when it took its first step."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train(folder, steps):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.ones(32, 64)).mean().backward()
        optimizer.step()
        if step == 0:
            first = time.time()
            Path(folder, f"first-{dist.get_rank()}-{os.getpid()}-{first}").touch()
    if dist.get_rank() == 0:
        Path(folder, "rate").write_text(str((steps - 1) / (time.time() - first)))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1], int(sys.argv[2]))
    dist.destroy_process_group()
    time.sleep(0.1)  # Or gloo's threads now and then abort the process as it exits.
