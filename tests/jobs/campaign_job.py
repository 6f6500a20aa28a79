"""Trains until told to finish, and raises when told to. The fault campaign does the telling, through files."""

import os
import time

import torch
import torch.distributed as dist

rank, attempt = os.environ["RANK"], os.environ["PHALANX_ATTEMPT"]


def raise_if_told():
    if os.path.exists(f"raise-{attempt}-{rank}"):
        print("raising")
        raise RuntimeError("injected")


open(f"{attempt}.ckpt", "w").close()
raise_if_told()
dist.init_process_group("gloo")
finish = torch.zeros(1)
while not finish:
    raise_if_told()
    finish += os.path.exists(f"finish-{attempt}") or os.path.exists("finish")
    dist.all_reduce(finish)
    print("step")
    time.sleep(0.02)
dist.destroy_process_group()
raise_if_told()
print("finished")
