"""The GPUs that the script is told of, and their mapping to the CPU."""

import functools
import numbers
import os
import sys
from pathlib import Path
from typing import Any

import torch

from phalanx.record.folder import RunFolder
from phalanx.record.words import counted


def _gpus_asked_for() -> int | None:
    """The job itself has no GPUs, so only its spec tells."""
    spec = RunFolder(Path(os.environ["PHALANX_RUN_DIR"])).launches()[-1].request()["spec"]
    return spec.get("gpus_per_node") or None


_ASKED_FOR = _gpus_asked_for() if "PHALANX_RUN_DIR" in os.environ else None
COUNT = _ASKED_FOR or int(os.environ.get("NPROC_PER_NODE", 1))


def on_cpu(device: Any) -> Any:
    """Turn a GPU into the CPU. All else is left as it is, so that torch refuses what it would refuse with GPUs."""
    if not _is_gpu(device):
        return device
    index_of(device)
    return torch.device("cpu")


def type_on_cpu(device_type: Any) -> Any:
    return "cpu" if isinstance(device_type, str) and _is_gpu(device_type) else device_type


def index_of(device: Any) -> int | None:
    """Return the number of a GPU, after checking that the node would have it."""
    index: int | None = torch.device(device).index if isinstance(device, str) else getattr(device, "index", device)
    if index is not None and index >= COUNT:
        problem = f"cuda:{index} is used on a node with {counted(COUNT, 'GPU')}"
        if _ASKED_FOR:
            raise RuntimeError(f"CUDA error: invalid device ordinal: {problem}")
        _warn_once(f"{problem}, one for each rank. With real GPUs that fails: choose the GPU by LOCAL_RANK")
    return index


def _is_gpu(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return isinstance(device, numbers.Integral) and not isinstance(device, bool)


@functools.cache
def _warn_once(text: str) -> None:
    print(f"phalanx: warning: {text}", file=sys.stderr)
