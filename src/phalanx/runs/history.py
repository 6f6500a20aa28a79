"""Where a run's time went, attempt by attempt, and what its nodes used."""

import time
from dataclasses import asdict
from pathlib import Path

from phalanx.record.files import Json, read_json_lines
from phalanx.record.folder import Attempt, Launch, RunFolder
from phalanx.runs import training

PHASES = ("queue", "startup", "running", "recovery", "redone", "checkpoints")


def summary(record: RunFolder, live: bool) -> Json:
    return {
        "seconds": (spent := time_spent(record, live)),
        "history": attempts(record),
        "usage": usage(record),
        "warnings": warnings(record),
        "steps": steps(record, spent),
        "straggler": training.straggler(record),
    }


def time_spent(record: RunFolder, live: bool) -> dict[str, float]:
    """Seconds in each phase. They add up to the run's wall time, less any pause before a `resume`."""
    spent = dict.fromkeys(PHASES, 0.0)
    launches, stretches = record.launches(), training.stretches(record)
    for launch in launches:
        marks = _marks(launch, stretches)
        result = launch.result()
        end = result.ended if result else time.time() if live and launch is launches[-1] else marks[-1][0]
        for (began, phase), (ended, _) in zip(marks, [*marks[1:], (end, "")], strict=True):
            spent[phase] += max(0.0, ended - began)
    spent["redone"] = sum(stretch.redone_seconds for stretch in stretches.values())
    for attempt in record.attempts():
        stretch = stretches.get(attempt.number)
        spent["checkpoints"] += stretch.stall_seconds if stretch else training.report_stalls(attempt)
    spent["running"] = max(0.0, spent["running"] - spent["redone"] - spent["checkpoints"])
    return spent


def steps(record: RunFolder, spent: dict[str, float]) -> Json | None:
    """Goodput is the share of the time outside the queue that went into steps that were kept."""
    if not (stretches := training.stretches(record).values()):
        return None
    redone = sum(stretch.redone_steps for stretch in stretches)
    return {
        "kept": sum(stretch.steps for stretch in stretches) - redone,
        "redone": redone,
        "goodput": spent["running"] / (sum(spent.values()) - spent["queue"] or 1),
    }


def attempts(record: RunFolder) -> list[Json]:
    return [_describe(attempt) for attempt in record.attempts()]


def warnings(record: RunFolder) -> list[str]:
    files = (file for attempt in record.attempts() for file in (attempt.events_file, attempt.training_file(0)))
    events = (event for file in files for event in read_json_lines(file))
    return list(dict.fromkeys(event["text"] for event in events if event.get("event") == "warning"))


def usage(record: RunFolder) -> list[Json]:
    """For each node, its mean CPU and GPU use and its peak memory, over all attempts."""
    files: dict[int, list[Path]] = {}
    for attempt in record.attempts():
        for node in attempt.indices("usage"):
            files.setdefault(node, []).append(attempt.usage_file(node))
    return [each for node, paths in sorted(files.items()) if (each := _node_usage(node, paths))]


def _node_usage(node: int, paths: list[Path]) -> Json | None:
    samples = [sample for path in paths for sample in read_json_lines(path)]
    gpus = [gpu for sample in samples for gpu in sample["gpus"]]
    if not samples:
        return None
    return {
        "node": node,
        "mean_cpu_cores": sum(sample["cpu_cores"] for sample in samples) / len(samples),
        "peak_memory_bytes": max(sample["memory_bytes"] for sample in samples),
        "mean_gpu_percent": sum(gpu["busy_percent"] for gpu in gpus) / len(gpus) if gpus else None,
        "peak_gpu_memory_bytes": max((gpu["memory_bytes"] for gpu in gpus), default=None),
    }


def _marks(launch: Launch, stretches: dict[int, training.Stretch]) -> list[tuple[float, str]]:
    """The moments at which a launch passed from one phase to another."""
    marks = [(launch.request().get("submitted", 0.0), "queue")]
    all_attempts = launch.attempts()
    allocations = {attempt.number: attempt.claim().get("allocation") for attempt in all_attempts}
    for attempt in all_attempts:
        if len(marks) == 1:
            marks.append((attempt.claim()["time"], "startup"))
        elif marks[-1][1] == "queue":
            marks.append((max(marks[-1][0], attempt.claim()["time"]), "recovery"))
        times = {event.get("event"): event["time"] for event in attempt.events()}
        # Where steps are counted, loading the model and the checkpoint is not yet running.
        if stretch := stretches.get(attempt.number):
            marks.append((stretch.began, "running"))
        elif "running" in times and (not stretches or attempt.number < min(stretches)):
            marks.append((times["running"], "running"))
        outcome = attempt.outcome()
        is_last = attempt is all_attempts[-1]
        if outcome and not is_last:
            marks.append((max(marks[-1][0], times.get("stopping", outcome.ended)), "recovery"))
        allocation = attempt.claim().get("allocation")
        if outcome and allocation and allocation != allocations.get(attempt.number + 1):
            marks.append((max(marks[-1][0], outcome.ended), "queue"))
    return marks


def _describe(attempt: Attempt) -> Json:
    outcome = attempt.outcome()
    events = {event.get("event"): event for event in attempt.events()}
    return {
        "attempt": attempt.number,
        "started": attempt.claim().get("time"),
        "ended": outcome.ended if outcome else None,
        "state": outcome.state if outcome else None,
        "cause": asdict(outcome.cause) if outcome and outcome.cause else None,
        "agents": events.get("joined", {}).get("agents", []),
        "pids": events.get("running", {}).get("pids", []),
        "forked": events.get("running", {}).get("forked"),
    }
