"""Forking in the middle of a script: what a fork cannot copy, and what it copies but each rank must have anew."""

import contextlib
import fcntl
import gc
import os
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from phalanx.agent.node import processes
from phalanx.agent.preload import effects
from phalanx.agent.preload.fork_point import STARTS_CUDA, STARTS_PROCESS

_SAFE_THREADS = ("jemalloc_bg_thd",)
"""pyarrow's allocator turns its thread off in a child, and purges memory without it."""
_SAFE_DEVICES = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/zero")

_busy_packages: set[str] = set()
"""During one of our forks, the packages that have a call under way."""


def fork() -> int:
    """Fork from within the script's calls. Fork hooks would wait for, or reset, the locks that those calls hold."""
    frames = (frame for frame in effects.stack() if frame.f_code.co_name != "<module>")
    _busy_packages.update(map(effects.package_of, frames))
    # Its hook reseeds it, and the script may have seeded it.
    state = sys.modules["random"].getstate() if hasattr(sys.modules.get("random"), "getstate") else None
    with _logging_unlocked(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if state:
        sys.modules["random"].setstate(state)
    _busy_packages.clear()
    return pid


def skipping_busy_packages(register_at_fork: Callable[..., None]) -> Callable[..., None]:
    def register(**hooks: Callable[[], object]) -> None:
        package = effects.package_of(sys._getframe(1))

        def unless_busy(hook: Callable[[], object]) -> Callable[[], object]:
            return lambda: package in _busy_packages or hook()

        register_at_fork(**{when: unless_busy(hook) for when, hook in hooks.items()})

    return register


@contextlib.contextmanager
def _logging_unlocked() -> Iterator[None]:
    """logging may have registered its hooks before us, and it holds its locks while it opens a file."""
    logging = sys.modules.get("logging")
    handlers = getattr(logging, "_at_fork_reinit_lock_weakset", ())
    with contextlib.ExitStack() as held:
        for lock in (getattr(logging, "_lock", None), *(handler.lock for handler in handlers)):
            while lock and getattr(lock, "_is_owned", bool)():
                lock.release()
                held.callback(lock.acquire)
        yield


class ProcessState:
    """It compares the process with how it was when the opening began."""

    def __init__(self, temporary_folders: list[str]) -> None:
        """`temporary_folders` grows as the opening makes them."""
        temporary_folders.clear()
        self._temporary_folders = temporary_folders
        self._inherited = {(about.st_dev, about.st_ino) for _, about in _open_files()}
        self._threads = _threads()

    def why_fork_is_unsafe(self) -> str | None:
        if self._find_leftover():
            gc.collect()  # The collector is off, and garbage may hold a file.
            return self._find_leftover()
        return None

    def keep_temporary_folders(self) -> list[str]:
        """Stop ranks from removing at exit the folders that libraries made at import, as wandb does, and list them."""
        for folder in _temporary_directories():
            folder._finalizer.detach()
            folder._rmtree = lambda *_, **__: None
        return self._temporary_folders

    def _find_leftover(self) -> str | None:
        if processes.descendants(os.getpid()):
            return STARTS_PROCESS
        if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
            return STARTS_CUDA
        # Python takes a thread that has yet to start for ended, once it has forked.
        if threading.active_count() > 1 or any(each.ident is None for each in vars(threading)["_dangling"]):
            return "starts a thread"
        if _threads() - self._threads:
            # Pools that are safe to fork, such as OpenBLAS's, close themselves at the first fork.
            if (pid := fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            if _threads() - self._threads:
                return "starts a thread"
        for fd, about in _open_files():
            is_read = stat.S_ISREG(about.st_mode) and _flags(fd) & os.O_ACCMODE == os.O_RDONLY
            is_safe = is_read or stat.S_ISDIR(about.st_mode) or _name(fd) in _SAFE_DEVICES
            if not is_safe and (about.st_dev, about.st_ino) not in self._inherited:
                kinds = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a pipe"}
                return f"keeps {kinds.get(stat.S_IFMT(about.st_mode)) or _name(fd) or 'a file'} open"
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            if b" rw-s " in maps.read():
                return "creates shared memory"
        # Its maker may remove it at exit, in a way that cannot be stopped.
        if set(filter(os.path.isdir, self._temporary_folders)) - {each.name for each in _temporary_directories()}:
            return "keeps a temporary folder"
        return None


def reopen_files() -> None:
    """Give this child positions of its own in the files that are being read."""
    for fd, about in _open_files():
        if stat.S_ISREG(about.st_mode) and _flags(fd) & os.O_ACCMODE == os.O_RDONLY:
            with contextlib.suppress(OSError):
                own = os.open(f"/dev/fd/{fd}", os.O_RDONLY)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)


def redirect_output(old: os.stat_result, pipe: str) -> None:
    """Point all that writes to `old` at another pipe. A library may have duplicated the standard streams."""
    new = os.open(pipe, os.O_WRONLY)
    for fd, about in _open_files():
        if os.path.samestat(about, old):
            os.dup2(new, fd, os.get_inheritable(fd))
    os.close(new)


def _temporary_directories() -> list[Any]:
    finalizers = getattr(getattr(sys.modules.get("weakref"), "finalize", None), "_registry", {})
    kind = getattr(sys.modules.get("tempfile"), "TemporaryDirectory", ())
    return [owner for info in list(finalizers.values()) if isinstance(owner := info.weakref(), kind)]


def _threads() -> set[str]:
    found = set()
    for thread in os.listdir("/proc/self/task") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            if int(thread) != os.getpid() and name.read().strip() not in _SAFE_THREADS:
                found.add(thread)
    return found


def _open_files() -> Iterator[tuple[int, os.stat_result]]:
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # One of them was the listing's own.
            yield fd, os.fstat(fd)


def _flags(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETFL)


def _name(fd: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/dev/fd/{fd}")
    return ""
