"""Forms and destroys groups. In each round one rank is so far behind that the others are already forming the next."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
first, end, last_of_all = map(int, sys.argv[1:])
for number in range(first, end):
    Path(f"forming-{number}-{rank}").touch()
    dist.init_process_group("gloo")
    total = torch.tensor([number])
    dist.all_reduce(total, group=dist.new_group())
    print("round", number, "sums to", total.item())
    if rank == number % size and number < last_of_all:
        while len(list(Path().glob(f"forming-{number + 1}-*"))) < size - 1:
            time.sleep(0.01)
        torch.randn(1000, 1000).inverse()  # Work that the others do not have.
    dist.destroy_process_group()
