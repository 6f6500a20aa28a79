import os

import torch

from phalanx import train

model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
model.weight.zero_()
saver = train.Checkpointer(model=model, every_steps=4)
while saver.steps < 8:
    if saver.steps == 4 and os.environ["PHALANX_ATTEMPT"] == "1":
        saver.wait()
        raise ValueError("the first attempt ends here")
    model.weight += 1
    train.report({"weight": model.weight.item()})
    saver.step()
print("the weight is", model.weight.item())
