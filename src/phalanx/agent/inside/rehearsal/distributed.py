"""Process groups use gloo, and DDP and device meshes the CPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from phalanx.agent.inside.rehearsal import devices, patches
from phalanx.agent.inside.rehearsal.patches import returning


def patch() -> None:
    unbound = {"device_id": _no_device, "pg_options": returning(None)}
    patches.convert_arguments(dist, "init_process_group", backend=lambda name: _gloo(name or "nccl"), **unbound)
    patches.convert_arguments(dist, "new_group", backend=_gloo, **unbound)
    patches.replace_for_script(dist, "is_nccl_available", returning(True))
    patches.replace(torch.cuda.nccl, "version", returning((2, 20, 0)))
    patches.convert_arguments(DistributedDataParallel, "__init__", device_ids=_no_devices, output_device=_no_device)
    patches.convert_arguments(getattr(dist, "DeviceMesh", None), "__init__", device_type=devices.type_on_cpu)
    patches.convert_arguments(dist, "barrier", device_ids=_no_devices)
    for name in ("broadcast_object_list", "send_object_list", "recv_object_list"):
        patches.convert_arguments(dist, name, device=devices.on_cpu)


def _gloo(backend: str | None) -> str | None:
    return "gloo" if backend and ("nccl" in backend.lower() or "cuda" in backend) else backend


def _no_device(device: Any) -> None:
    devices.on_cpu(device)


def _no_devices(given: list[Any] | None) -> None:
    for device in given or ():
        devices.on_cpu(device)
