"""Autocast and loss scaling move to the CPU. Options that choose a GPU's kernels get the plain ones."""

import inspect
from typing import Any

import torch

from phalanx import torch_versions
from phalanx.agent.inside.rehearsal import patches
from phalanx.agent.inside.rehearsal.devices import type_on_cpu
from phalanx.agent.inside.rehearsal.patches import Function, returning

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_HALVES = {torch.float16, torch.bfloat16}


def patch() -> None:
    patches.wrap(torch.autocast, "__init__", _autocast_on_cpu)
    patches.replace_for_script(torch, "is_autocast_enabled", lambda device_type="cuda": _autocast_state(device_type)[0])
    patches.replace_for_script(torch, "get_autocast_dtype", lambda device_type: _autocast_state(device_type)[1])
    patches.replace_for_script(torch, "get_autocast_gpu_dtype", lambda: _autocast_state("cuda")[1])
    for name in ("custom_fwd", "custom_bwd"):
        patches.convert_arguments(torch.amp, name, device_type=type_on_cpu)
    if scaler := getattr(torch.amp, "GradScaler", None):
        patches.convert_arguments(scaler, "__init__", device=type_on_cpu)

    for optimizer in vars(torch.optim).values():
        if inspect.isclass(optimizer) and {"fused", "capturable"} & inspect.signature(optimizer).parameters.keys():
            patches.convert_arguments(optimizer, "__init__", fused=returning(None), capturable=returning(False))
    for name in CONVOLUTIONS:
        patches.wrap(torch.nn.functional, name, _computed_in_float32)
    patches.wrap(torch._VF, "lstm", _without_onednn)
    # The CPU's other attention kernel takes no dropout.
    patches.wrap(torch._C, "_set_sdp_use_math", lambda original: lambda enabled: original(True))


def _autocast_on_cpu(original: Function) -> Function:
    def init(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if type_on_cpu(device_type) != device_type:
            device_type, dtype = "cpu", dtype or torch.float16
            if dtype is torch.float16 and not torch_versions.autocasts_to_float16_on_cpus(torch.__version__):
                dtype = torch.bfloat16
        original(self, device_type, dtype, *args, **kwargs)

    return init


def _computed_in_float32(original: Function) -> Function:
    """On most CPUs, a convolution in half precision takes a hundred times as long. Its result keeps that dtype."""

    def convolve(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_autocast, autocast_dtype = torch_versions.autocast_state("cpu")
        given = {getattr(each, "dtype", None) for each in (input, weight, bias) if each is not None}
        if is_autocast and given <= {torch.float32, *_HALVES}:
            dtype = autocast_dtype
        elif len(given) == 1 and given <= _HALVES:
            dtype = input.dtype
        else:
            return original(input, weight, bias, *args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.float()
            return original(input.float(), weight.float(), bias, *args, **kwargs).to(dtype)

    return convolve


def _without_onednn(original: Function) -> Function:
    """Under autocast, oneDNN's LSTM fails on a CPU that lacks half precision."""

    def run(*args: Any, **kwargs: Any) -> Any:
        before = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return original(*args, **kwargs)
        finally:
            torch._C._set_mkldnn_enabled(before)

    return run


def _autocast_state(device_type: str) -> tuple[bool, torch.dtype]:
    return torch_versions.autocast_state(type_on_cpu(device_type))
