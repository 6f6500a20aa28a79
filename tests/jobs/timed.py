"""`timed.py SIGN`: start up slowly, take steps that SIGN shows, print when, and hang."""

import os
import sys
import time

import torch
import torch.distributed as dist

from phalanx import train

sign = sys.argv[1]
dist.init_process_group("gloo")
if sign != "collective":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
if os.environ["PHALANX_ATTEMPT"] in sys.argv[2:]:
    sys.exit(3)
graphs = []
if sign == "collective":
    step = dist.barrier
elif sign == "report":
    step = lambda: train.report({})  # noqa: E731
elif sign == "checkpointer":
    step = train.Checkpointer(model=model, every_steps=1).step
else:
    step = torch.optim.SGD(model.parameters(), lr=0.1).step
    if sign == "compiled":
        step = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
time.sleep(1.2)
times = []
for _ in range(8):
    before = time.time()
    step()
    times.append((before, time.time()))
    time.sleep(0.1)
assert len(graphs) == (sign == "compiled"), "timing a step must not split its graph, or compile it again"
print("stepped", *times[0], *times[-1])
time.sleep(600)
