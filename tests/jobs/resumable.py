"""A loop with all that makes a resume hard. It prints the samples of each step, and saves its weights."""

import argparse
import os
import random
import signal
import time

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from phalanx import train


class Noisy(Dataset):
    def __len__(self):
        return 203

    def __getitem__(self, index):
        with open(f"reads-{os.environ.get('PHALANX_ATTEMPT')}", "a") as reads:
            reads.write(f"{index}\n")
        noise = torch.rand(8) + random.random() + numpy.random.rand()
        return index, torch.sin(index * torch.arange(8.0)) + noise / 10, index % 3


def build(smooth):
    rough = [] if smooth else [nn.BatchNorm1d(700), nn.Dropout(0.3)]
    return nn.Sequential(nn.Linear(8, 700), *rough, nn.Tanh(), nn.Linear(700, 1500), nn.Tanh(), nn.Linear(1500, 3))


def dawdle():
    handler = signal.getsignal(signal.SIGTERM)
    told = []
    signal.signal(signal.SIGTERM, lambda *details: told.append(handler(*details)))
    print("dawdling")
    while not told:
        time.sleep(0.02)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", default="", help="one for each attempt, as in kill@7,term@9")
    parser.add_argument("--smooth", action="store_true", help="no dropout or batch norm")
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--path")
    parser.add_argument("--pause-at", type=int, help="in attempt 1, dawdle at this step until told to stop")
    args = parser.parse_args()
    context, attempt = train.get_context(), int(os.environ.get("PHALANX_ATTEMPT", 1))
    fault = [*args.faults.split(","), *[""] * attempt][attempt - 1]
    rank = context.get_world_rank()

    torch.manual_seed(0)
    model = train.prepare_model(build(args.smooth), parallel_strategy=args.strategy)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(Noisy(), shuffle=True, num_workers=args.workers)
    loader = train.prepare_data_loader(loader, global_batch_size=32)
    saver = train.Checkpointer(
        model=model, optimizer=optimizer, schedule=schedule, loader=loader, every_steps=5, path=args.path
    )
    for epoch in saver.epochs(3):
        torch.rand(1)
        for ids, x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print("step", saver.steps, "saw", *ids.tolist())
            train.report({"loss": loss})
            if fault.endswith(f"@{saver.steps + 1}") and rank == context.get_world_size() - 1:
                saver.wait()
                os.kill(os.getpid(), signal.SIGKILL if fault.startswith("kill") else signal.SIGTERM)
            if attempt == 1 and saver.steps + 1 == args.pause_at:
                saver.wait()
                dawdle()
            saver.step()
        schedule.step()
        train.report({"epoch": epoch, "last_loss": loss.item()})
    train.save_weights(model, "weights.pt")
