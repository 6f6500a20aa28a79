"""The demo: plain DistributedDataParallel on scikit-learn's handwritten digits, which need no download.

    phalanx run --nodes 2 --procs-per-node 2 --cpu digits.py

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

dist.init_process_group("gloo")
torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
train_set, held_out = random_split(TensorDataset(images.float() / 16, labels), [1437, 360])
sampler = DistributedSampler(train_set)
loader = DataLoader(train_set, batch_size=16, sampler=sampler)
model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
print(f"training on {len(sampler)} of {len(train_set)} images")

for epoch in range(1, 21):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0 and epoch % 5 == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}")

if dist.get_rank() == 0:
    x, y = held_out[:]
    print(f"held-out accuracy {(model.module(x).argmax(1) == y).float().mean():.1%}")
    torch.save(model.module.state_dict(), "model.pt")
dist.destroy_process_group()
