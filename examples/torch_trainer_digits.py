"""Ray Train's workflow without Ray, on scikit-learn's handwritten digits. See docs/recipes/ray-train.md.

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
import tempfile
from pathlib import Path

import pyarrow.parquet
import torch
from crash import crash_once
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import phalanx as px
from phalanx import train


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@torch.no_grad()
def evaluate(model, loader):
    """Each rank scores its part of the loader, and the counts are added up."""
    counts = torch.zeros(2, device=train.get_device())
    for x, y in loader:
        counts[0] += (model(x).argmax(1) == y).sum()
        counts[1] += len(y)
    torch.distributed.all_reduce(counts)
    return (counts[0] / counts[1]).item()


def loop(config):
    torch.manual_seed(0)
    model = train.prepare_model(make_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    rows = train.get_dataset_shard("digits")
    held_out = train.prepare_data_loader(DataLoader(config["held_out"], batch_size=90), pad=False)
    is_first = train.get_context().get_world_rank() == 0

    done = step = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"), map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done, step = state["epoch"], state["step"]
        if is_first:
            print(f"resuming after epoch {done}")

    for epoch in range(done + 1, config["epochs"] + 1):
        for batch in rows.iter_torch_batches(batch_size=32):
            step += 1
            crash_once(step, config["crash_at"])
            loss = nn.functional.cross_entropy(model(batch["pixels"]), batch["digit"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        metrics = {"epoch": epoch, "loss": loss.item(), "accuracy": evaluate(model, held_out)}
        if is_first:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch, "step": step}
            with tempfile.TemporaryDirectory() as folder:
                torch.save(state, Path(folder, "state.pt"))
                train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--crash-at", type=int, metavar="STEP")
    options = parser.parse_args()

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_set, held_out = random_split(TensorDataset(images.float() / 16, labels), [1437, 360])
    pixels, digits = train_set[:]
    Path("data").mkdir(exist_ok=True)
    table = pyarrow.table({"pixels": list(pixels.numpy()), "digit": digits.numpy()})
    pyarrow.parquet.write_table(table, "data/digits.parquet")

    trainer = px.TorchTrainer(
        loop,
        train_loop_config={"lr": 0.01, "epochs": 5, "held_out": held_out, "crash_at": options.crash_at},
        datasets={"digits": px.data.read_parquet("data/digits.parquet")},
        run_config=px.RunConfig(failure_config=px.FailureConfig(max_failures=1)),
        scaling_config=px.ScalingConfig(num_workers=2),
    )
    result = trainer.fit()
    print(f"last report: epoch {result.metrics['epoch']}, accuracy {result.metrics['accuracy']:.1%}")

    model = make_model()
    with result.checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(Path(folder, "state.pt"), map_location="cpu")["model"])
    x, y = held_out[:]
    print(f"last checkpoint: accuracy {(model(x).argmax(1) == y).float().mean():.1%}")


if __name__ == "__main__":
    main()
