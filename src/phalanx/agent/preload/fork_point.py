"""Where and why a script's opening was paused. The fork server and its agent share these."""

import os
import stat
from enum import Enum
from typing import Any, NamedTuple


class Need(str, Enum):
    """What the script's next action needs, which a fork server cannot give it."""

    RANK = "rank"
    """It depends on the rank. A process for each rank can do it, once for all attempts."""
    NO_FORK = "no_fork"
    """A fork would not survive it, as with threads or CUDA. A process for each rank can do it ahead of an attempt."""
    PROCESS = "process"
    """It differs between attempts or has effects outside the process, so only a rank that is running may do it."""


class Obstacle(NamedTuple):
    need: Need
    reason: str

    @classmethod
    def parse(cls, fields: Any) -> "Obstacle | None":
        return cls(Need(fields[0]), fields[1]) if fields else None


class Limits(NamedTuple):
    """What earlier runs of an opening have shown that it must not do."""

    last_checkpoint: int | None
    obstacle: Obstacle | None
    """It comes after that checkpoint."""
    changing_inputs: list[str]
    """The files that each rank must read for itself."""
    not_early: dict[str, str]
    """The modules that must not be imported ahead of the script, each with a notice or an empty text."""

    @classmethod
    def parse(cls, fields: list[Any]) -> "Limits":
        limits = cls(*fields)
        return limits._replace(obstacle=Obstacle.parse(limits.obstacle))


NO_LIMITS = Limits(None, None, [], {})


class Paused(NamedTuple):
    obstacle: Obstacle | None
    """It is None if all of the opening's imports are done."""
    lost: list[str]
    """The modules that come after the obstacle."""
    why_fork_is_unsafe: str | None
    has_torch: bool
    is_reusable: bool
    inputs: dict[str, object]
    """The `fingerprint` of each of the job's files that the opening has read."""
    resident_bytes: int


STARTS_CUDA = "starts CUDA"
STARTS_PROCESS = "starts a process"


def fingerprint(path: str) -> object:
    """Describe a file that the opening has read, to tell later if it has changed. After a slash, list the folder."""
    try:
        if path.endswith(os.sep):
            return sorted(os.listdir(path))
        about = os.stat(path)
    except (OSError, ValueError):
        return None
    return [about.st_size, about.st_mtime_ns] if stat.S_ISREG(about.st_mode) else stat.S_IFMT(about.st_mode)
