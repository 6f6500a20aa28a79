"""Which actions may be done once for all ranks.

A library is trusted at import, unless it leaves something behind that a fork cannot copy (see `process_state.py`).
The job's own code, and whatever that calls, is held to the lists here.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import phalanx

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_RUNTIME = os.path.dirname(os.path.dirname(phalanx.__file__)) + os.sep

CHANGES_FILES = re.compile(
    r"os\.(mkdir|remove|rename|rmdir|link|symlink|truncate|chmod|chown|utime)|shutil\..*|tempfile\..*|sqlite3\.connect"
)
"""These and the next are names of Python's audit events."""
REACHES_OUTSIDE = re.compile(
    r"socket\.(?!gethostname).*|subprocess\..*|os\.(system|exec|posix_spawn|fork.*|kill.*)|ctypes\.dl.*|mmap\..*"
)

_NOT_SHARED = {
    r"time\.(?!strptime).*|datetime\.(now|utcnow|today)": "uses the clock",
    r"_random\..*|posix\.(urandom|getrandom)|_uuid\..*": "draws a random number",
    r"posix\.getp?pid": "reads its process id",
    r"(posix|select|fcntl|_posix\w+|_multiprocessing|_asyncio|_lsprof)\..*|builtins\.(input|breakpoint)"
    r"|faulthandler\.dump_traceback_later|_signal\.(?!(get)?signal$).*|sys\.[gs]et(trace|profile)": "calls {}",
}
"""The standard library's native functions that each rank must call itself. Other packages' are all taken to be so."""
_SHARED = (
    r"posix\.(fspath|_path_\w+|getcwd|chdir|putenv|unsetenv|readlink|read|close|fstat|isatty)",
    r"posix\.(uname|cpu_count|sched_[gs]etaffinity|gete?[ug]id|get_terminal_size|sysconf|confstr|umask|is_\w+)",
    # These are judged by their audit events, which have the paths.
    r"posix\.(open|listdir|scandir|mkdir|remove|unlink|rmdir|rename|replace|symlink|link)",
    # Settings and questions.
    r"torch[\w.]*\._?(set|get|is|has|log|jit_[sg]et|(cuda|xpu|mtia)_is|mps_is_in|mps_get)[_A-Z]\w*",
    r"torch\._C\._accelerator_getAccelerator",
    # Seeds and constants.
    r"torch[\w.]*\.(manual_seed|tensor)|numpy[\w.]*\.(seed|array|asarray|arange|zeros|reshape|astype)",
    # What decorators and class definitions call.
    r"torch\._C\.(_jit_script_\w+|_jit_tree_views\.\w+|call_stack|_dispatch_(?!call)\w+)",
    r"triton\._C\.libtriton\.getenv\w*|_?pydantic_core\..*",
)
_LOOKS_AT_A_FILE = ("posix.stat", "posix.lstat", "posix.access")
_PATH_MODULES = ("genericpath", "posixpath", "pathlib", "os", "shutil", "glob", "linecache", "dotenv")


@functools.cache
def is_library(filename: str) -> bool:
    """Tell installed code from the job's own. A package in editable mode counts as the job's."""
    if (
        filename.startswith(("<", _STANDARD_LIBRARY, _RUNTIME))
        or "/site-packages/" in filename
        or "/dist-packages/" in filename
    ):
        return True
    return any(filename.startswith(root + os.sep) and _holds_packages(root) for root in map(str, sys.path))


@functools.cache
def _holds_packages(folder: str) -> bool:
    """Recognize a folder that `pip install --target` has filled."""
    with contextlib.suppress(OSError):
        return folder != os.getcwd() and any(name.endswith(".dist-info") for name in os.listdir(folder))
    return False


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def native_name(function: Any) -> str:
    """Name a function or method that is written in C, after the module that defines it."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if module := getattr(function, "__module__", None):
        return f"{module}.{name}"
    if issubclass(type(owner), ModuleType):
        return f"{owner.__name__}.{name}"  # type: ignore[union-attr]
    classes = (*type(owner).__mro__, *(owner.__mro__ if issubclass(type(owner), type) else ()))  # type: ignore[union-attr]
    return f"{next((each for each in reversed(classes) if name in vars(each)), type(owner)).__module__}.{name}"


def may_look_for_the_rank() -> bool:
    """A library lists all variables. Tell whether the code that does so, up to its module, ever speaks of a rank."""
    for frame in stack():
        if package_of(frame) not in (*sys.stdlib_module_names, "phalanx"):
            with contextlib.suppress(OSError), open(frame.f_code.co_filename, "rb") as source:
                if re.search(rb"(?i)(\b|_)rank\b|procid", source.read()):
                    return True
        if frame.f_code.co_name == "<module>":
            break
    return False


def competes_with_a_rank(event: str, args: tuple[Any, ...]) -> bool:
    """Tell whether an audit event takes a port, a lock or a file that a running rank may be using."""
    if event == "socket.bind":
        return not (isinstance(args[1], tuple) and args[1][1] == 0)
    if event == "open":
        return bool(
            args[2] & os.O_ACCMODE
            and not args[2] & (os.O_EXCL | os.O_APPEND)
            and isinstance(args[0], str | os.PathLike)
        )
    return event in ("fcntl.flock", "fcntl.lockf")


def is_ensuring_a_folder() -> bool:
    """With `exist_ok`, making a folder once is the same as making it in each rank."""
    frames = (frame for frame in stack() if package_of(frame) in ("os", "pathlib"))
    return any(frame.f_code.co_name in ("makedirs", "mkdir") and frame.f_locals.get("exist_ok") for frame in frames)


def paths_looked_at(name: str, caller: FrameType) -> list[str] | None:
    """If this is `os.stat` under `os.path.exists` or the like, list the paths that it may have been given."""
    if name not in _LOOKS_AT_A_FILE or package_of(caller) not in _PATH_MODULES:
        return None
    # A profile function is not shown a call's arguments.
    return [os.fsdecode(each) for each in caller.f_locals.values() if isinstance(each, str | bytes | os.PathLike)]


def why_not_shared(name: str, caller: FrameType) -> str | None:
    """Say why each rank must make this native call itself, if it must."""
    package = package_of(caller)
    if package == "logging" and name.startswith(("time.", "posix.getpid")):
        return None  # Each rank's log gets a copy of the line.
    if package in ("threading", "queue") and name == "time.monotonic":
        return None
    if caller.f_globals.get("__name__") == "phalanx.record.shared_fs":
        return None  # It times its retries, as when a function's job reads its record.
    if name == "_random.seed" and caller.f_locals.get("a") is not None:
        return None
    if re.match(r"torch\._?library\b", str(caller.f_globals.get("__name__"))):
        return None  # It registers an operator.
    return None if package.startswith("importlib") else _why_not_shared(name)


@functools.cache
def _why_not_shared(name: str) -> str | None:
    if any(re.fullmatch(pattern, name) for pattern in _SHARED):
        return None
    if name.partition(".")[0] not in sys.stdlib_module_names:
        return f"calls {name}"
    reasons = (reason for pattern, reason in _NOT_SHARED.items() if re.fullmatch(pattern, name))
    return next(reasons, "").format(name.replace("posix.", "os.")) or None
