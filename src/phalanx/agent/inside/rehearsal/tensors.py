"""Tensors, generators and loaded checkpoints stay on the CPU, whichever GPU is named."""

import warnings
from typing import Any

import torch
from torch.utils import _device

from phalanx.agent.inside.rehearsal import patches
from phalanx.agent.inside.rehearsal.devices import on_cpu
from phalanx.agent.inside.rehearsal.patches import Function

_OTHER_FACTORIES = ("normal", "from_file", "from_dlpack", "as_nested_tensor")
_TYPES = ("Bool", "Byte", "Char", "Short", "Int", "Long", "BFloat16", "Half", "Float", "Double")
_Generator: Any = torch.Generator


def patch() -> None:
    # torch caches this set, which must hold the originals for `with torch.device(...)` to work.
    known = {factory.__name__.removeprefix("fft_") for factory in _device._device_constructors()}
    for module in (torch, torch.fft, torch.nested):
        for name in [name for name in vars(module) if name in (*known, *_OTHER_FACTORIES) or name.endswith("_like")]:
            patches.wrap(module, name, _with_device_keyword)
    for name in [name for name in dir(torch.Tensor) if name.partition("_")[0] == "new"]:
        patches.wrap(torch.Tensor, name, _with_device_keyword)
    patches.wrap(torch.Tensor, "to", _with_device_first)
    patches.wrap(torch._C._nn, "_parse_to", _with_device_first)
    patches.convert_arguments(_device.DeviceContext, "__init__", device=on_cpu)
    for kind in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        patches.replace(kind, "cuda", _stay)
        patches.replace(kind, "pin_memory", lambda self, device=None: self)
    patches.replace(torch.Tensor, "record_stream", patches.returning(None))
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")

    for name in _TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    patches.wrap(torch.Tensor, "type", _with_type_name)
    patches.wrap(torch, "set_default_tensor_type", _with_type_name)

    vars(torch)["Generator"] = Generator
    patches.convert_arguments(torch.jit, "load", map_location=lambda device: on_cpu(device or "cpu"))
    torch.serialization.register_package(0, patches.returning(None), _restore)


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """torch's class cannot be changed, so this one takes its name and makes its instances."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator(on_cpu(device))


def _with_device_keyword(original: Function) -> Function:
    def on_the_cpu(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return original(*args, **kwargs)

    return on_the_cpu


def _with_device_first(original: Function) -> Function:
    """Beside the device, the first two arguments can only be the tensor, another tensor or a dtype."""
    call = _with_device_keyword(original)
    return lambda *args, **kwargs: call(*map(on_cpu, args[:2]), *args[2:], **kwargs)


def _with_type_name(original: Function) -> Function:
    def of_the_cpu(argument: object) -> object:
        return argument.replace("torch.cuda.", "torch.") if isinstance(argument, str) else argument

    return lambda *args, **kwargs: original(*map(of_the_cpu, args), **kwargs)


def _stay(self: Any, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
    on_cpu(device)
    return self.to("cpu", **layout) if isinstance(self, torch.Tensor) else self


def _restore(storage: Any, location: str) -> Any:
    """A checkpoint may come from a node with any number of GPUs, so the number is not checked."""
    return storage if location.startswith("cuda") else None
