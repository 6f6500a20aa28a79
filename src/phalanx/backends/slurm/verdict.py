"""The end of a launch that left Slurm with no result of its own."""

import time

from phalanx.backends.slurm.queue import Entry
from phalanx.record.folder import Launch
from phalanx.record.outcome import EXIT_PREEMPTED, EXIT_TIMED_OUT, Cause, Kind, Outcome, State

_KINDS = {
    "TIMEOUT": (Kind.TIME_LIMIT, EXIT_TIMED_OUT),
    "DEADLINE": (Kind.TIME_LIMIT, EXIT_TIMED_OUT),
    "PREEMPTED": (Kind.PREEMPTED, EXIT_PREEMPTED),
    "NODE_FAIL": (Kind.NODE_LOST, 1),
    "OUT_OF_MEMORY": (Kind.OUT_OF_MEMORY, 137),
}


def judge(launch: Launch, ended: list[Entry], run_root: str) -> Outcome | None:
    """None where nothing is known. Slurm's COMPLETED is believed only of a script that was submitted as it is."""
    worst = next((entry for entry in ended if entry.state != "COMPLETED"), None)
    if launch.cancel_file.exists() or (worst and worst.state == "CANCELLED"):
        return Outcome(State.CANCELLED, time.time())
    as_is = launch.job().as_is
    if worst is None:
        return Outcome(State.SUCCEEDED, time.time(), reason="by Slurm's word alone") if ended and as_is else None
    kind, code = _KINDS.get(worst.state, (Kind.EXIT if as_is else Kind.SCHEDULER, _exit_code(worst)))
    message = f"Slurm ended job {worst.id} as {worst.state}"
    if not as_is and not launch.agent_log.exists() and worst.state == "FAILED":
        message += f" before it wrote anything; can the nodes write to {run_root}? A target's --run-root moves that"
    return Outcome(State.FAILED, time.time(), Cause(kind, message, code, detail=launch.last_of_log()))


def _exit_code(entry: Entry) -> int:
    """sacct gives `code:signal`, and squeue that or a wait status."""
    first, colon, second = entry.exit_code.partition(":")
    if not (first + second).isdecimal():
        return 1
    code, signal = (int(first), int(second or 0)) if colon else divmod(int(first), 256)
    return code or (128 + signal if 0 < signal < 32 else 1)
