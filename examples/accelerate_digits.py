"""An Accelerate loop that saves and loads its own state, on scikit-learn's digits. See docs/recipes/accelerate.md.

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from crash import crash_once
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--crash-at", type=int, metavar="STEP")
options = parser.parse_args()

# With this sampler an epoch's order depends only on the epoch's number, so a restart does not change it.
data_order = DataLoaderConfiguration(use_seedable_sampler=True)
accelerator = Accelerator(dataloader_config=data_order, log_with="tensorboard", project_dir="logs")
accelerator.init_trackers("digits")
set_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
train_set, held_out = random_split(TensorDataset(images.float() / 16, labels), [1437, 360])
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(train_set, 32, shuffle=True))

done = max((int(mark.parent.name) for mark in Path("checkpoints").glob("*/complete")), default=0)
if done:
    accelerator.load_state(f"checkpoints/{done}")
    accelerator.print(f"resuming after epoch {done}")

for epoch in range(done, options.epochs):
    loader.set_epoch(epoch)
    for step, (x, y) in enumerate(loader, start=epoch * len(loader) + 1):
        crash_once(step, options.crash_at)
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.log({"loss": loss.item()}, step=step)
    accelerator.save_state(f"checkpoints/{epoch + 1}")
    # A kill during save_state leaves half a checkpoint, so mark the folder only when every rank has written its part.
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        Path(f"checkpoints/{epoch + 1}/complete").touch()
    accelerator.print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

x, y = (part.to(accelerator.device) for part in held_out[:])
with torch.no_grad():
    accuracy = (model(x).argmax(1) == y).float().mean()
accelerator.print(f"world size {accelerator.num_processes}: held-out accuracy {accuracy:.1%}")
accelerator.end_training()
