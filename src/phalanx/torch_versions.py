"""All that differs between torch's releases. Agents import this too, so torch is imported only inside functions.

Features are detected where that is possible, because a build such as NGC's 2.4.0a0 lies between two releases.
"""

import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor import DTensor

_OLDEST = "2.1"
_OLDEST_FOR_TRAIN = "2.3"
_FSDP_RUNS_ON_CPUS_SINCE = "2.7"
_RECORDED_COLLECTIVES = "2000"


def release(version: str) -> tuple[int, ...]:
    """Parse a version: "2.4.0a0+07cecf4" gives (2, 4)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def too_old_to_launch(version: str) -> str | None:
    if release(version) >= release(_OLDEST):
        return None
    return (
        f"torch {version} is older than {_OLDEST}, the oldest that Phalanx supports, so ranks start cold and "
        "a hang may be told without its rank; upgrade torch"
    )


def too_old_for_train(version: str) -> str | None:
    if release(version) >= release(_OLDEST_FOR_TRAIN):
        return None
    return f"phalanx.train needs torch {_OLDEST_FOR_TRAIN} or later, and this is {version}; upgrade torch."


def too_old_for_fsdp(version: str, device_type: str) -> str | None:
    if device_type != "cpu" or release(version) >= release(_FSDP_RUNS_ON_CPUS_SINCE):
        return None
    return (
        f"FSDP runs without a GPU only from torch {_FSDP_RUNS_ON_CPUS_SINCE}, and this is {version}; "
        'upgrade torch, or use parallel_strategy="ddp".'
    )


def fsdp_sums_gradients(options: Mapping[str, Any]) -> bool:
    """Whether `fully_shard` with these options asks gloo for a mean and gets a sum, as on 2.7. All ranks call it."""
    import torch

    mesh, policy = options["mesh"], options.get("mp_policy")
    # In float16, FSDP asks for the sum and divides by itself.
    is_half = policy is not None and (policy.reduce_dtype or policy.param_dtype) is torch.float16
    if release(torch.__version__) >= (2, 10) or mesh.device_type != "cpu" or mesh.ndim > 1 or is_half:
        return False
    mean, average = torch.zeros(1), torch.distributed.ReduceOp.AVG
    torch.distributed.reduce_scatter_tensor(mean, torch.ones(mesh.size()), average, mesh.get_group())
    return bool(mean > 1)


def serve_store(host: str, port: int, listening_fd: int) -> object:
    """Start a TCPStore on a socket that is already listening. It serves until it is garbage collected."""
    import torch

    options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listening_fd}
    if release(torch.__version__) < (2, 8):  # Its libuv store cannot take over a socket.
        options["use_libuv"] = False
    return torch.distributed.TCPStore(host, port, **options)


def count_collectives(group: Any) -> int:
    """Count the collectives that this rank has begun in a process group. Raises if a backend does not count."""
    # Up to 2.7, a group with a mixed or unnamed backend cannot be asked itself. Later it answers for one backend only.
    backends = {id(backend): backend for backend in map(group._get_backend, group._device_types)}
    return sum(backend._get_sequence_number_for_group() for backend in backends.values())


def compile_check() -> Callable[[], bool] | None:
    """Give the function that tells whether `torch.compile` is tracing its caller.

    Before 2.3 there is none, and compiling anything may take the step hooks off torch's optimizers.
    """
    return getattr(sys.modules.get("torch.compiler"), "is_compiling", None)


def let_gloo_threads_finish() -> None:
    """Call before a process group is destroyed, or Python ends.

    Just after a collective, gloo's threads need the interpreter lock to free its tensors. Older releases deadlock if
    the group is destroyed then, and all abort if Python ends then.
    """
    time.sleep(0.03)


def flight_recorder_variables(version: str, env: Mapping[str, str], dump_prefix: str) -> dict[str, str]:
    """Make the variables that turn NCCL's flight recorder on and say where it dumps, unless `env` has them."""
    # Before 2.7 it dumps only if asked to, and that can hold a failed rank back for ten minutes.
    if release(version) < (2, 7):
        return {}
    # 2.8 renamed them, and warns of the old names.
    wanted = {
        ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"): _RECORDED_COLLECTIVES,
        ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_FR_DUMP_TEMP_FILE"): dump_prefix,
    }
    if release(version) >= (2, 13):  # The recorder is on by default.
        wanted = {names: value for names, value in wanted.items() if value == dump_prefix}
    return {
        new if release(version) >= (2, 8) else old: value
        for (old, new), value in wanted.items()
        if old not in env and new not in env
    }


def dump_gloo_flight_recorder() -> bytes:
    """The dump is empty before 2.8. NCCL's recorder is not asked, since that blocks when a GPU is stuck."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_fr_trace", None)
    return dump(includeStackTraces=False) if dump else b""


def worker_settings(loader: object) -> dict[str, Any]:
    """Read the settings of a DataLoader that say how its workers run. Only newer releases have `in_order`."""
    names = ("num_workers", "persistent_workers", "multiprocessing_context", "prefetch_factor", "pin_memory", "timeout")
    return {name: getattr(loader, name) for name in (*names, "in_order") if hasattr(loader, name)}


def dtensor_class() -> "type[DTensor]":
    try:
        from torch.distributed.tensor import DTensor
    except ImportError:  # Before 2.5.
        from torch.distributed._tensor import DTensor
    return DTensor


def with_local_tensor(sharded: "DTensor", local: "torch.Tensor") -> "DTensor":
    """Make a DTensor that is sharded alike. Unlike `DTensor.from_local`, this leaves `local` on its device."""
    make: Any = dtensor_class()
    try:
        made: DTensor = make(local, sharded._spec, requires_grad=False)
    except TypeError:  # Before 2.4.
        layout = {"shape": sharded.shape, "dtype": sharded.dtype, "stride": sharded.stride()}
        made = make(local, sharded.device_mesh, sharded.placements, requires_grad=False, **layout)
    return made


def hide_checkpoint_warnings() -> None:
    """In 2.3, torch's checkpoint writer warns about a call of its own, which no user can act on."""
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint.filesystem")


def fully_shard(module: "torch.nn.Module", **options: Any) -> None:
    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:  # Before 2.6.
        from torch.distributed._composable.fsdp import fully_shard
    fully_shard(module, **options)


def autocasts_to_float16_on_cpus(version: str) -> bool:
    return release(version) >= (2, 2)


def autocast_state(device_type: str) -> "tuple[bool, torch.dtype]":
    """Tell whether autocast is on, and to which dtype. Before 2.4 the answer is always the CPU's."""
    import torch

    if hasattr(torch, "get_autocast_dtype"):
        return torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    return torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()
