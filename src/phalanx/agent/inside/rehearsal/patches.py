"""Replacing torch's functions. A name that this release of torch lacks is passed over."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

Function = Callable[..., Any]

_TOLD_THE_TRUTH = ("torch", "triton", "phalanx")


def wrap(owner: object, name: str, make: Callable[[Function], Function]) -> None:
    """Replace a function by `make(original)`. That must be a new object, as dynamo allows no two names to share one."""
    if owner is None or (original := getattr(owner, name, None)) is None:
        return
    wrapper = functools.wraps(original)(make(original))
    if inspect.isbuiltin(original):
        # pickle finds a function by its name, and TorchScript by its identity.
        wrapper.__module__, wrapper.__qualname__ = getattr(owner, "__name__", ""), name
        builtins: Any = torch.jit._builtins
        if operator := builtins._find_builtin(original):
            builtins._register_builtin(wrapper, operator)
    rebind(owner, name, wrapper)


def rebind(owner: object, name: str, value: object) -> None:
    """Set an attribute, also in the modules of the same part of torch that have imported it."""
    original = getattr(owner, name)
    if isinstance(owner, ModuleType) and owner is not torch:
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(f"{owner.__name__}.") and vars(module).get(name) is original:
                setattr(module, name, value)
    setattr(owner, name, value)


def replace(owner: object, name: str, function: Function) -> None:
    wrap(owner, name, lambda original: lambda *args, **kwargs: function(*args, **kwargs))


def replace_for_script(owner: object, name: str, function: Function, otherwise: Function | None = None) -> None:
    """Replace a function for the script and its libraries. torch's own calls get `otherwise`, or the original."""

    def make(original: Function) -> Function:
        def by_caller(*args: Any, **kwargs: Any) -> Any:
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            return ((otherwise or original) if package in _TOLD_THE_TRUTH else function)(*args, **kwargs)

        return by_caller

    wrap(owner, name, make)


def convert_arguments(owner: object, name: str, **converters: Function) -> None:
    """Pass the named arguments of a Python function, and their defaults, through `converters`."""

    def make(original: Function) -> Function:
        signature = inspect.signature(original)

        def with_converted(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:
                return original(*args, **kwargs)  # Python's own error names the function.
            for key in converters.keys() & signature.parameters.keys():
                given = bound.arguments.get(key, signature.parameters[key].default)
                if (converted := converters[key](given)) is not given:
                    bound.arguments[key] = converted
            return original(*bound.args, **bound.kwargs)

        return with_converted

    wrap(owner, name, make)


def returning(value: object) -> Function:
    return lambda *args, **kwargs: value
