"""8,000 steps, any of which would show in the weights if it were lost or made twice. Slow while `linger` exists."""

import os
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

from phalanx import train

torch.manual_seed(0)
rows = TensorDataset(torch.randn(1600, 8), torch.randn(1600, 1))
model = train.prepare_model(torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = train.prepare_data_loader(DataLoader(rows, shuffle=True), global_batch_size=16)
saver = train.Checkpointer(model=model, optimizer=optimizer, loader=loader, every_steps=13)
for _ in saver.epochs(80):
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("step", saver.steps)
        train.report({"loss": loss})
        saver.step()
        time.sleep(0.25 * os.path.exists("linger"))
train.save_weights(model, "weights.pt")
