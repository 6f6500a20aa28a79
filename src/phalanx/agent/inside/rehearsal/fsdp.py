"""The first FSDP. `fully_shard` needs nothing here, since it takes its device from a mesh."""

import contextlib

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils

from phalanx.agent.inside.rehearsal import devices, patches


def patch() -> None:
    # It accepts the CPU only where that is named.
    patches.convert_arguments(
        FullyShardedDataParallel, "__init__", device_id=lambda device: devices.on_cpu(device) or torch.device("cpu")
    )
    patches.replace(_init_utils, "_check_module_states_for_sync_module_states", patches.returning(None))
    # Offloading frees the parameters once it has copied them to the CPU, which here makes no copy.
    patches.replace(_init_utils.FlatParamHandle, "to_cpu", lambda self: contextlib.nullcontext())
