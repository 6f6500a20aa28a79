"""What phalanx.train costs the training loop: a report, and a checkpoint of 1 GiB."""

import json
import os
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from measure import compare

from phalanx import train

CALLS = 20_000
warnings.filterwarnings("ignore", "Detected an existing checkpoint")


def microseconds_each(call):
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6


def stall(save, then=lambda result: None):
    """How long `save` blocks. `then` waits for what it left to the background, off the clock."""
    began = time.perf_counter()
    result = save()
    blocked = time.perf_counter() - began
    then(result)
    return blocked


def reports():
    loss = torch.rand((), requires_grad=True) * 2
    with open("log", "w", buffering=1) as log:
        measures = {
            "report, a float": lambda: train.report({"loss": 0.25}),
            "report, a tensor": lambda: train.report({"loss": loss}),
            "a JSON line by hand": lambda: print(json.dumps({"time": time.time(), "loss": loss.item()}), file=log),
        }
        timed = {name: lambda call=call: microseconds_each(call) for name, call in measures.items()}
        compare("One report", "us", timed, rounds=9, baseline="a JSON line by hand")


def checkpoints():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(64)))
    weights = model.state_dict()
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    saver = train.Checkpointer(model=model, keep_last=1)
    measures = {
        "a memory copy": lambda: stall(lambda: [copies[name].copy_(tensor) for name, tensor in weights.items()]),
        "Checkpointer": lambda: stall(saver.save, lambda _: saver.wait()),
        "dcp.async_save": lambda: stall(lambda: dcp.async_save(weights, checkpoint_id="dcp"), lambda f: f.result()),
        "torch.save": lambda: stall(lambda: torch.save(weights, "plain.pt"), lambda _: os.sync()),
    }
    compare("Loop blocked by the first save of 1 GiB", "s", measures, rounds=1, baseline="a memory copy")
    compare("Loop blocked by each later save", "s", measures, rounds=7, baseline="a memory copy")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    reports()
    checkpoints()
