"""Where a run's time went, attempt by attempt, and what its nodes used."""

import time
from dataclasses import asdict
from pathlib import Path

from phalanx.record.files import Json, read_json_lines
from phalanx.record.folder import Attempt, Launch, RunFolder

PHASES = ("queue", "startup", "running", "recovery")


def time_spent(record: RunFolder, live: bool) -> dict[str, float]:
    """Seconds in each phase. They add up to the run's wall time, less any pause before a `resume`."""
    spent = dict.fromkeys(PHASES, 0.0)
    launches = record.launches()
    for launch in launches:
        marks = _marks(launch)
        result = launch.result()
        end = result.ended if result else time.time() if live and launch is launches[-1] else marks[-1][0]
        for (began, phase), (ended, _) in zip(marks, [*marks[1:], (end, "")], strict=True):
            spent[phase] += max(0.0, ended - began)
    return spent


def attempts(record: RunFolder) -> list[Json]:
    return [_describe(attempt) for attempt in record.attempts()]


def warnings(record: RunFolder) -> list[str]:
    events = (event for attempt in record.attempts() for event in attempt.events())
    return list(dict.fromkeys(event["text"] for event in events if event.get("event") == "warning"))


def usage(record: RunFolder) -> list[Json]:
    """For each node, its mean CPU and GPU use and its peak memory, over all attempts."""
    files: dict[int, list[Path]] = {}
    for attempt in record.attempts():
        for path in attempt.path.glob("usage-*.jsonl"):
            files.setdefault(int(path.stem.removeprefix("usage-")), []).append(path)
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


def _marks(launch: Launch) -> list[tuple[float, str]]:
    """The moments at which a launch passed from one phase to another."""
    marks = [(launch.request().get("submitted", 0.0), "queue")]
    all_attempts = launch.attempts()
    for attempt in all_attempts:
        if len(marks) == 1:
            marks.append((attempt.claim()["time"], "startup"))
        times = {event.get("event"): event["time"] for event in attempt.events()}
        if "running" in times:
            marks.append((times["running"], "running"))
        outcome = attempt.outcome()
        if outcome and attempt is not all_attempts[-1]:
            marks.append((max(marks[-1][0], times.get("stopping", outcome.ended)), "recovery"))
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
