"""Watches calls of `sys.exit` and its like, since Python shows no hook the exception that a handler turns into one."""

import builtins
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

Report = Callable[[object, Exception | None], None]
"""Is given an exit's code, and the exception that led to it."""

_ONLY_AN_EXIT = ("Exit", "Abort")
"""click and Typer raise these in order to exit."""


def watch(report: Report) -> None:
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit"), (os, "_exit")):
        if hasattr(module, name) and not isinstance(getattr(module, name), _WatchedExit):
            setattr(module, name, _WatchedExit(module.__name__, name, getattr(module, name), report))


class _WatchedExit:
    """Like the original, and unlike a function, this does not become a method when a class holds it."""

    def __init__(self, module: str, name: str, original: Callable[..., Any], report: Report) -> None:
        self.__module__, self.__name__, self._original, self._report = module, name, original, report

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *args: object, **kwargs: object) -> Any:
        code = next(iter([*args, *kwargs.values()]), None)
        self._report(code, None if code is None else _cause_of_exit(sys._getframe().f_back))
        return self._original(*args, **kwargs)


def _cause_of_exit(caller: FrameType | None) -> Exception | None:
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or caller is None:
        return None
    # A handler may also go on to the whole training, as `except ImportError: main()` does.
    is_in_handler = caller is error.__traceback__.tb_frame
    if not is_in_handler and not any(value is error for value in caller.f_locals.values()):
        return None
    while error is not None and (isinstance(error, SystemExit) or type(error).__name__ in _ONLY_AN_EXIT):
        error = error.__context__
    return error if isinstance(error, Exception) else None
