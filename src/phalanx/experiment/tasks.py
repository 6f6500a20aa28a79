"""What to run: a script, or a Python function."""

import inspect
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from phalanx.agent.command import IN_SHELL, is_python
from phalanx.errors import PhalanxError
from phalanx.experiment import grids
from phalanx.job import commands
from phalanx.record.files import Json


@dataclass
class Script:
    """`path` is a whole command line, a file, or with `m` a module. Or give the text itself as `inline`.

    `entrypoint` is by default Python for a .py file or a module, and otherwise bash.
    """

    path: str | os.PathLike[str] = ""
    inline: str = ""
    args: Sequence[object] = ()
    env: Mapping[str, object] = field(default_factory=dict)
    entrypoint: str | None = None
    m: bool = False
    _: KW_ONLY
    _point: Json = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.inline.strip()):
            raise PhalanxError('A Script takes either a path, as in Script("python train.py"), or inline="...".')

    @property
    def name(self) -> str:
        return "inline" if self.inline else commands.default_name(self._words())

    def at(self, point: Json) -> "Script":
        return replace(self, _point=point)

    def keys(self) -> Json:
        values = {"command": self._words(), "env": {name: str(value) for name, value in self.env.items()}}
        return grids.fill_in(values, self._point)

    def _words(self) -> list[str]:
        path, entrypoint = os.fspath(self.path), shlex.split(self.entrypoint or "")
        arguments = shlex.split(self.args) if isinstance(self.args, str) else list(map(str, self.args))
        if self.inline:
            text = inspect.cleandoc("\n" + self.inline) if "\t" not in self.inline else self.inline
            if entrypoint in ([], ["bash"]):
                return [*IN_SHELL, commands.strict(text), *(["inline", *arguments] if arguments else [])]
            return [*entrypoint, "-c", text, *([] if is_python(entrypoint) else ["inline"]), *arguments]
        if self.m:
            return [*(entrypoint or ["python"]), "-m", path, *arguments]
        is_file = os.path.isfile(path) or not re.search(r"\s", path)
        if is_file and (entrypoint or path.endswith((".py", ".sh"))):
            return [*(entrypoint or ["python" if path.endswith(".py") else "bash"]), path, *arguments]
        line = shlex.quote(os.path.join(".", path)) if os.path.isfile(path) else path.strip()
        prefix = [] if entrypoint == ["bash"] or line.split()[0] in entrypoint else entrypoint
        return commands.to_arguments(" ".join([*map(shlex.quote, prefix), line, *map(shlex.quote, arguments)]))


class Partial:
    """A function with its arguments, to be called on every rank. Arguments can be read and set as attributes."""

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(fn):
            raise PhalanxError(f"Partial takes a function, not a {type(fn).__name__}: write Partial(fit, lr=0.1).")
        vars(self).update(_function=fn, _arguments=args, _keywords=kwargs)
        self._bind(inspect.Signature.bind_partial)

    _function: Callable[..., Any]
    _arguments: tuple[Any, ...]
    _keywords: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_keywords", {}):
            return self._keywords[name]
        raise AttributeError(f"This Partial has no argument {name}.")

    def __setattr__(self, name: str, value: Any) -> None:
        self._keywords[name] = value

    def __repr__(self) -> str:
        given = [*map(repr, self._arguments), *(f"{name}={value!r}" for name, value in self._keywords.items())]
        return f"Partial({', '.join([function_name(self), *given])})"

    def _bind(self, how: Callable[..., object]) -> None:
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # Some built-ins have none.
            return
        try:
            how(signature, *self._arguments, **self._keywords)
        except TypeError as error:
            raise PhalanxError(f"{function_name(self)} cannot be called with these arguments: {error}.") from None


def function_name(task: Partial) -> str:
    return str(getattr(task._function, "__name__", type(task._function).__name__))


def parts(task: Partial) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Not methods, whose names could be those of the function's arguments."""
    task._bind(inspect.Signature.bind)
    return task._function, task._arguments, task._keywords


def at_point(task: "Script | Partial", point: Json) -> "Script | Partial":
    if isinstance(task, Script):
        return task.at(point)
    return Partial(task._function, *task._arguments, **task._keywords | point)
