"""Plain DDP for a launcher line of one's own. It waits for a file named go, and saves into its mount."""

import os
import time

import torch
import torch.distributed as dist

from phalanx import train

dist.init_process_group("gloo")
print("rank", dist.get_rank(), "of", dist.get_world_size(), "has the key", os.environ["API_KEY"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(60):
    x = torch.randn(16, 1)
    loss = (model(x) - 3 * x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    train.report({"loss": loss})
while not os.path.exists("go"):
    time.sleep(0.05)
if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), "/mnt/model.pt")
dist.destroy_process_group()
