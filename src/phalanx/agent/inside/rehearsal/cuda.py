"""What `torch.cuda` and `torch.accelerator` tell of GPUs that are not there."""

import collections
import os
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from phalanx.agent.inside.rehearsal import devices, patches
from phalanx.agent.inside.rehearsal.patches import returning

_DO_NOTHING = (
    *("init", "ipc_collect", "set_stream", "set_sync_debug_mode", "_sleep"),
    *("empty_cache", "set_per_process_memory_fraction", "reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
)
_ZERO = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw", "clock_rate"),
)
_CPU_STATE_BYTES = torch.get_rng_state().numel()
_current = 0


def patch() -> None:
    accelerator = getattr(torch, "accelerator", None)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for module in (torch.cuda, accelerator):
        patches.replace_for_script(module, "is_available", returning(True), returning(False))
        patches.replace_for_script(module, "device_count", returning(devices.COUNT), returning(0))
        for name in _DO_NOTHING:
            patches.replace(module, name, returning(None))
        for name in _ZERO:
            patches.replace(module, name, returning(0))
        for name in ("set_device", "set_device_index", "set_device_idx"):
            patches.replace(module, name, _set_device)
        for name in ("current_device", "current_device_index", "current_device_idx"):
            patches.replace(module, name, lambda: _current)
        for name in ("mem_get_info", "get_memory_info"):
            patches.replace(module, name, returning((memory, memory)))
        patches.replace(module, "memory_stats", lambda *_, **__: collections.defaultdict(int))
    for name in ("_exchange_device", "_maybe_exchange_device"):
        patches.replace(torch.cuda, name, _exchange_device)
    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        patches.replace(torch._C, name, _exchange_device)
    patches.convert_arguments(torch.cuda.device, "__init__", device=devices.index_of)
    patches.replace_for_script(accelerator, "current_accelerator", returning(torch.device("cuda")), returning(None))
    patches.replace(torch._C, "_get_accelerator", returning(torch.device("cpu")))
    patches.replace(torch.backends.mps, "is_available", returning(False))

    # An A100's capability makes scripts choose bfloat16, as they would on most clusters.
    properties = SimpleNamespace(name="CPU (rehearsal)", major=8, minor=0, total_memory=memory, multi_processor_count=1)
    properties.uuid = "00000000-0000-0000-0000-000000000000"
    patches.replace(torch.cuda, "get_device_properties", returning(properties))
    for name in ("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"):
        patches.replace(torch.cuda, name, returning(True))
    patches.replace(torch.cuda, "is_current_stream_capturing", returning(False))
    for name in ("memory_summary", "list_gpu_processes"):
        patches.replace(torch.cuda, name, returning("A rehearsal uses no GPU."))
    for name in ("_record_memory_history", "_dump_snapshot"):
        patches.replace(torch.cuda.memory, name, returning(None))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.replace(torch.cuda.nvtx, name, returning(0))
    profiler = SimpleNamespace(cudaProfilerStart=returning(0), cudaProfilerStop=returning(0))
    patches.replace(torch.cuda, "cudart", returning(profiler))
    patches.replace(torch.cuda, "check_error", returning(None))

    patches.replace(torch.cuda, "get_rng_state", lambda device="cuda": torch.get_rng_state())
    patches.replace(torch.cuda, "get_rng_state_all", lambda: [torch.get_rng_state() for _ in range(devices.COUNT)])
    patches.replace(torch.cuda, "set_rng_state", _set_rng_state)
    patches.replace(torch.cuda, "initial_seed", torch.initial_seed)
    patches.replace(torch.cuda, "_lazy_init", _refuse)


def _set_device(device: Any) -> None:
    _exchange_device(devices.index_of(device))


def _exchange_device(index: int | None) -> int:
    """Return the GPU that was current. `with torch.cuda.device(...)` calls this on entry and on exit."""
    global _current
    before = _current
    if index is not None and index >= 0:
        _current = index
    return before


def _set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    # The state of a real GPU, from a checkpoint, means nothing to the CPU's generator.
    if new_state.numel() == _CPU_STATE_BYTES:
        torch.set_rng_state(new_state)


def _refuse() -> NoReturn:
    """torch calls this before it touches a GPU, so it is reached by whatever is not mapped."""
    raise RuntimeError("this call needs a real GPU, and a rehearsal has none")
