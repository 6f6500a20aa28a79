"""Whether another attempt follows. A pure function of the outcomes so far, so any new leader decides alike."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from phalanx.record.files import Json
from phalanx.record.job import Job
from phalanx.record.outcome import Kind, Outcome, State
from phalanx.record.words import counted

_JOBS_OWN = (Kind.EXCEPTION, Kind.EXIT, Kind.SIGNAL, Kind.OUT_OF_MEMORY, Kind.HANG)
_PLATFORMS = (Kind.NODE_LOST, Kind.PREEMPTED)
_SAVED_WORK = re.compile(r"ckpt|checkpoint|snapshot|state|\.(pth?|safetensors)$", re.IGNORECASE)
_LINES_OF_A_LOOP = 3
_MOST_FILES = 20_000


def final_result(job: Job, outcomes: list[Outcome]) -> Outcome | None:
    """The launch's result, or None if it goes on."""
    if not outcomes:
        return None
    last = outcomes[-1]
    if last.state is not State.FAILED or last.cause is None or last.reason:
        return last
    if last.cause.kind in _PLATFORMS:
        if _count(outcomes, _PLATFORMS) <= job.max_preemptions:
            return None
        return replace(last, reason=f"--max-preemptions {job.max_preemptions} is used up")
    if last.cause.kind not in _JOBS_OWN or not job.max_restarts:
        return last
    if _count(outcomes, _JOBS_OWN) > job.max_restarts:
        return replace(last, reason=f"it still failed after {counted(job.max_restarts, 'restart')}")
    if len(outcomes) > 1 and _is_repeat(outcomes[-2], last):
        return replace(last, reason="the same error came twice at the same place, with no progress between")
    return None


def may_restart(job: Job, outcomes: list[Outcome]) -> bool:
    return _count(outcomes, _JOBS_OWN) < job.max_restarts


def reach(steps: int, last_lines: list[str]) -> Json:
    """How far an attempt got: its collectives and reports, and the last thing that its loop printed."""
    ends = [index for index, line in enumerate(last_lines) if "Traceback (most recent call" in line]
    printed = last_lines[: ends[0]] if ends else last_lines
    last = printed[-1] if len(printed) >= _LINES_OF_A_LOOP else ""
    return {"steps": steps, "last_line": hashlib.sha256(last.encode(errors="replace")).hexdigest()[:12]}


def saved_work_since(folders: list[Path], since: float) -> bool:
    looked_at = 0
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if _SAVED_WORK.search(path, len(str(folder.parent))) and os.lstat(path).st_mtime >= since:
                    return True
            looked_at += len(names)
            if looked_at > _MOST_FILES:
                return True  # In doubt, the user's budget decides.
    return False


def _count(outcomes: list[Outcome], kinds: tuple[Kind, ...]) -> int:
    return sum(outcome.cause is not None and outcome.cause.kind in kinds for outcome in outcomes)


def _is_repeat(before: Outcome, after: Outcome) -> bool:
    if not (before.cause and after.cause and after.cause.place and before.cause.place == after.cause.place):
        return False
    went_on = (
        after.reached.get("saved", False)
        or after.reached.get("steps", 0) > before.reached.get("steps", 0)
        or after.reached.get("last_line") != before.reached.get("last_line")
    )
    return not went_on
