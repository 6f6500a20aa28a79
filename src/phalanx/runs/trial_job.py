"""The job that `phalanx target check` runs."""

import importlib.util
import os
import platform
import sys


def main() -> None:
    print(f"{platform.node()}: Python {platform.python_version()} at {sys.executable}")
    if importlib.util.find_spec("torch") is None:
        print("torch is not installed there, so no collective was tried; see --environment and --modules")
        return
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES"):
        sys.exit(f"The job was given GPUs, but torch {torch.__version__} can use none. Check the driver and the build.")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    if total.item() != dist.get_world_size():
        sys.exit(f"A sum of ones over {dist.get_world_size()} ranks gave {total.item()}")
    print(f"torch {torch.__version__}: all_reduce over {dist.get_world_size()} ranks works with {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
