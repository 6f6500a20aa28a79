"""Keeps a job from overwriting the user's own files, to which its work folder has links in place of copies."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from phalanx.agent.inside.imports import Finder
from phalanx.record.folder import RunFolder


def protect(finder: Finder) -> None:
    sys.addaudithook(_before_event)
    finder.after_import("torch.serialization", "_open_zipfile_writer_file", _watch_torch_save)


def _before_event(event: str, arguments: tuple[Any, ...]) -> None:
    # Opening for update is left alone, since that is how numpy.memmap reads by default.
    if event == "open" and arguments[2] & (os.O_TRUNC | os.O_APPEND):
        _detach(arguments[0], keep_content=not arguments[2] & os.O_TRUNC)
    elif event == "os.truncate":
        _detach(arguments[0], keep_content=arguments[1] > 0)


def _watch_torch_save(serialization: ModuleType) -> None:
    """torch.save opens its file in C++, where Python raises no event."""
    writer = serialization._open_zipfile_writer_file
    start = writer.__init__

    def detach_and_start(self: Any, name: Any) -> None:
        _detach(name, keep_content=False)
        start(self, name)

    writer.__init__ = detach_and_start


def _detach(file: Any, keep_content: bool) -> None:
    """Give the run a file of its own in place of a link that the user did not ask for."""
    if isinstance(file, int) or not os.path.islink(file) or "PHALANX_RUN_DIR" not in os.environ:
        return
    link, run = Path(os.fsdecode(file)), RunFolder(Path(os.environ["PHALANX_RUN_DIR"]))
    launch = run.launches()[-1]
    job, is_fetched = launch.job(), launch.request()["spec"].get("code")
    name = os.path.relpath(link.parent.resolve() / link.name, run.work_dir.resolve())
    # Another rank may be doing the same.
    with contextlib.suppress(OSError):
        target = os.readlink(link)
        # Code from another run has that run's links, to the folder that it came from.
        is_ours = target == f"{job.source_dir}/{name}" or (is_fetched and target.endswith(f"/{name}"))
        if name in job.links or not is_ours:
            return
        if not keep_content:
            link.unlink()
            return
        copy = link.with_name(f".{link.name}.{os.urandom(4).hex()}")
        shutil.copy(link, copy)
        if link.is_symlink():
            copy.replace(link)
        copy.unlink(missing_ok=True)
