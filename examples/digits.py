"""The demo: scikit-learn's handwritten digits, which need no download. With --kill, a rank dies on the way.

    phalanx run --nodes 2 --procs-per-node 2 --max-restarts 1 digits.py --kill

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import os
import signal
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from phalanx import train

context = train.get_context()
is_first, is_last = (context.get_world_rank() == rank for rank in (0, context.get_world_size() - 1))
is_doomed = is_last and "--kill" in sys.argv and os.environ.get("PHALANX_ATTEMPT") == "1"

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
train_set, held_out = random_split(TensorDataset(images.float() / 16, labels), [1437, 360])
loader = train.prepare_data_loader(DataLoader(train_set, shuffle=True), global_batch_size=64)
model = train.prepare_model(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
saver = train.Checkpointer(model=model, optimizer=optimizer, loader=loader, every_steps=50)

for epoch in saver.epochs(20):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        train.report({"loss": loss})
        if is_doomed and saver.steps == 280:
            print("kill -9, at step 280")
            os.kill(os.getpid(), signal.SIGKILL)
        saver.step()
    if is_first and epoch % 4 == 3:
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

if is_first:
    x, y = (part.to(train.get_device()) for part in held_out[:])
    with torch.no_grad():
        print(f"held-out accuracy {(model(x).argmax(1) == y).float().mean():.1%}")
train.save_weights(model, "model.pt")
