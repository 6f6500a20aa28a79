"""Sums a number over all ranks. With `loop`, it goes on doing so until there is a file named `go`."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(float(os.environ.get("ADDEND", 1)))
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has the sum {total.item():g}")
while "loop" in sys.argv:
    released = torch.tensor(int(os.path.exists("go")))
    dist.all_reduce(released)
    if released:
        break
    time.sleep(0.02)
dist.destroy_process_group()
