"""The first FSDP. `fully_shard` needs nothing here, since it takes its device from a mesh."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from phalanx.agent.inside.rehearsal import devices, patches


def patch() -> None:
    # It accepts the CPU only where that is named.
    patches.convert_arguments(
        FullyShardedDataParallel, "__init__", device_id=lambda device: devices.on_cpu(device) or torch.device("cpu")
    )
