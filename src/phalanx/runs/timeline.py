"""A run's time, cut into phases. docs/reference/timing.md defines them."""

import math
import time
from typing import NamedTuple

from phalanx.record.folder import Attempt, Launch, RunFolder
from phalanx.runs import membership, training

PHASES = ("queue", "startup", "running", "recovery", "redone", "checkpoints", "no_steps", "resizing")


class _Work(NamedTuple):
    """When an attempt worked. Unless `is_timed`, these are only bounds."""

    first: float
    last: float
    is_timed: bool


class Timeline:
    def __init__(self, record: RunFolder, live: bool) -> None:
        self.progress = training.progress(record)
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.recoveries: dict[int, float] = {}
        """By the attempt that took the next step."""
        self._work = _work(record, self.progress)
        launches = record.launches()
        for launch in launches:
            began, end = _bounds(launch, live and launch is launches[-1])
            changes = [(began, "queue", None), *self._phase_changes(launch)]
            for (_, phase, attempt), (until, _, _) in zip(changes, [*changes[1:], (end, "", None)], strict=True):
                ended = max(began, min(until, end))
                self._add(phase, attempt, began, ended)
                began = ended

    def goodput(self) -> float | None:
        """Give the share of the time outside the queue that went into steps that were kept, if that is known."""
        for number, work in self._work.items():
            made = self.progress.get(number)
            if not work.is_timed and not (made and made.redone_steps == made.steps):
                return None
        return self.seconds["running"] / (sum(self.seconds.values()) - self.seconds["queue"] or 1)

    def _add(self, phase: str, attempt: Attempt | None, began: float, ended: float) -> None:
        stalled = training.stalled(attempt, began, ended) if attempt and phase in ("running", "no_steps") else 0.0
        self.seconds["checkpoints"] += stalled
        self.seconds[phase] += ended - began - stalled
        if attempt and phase == "recovery":
            self.recoveries[attempt.number] = self.recoveries.get(attempt.number, 0.0) + ended - began

    def _phase_changes(self, launch: Launch) -> list[tuple[float, str, Attempt | None]]:
        """List the phases in order, each with the moment at which it begins unless the one before begins later."""
        changes: list[tuple[float, str, Attempt | None]] = []
        attempts = launch.attempts()
        lead_in = "startup"
        for attempt, following in zip(attempts, [*attempts[1:], None], strict=False):
            changes.append((attempt.claim()["time"], lead_in, attempt))
            if work := self._work.get(attempt.number):
                changes.append((work.first, "running", attempt))
                if work.last < math.inf:
                    made = self.progress.get(attempt.number)
                    changes.append((work.last - (made.redone_seconds if made else 0), "redone", attempt))
                    changes.append((work.last, "no_steps", attempt))
            outcome = attempt.outcome()
            if following:
                lead_in = self._lead_in(following, membership.is_resize(outcome))
            if outcome:
                if following:
                    faults = (each["time"] for each in attempt.events() if each["event"] in ("diagnosing", "stopping"))
                    changes.append((next(faults, outcome.ended), lead_in, following))
                allocation = attempt.claim().get("allocation")
                if allocation and allocation != (following and following.claim().get("allocation")):
                    changes.append((outcome.ended, "queue", None))
        return changes

    def _lead_in(self, attempt: Attempt, is_planned: bool) -> str:
        """Name the time from the last attempt's end until this one works. Only a step shows a recovery."""
        work = self._work.get(attempt.number)
        if work and is_planned:
            return "resizing"
        return "no_steps" if work is None else "recovery" if work.is_timed else "startup"


def took(record: RunFolder, live: bool) -> float:
    """Add up the launches, so that the time before a `resume` is left out."""
    launches = record.launches()
    bounds = (_bounds(launch, live and launch is launches[-1]) for launch in launches)
    return sum(max(0.0, end - began) for began, end in bounds)


def _bounds(launch: Launch, live: bool) -> tuple[float, float]:
    """Give when a launch was submitted, and when it ended or was last heard of."""
    if result := launch.result():
        end = result.ended
    elif live:
        end = time.time()
    else:
        end = max(
            (each["time"] for last in launch.attempts()[-1:] for each in (last.claim(), *last.events())), default=0
        )
    if (submitted := launch.request().get("submitted")) is None:  # Its file is damaged.
        submitted = min((attempt.claim()["time"] for attempt in launch.attempts()), default=end)
    return submitted, end


def _work(record: RunFolder, progress: dict[int, training.Progress]) -> dict[int, _Work]:
    """Find when each attempt worked. One that never did is left out."""
    events = {each.number: {event.get("event"): event for event in each.events()} for each in record.attempts()}
    seen = {number: each["steps"] for number, each in events.items() if "steps" in each}
    if progress or any(steps["sign"] != "collective" for steps in seen.values()):
        seen = {number: steps for number, steps in seen.items() if steps["sign"] != "collective"}
    if len(seen) == 1 and not progress:
        # A lone report, such as that of the final result, says nothing of when the job worked.
        seen = {n: steps for n, steps in seen.items() if steps["sign"] != "report" or steps["first"] < steps["last"]}
    found = {}
    for number, each in events.items():
        steps, made, running = seen.get(number), progress.get(number), each.get("running")
        if steps and steps["first"] is not None:
            last = math.inf if steps["ongoing"] else steps["last"]
            # A Checkpointer notes each step at once, where a killed probe has not told of its last half second.
            found[number] = _Work(steps["first"], max(steps["last"], made.ended) if made and made.steps else last, True)
        elif made and made.steps:
            found[number] = _Work(made.began, made.ended, False)
        elif running:
            would_show = (seen or progress) if running.get("steps_timed") else progress and number >= min(progress)
            if not would_show:
                found[number] = _Work(running["time"], math.inf, False)
    return found
