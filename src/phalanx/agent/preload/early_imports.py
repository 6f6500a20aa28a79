"""Imports that the fork server makes ahead of the script, just before it pauses."""

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec, resolve_name
from types import FrameType, ModuleType
from typing import Any

from phalanx.agent.preload import effects
from phalanx.agent.preload.import_analysis import Import, Source, variables_set_in

_READ_NATIVELY = re.compile(
    r"(OMP|GOMP|MKL|OPENBLAS|ATEN|DNNL|ONEDNN|NPY|C10|GLOG)_|TORCH_(CPP|SHOW_CPP)|KMP_(?!DUPLICATE_LIB|INIT_AT_FORK)"
)


def still_to_import(frames: Sequence[FrameType]) -> list[str]:
    """Name the modules that the opening has yet to load. `frames` are the job's running modules, innermost first."""
    return list(dict.fromkeys(each.module for each in _rest_of_opening(frames) if each and _is_pending(each)))


def ahead(frames: Sequence[FrameType]) -> Iterator[Import]:
    """Yield the opening's next imports of libraries, as far as nothing between could change them."""
    for wanted in _rest_of_opening(frames):
        if wanted is None or (_is_pending(wanted) and not effects.is_library(_location(wanted.package) or "")):
            break
        if _is_pending(wanted):
            yield wanted
    is_script = len(frames) == 1 and effects.package_of(frames[0]) == "__main__"
    if is_script and Source(frames[0].f_code.co_filename).imports_torch_next(frames[0].f_lineno):
        yield Import("torch")


def extras(main: FrameType | None, own_files: Collection[str], preload: Sequence[str]) -> Iterator[Import]:
    """Yield what the script will import after its opening. Each is judged once those before it are imported."""
    source = Source(main.f_code.co_filename if main else "")
    yield from map(Import, preload)
    for name, value in list(main.f_globals.items() if main else ()):
        # Transformers and Diffusers import a class when it is first named.
        if type(value).__name__ == "_LazyModule" and issubclass(type(value), ModuleType):
            yield Import(value.__name__, source.attributes_of(name))
    if hasattr(sys.modules.get("torch"), "compile") and variables_set_in(own_files)[1] <= os.environ.keys():
        # Building an optimizer imports the compiler, which takes as long again as torch itself.
        yield Import("torch._dynamo")


def set_too_late(
    own_files: Collection[str], written: Counter[str], read: Collection[str], loaded_torch: bool
) -> set[str]:
    """Find the variables that an early import has read, and that the job's code seems to set afterwards."""
    names = variables_set_in(own_files)[0] - written
    return {name for name in names if name in read or (loaded_torch and _READ_NATIVELY.match(name))}


def warn_of_late_settings(read_by: Mapping[str, str]) -> None:
    """In a rank, say so if the job's code sets a variable after all that an early import has read."""
    environ: Any = type(os.environ)
    set_variable = environ.__setitem__

    def warn_and_set(self: Any, name: str, value: str) -> None:
        if name in read_by and value != self.get(name):
            caller: Any = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__") in ("os", "collections.abc"):
                caller = caller.f_back
            if not effects.is_library(caller.f_code.co_filename):
                print(
                    f"phalanx: warning: {name} is set after {read_by[name]} was preloaded and read it. "
                    "Set it above the script's imports, or run with --no-preload",
                    file=sys.stderr,
                )
        set_variable(self, name, value)

    if read_by:
        environ.__setitem__ = warn_and_set


def _rest_of_opening(frames: Sequence[FrameType]) -> Iterator[Import | None]:
    for frame in frames:
        is_main = effects.package_of(frame) == "__main__"
        for each in Source(frame.f_code.co_filename).rest_of_opening(frame.f_lineno, is_main):
            try:
                yield each and each._replace(module=resolve_name(each.module, frame.f_globals.get("__package__")))
            except ImportError:
                yield None


def _is_pending(wanted: Import) -> bool:
    if wanted.package in sys.stdlib_module_names or not _location(wanted.package):
        return False
    if (module := sys.modules.get(wanted.module)) is None:
        return True
    missing = [name for name in wanted.names if name != "*" and name not in vars(module)]
    return "__path__" in vars(module) and any(f"{wanted.module}.{name}" not in sys.modules for name in missing)


def _location(package: str) -> str | None:
    with contextlib.suppress(ImportError, ValueError):
        if spec := find_spec(package):
            return spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return None
