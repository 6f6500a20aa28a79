"""Steps of 50 ms, as if on a GPU: `saving.py FOLDER SECONDS_BETWEEN_SAVES`. Ranks note their steps in FOLDER."""

import os
import sys
import time
from pathlib import Path

import torch

from phalanx import train

folder, rank = Path(sys.argv[1]), train.get_context().get_world_rank()
model = train.prepare_model(torch.nn.Linear(512, 512))
optimizer = torch.optim.Adam(model.parameters())
saver = train.Checkpointer(model=model, optimizer=optimizer, every_seconds=float(sys.argv[2]), path=folder / "saved")
first = saver.steps
while True:
    optimizer.zero_grad()
    model(torch.ones(32, 512)).mean().backward()
    time.sleep(0.05)
    optimizer.step()
    if saver.steps == first:
        (folder / f"first-{rank}-{os.getpid()}-{time.time()}").touch()
    saver.step()
    if rank == 0:
        with (folder / "steps").open("a") as steps:
            print(time.time(), saver.steps, file=steps)
