"""Where a run's time went, attempt by attempt, and what its nodes used."""

import time
from dataclasses import asdict

from phalanx.record.files import Json, read_json_lines
from phalanx.record.folder import Attempt, Launch, RunFolder
from phalanx.runs import training

PHASES = ("queue", "startup", "running", "recovery", "redone", "checkpoints")


def summary(record: RunFolder, live: bool) -> Json:
    spent = time_spent(record, live)
    usage = (_node_usage(record, node) for node in measured_nodes(record))
    return {
        "seconds": spent,
        "history": [_describe(attempt) for attempt in record.attempts()],
        "usage": [each for each in usage if each],
        "warnings": warnings(record),
        "steps": steps(record, spent),
        "straggler": training.straggler(record),
    }


def time_spent(record: RunFolder, live: bool) -> dict[str, float]:
    """Count the seconds in each phase. They add up to the run's wall time, less any pause before a `resume`."""
    spent = dict.fromkeys(PHASES, 0.0)
    launches, progress = record.launches(), training.progress(record)
    for launch in launches:
        marks = _phase_changes(launch, progress)
        result = launch.result()
        end = result.ended if result else time.time() if live and launch is launches[-1] else marks[-1][0]
        for (began, phase), (ended, _) in zip(marks, [*marks[1:], (end, "")], strict=True):
            spent[phase] += max(0.0, ended - began)
    spent["redone"] = sum(each.redone_seconds for each in progress.values())
    for attempt in record.attempts():
        made = progress.get(attempt.number)
        spent["checkpoints"] += made.stall_seconds if made else training.report_stalls(attempt)
    spent["running"] = max(0.0, spent["running"] - spent["redone"] - spent["checkpoints"])
    return spent


def steps(record: RunFolder, spent: dict[str, float]) -> Json | None:
    """Count the steps. Goodput is the share of the time outside the queue that went into steps that were kept."""
    progress = training.progress(record).values()
    if not progress:
        return None
    redone = sum(each.redone_steps for each in progress)
    return {
        "kept": sum(each.steps for each in progress) - redone,
        "redone": redone,
        "goodput": spent["running"] / (sum(spent.values()) - spent["queue"] or 1),
    }


def warnings(record: RunFolder) -> list[str]:
    texts = []
    for attempt in record.attempts():
        of_training = read_json_lines(attempt.training_file(0))
        texts += [*attempt.warnings(), *(event["text"] for event in of_training if event.get("event") == "warning")]
    return list(dict.fromkeys(texts))


def source(record: RunFolder) -> Json:
    """Give the commit of the run's code, and under `git` its branch and the files that differ."""
    request = _last_with_code(record).request()
    return {"commit": request.get("commit"), "git": request.get("git")}


def uncommitted_diff(record: RunFolder) -> bytes:
    file = _last_with_code(record).diff_file
    return file.read_bytes() if file.exists() else b""


def _last_with_code(record: RunFolder) -> Launch:
    """A `resume` that keeps the code records no commit."""
    return next((each for each in reversed(record.launches()) if each.request().get("commit")), record.launch(1))


def measured_nodes(record: RunFolder) -> list[int]:
    return sorted({node for attempt in record.attempts() for node in attempt.indices("usage")})


def usage_samples(record: RunFolder, node: int) -> list[Json]:
    return [
        sample
        for attempt in record.attempts(claimed_only=False)
        for sample in read_json_lines(attempt.usage_file(node))
    ]


def _node_usage(record: RunFolder, node: int) -> Json | None:
    """Sum up a node's mean CPU and GPU use and its peak memory, over all attempts."""
    samples = usage_samples(record, node)
    if not samples:
        return None
    gpus = [gpu for sample in samples for gpu in sample["gpus"]]
    return {
        "node": node,
        "mean_cpu_cores": sum(sample["cpu_cores"] for sample in samples) / len(samples),
        "peak_memory_bytes": max(sample["memory_bytes"] for sample in samples),
        "mean_gpu_percent": sum(gpu["busy_percent"] for gpu in gpus) / len(gpus) if gpus else None,
        "peak_gpu_memory_bytes": max((gpu["memory_bytes"] for gpu in gpus), default=None),
    }


def _phase_changes(launch: Launch, progress: dict[int, training.Progress]) -> list[tuple[float, str]]:
    """List the moments at which a launch entered a phase, each with that phase."""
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
        if attempt.number in progress:
            marks.append((progress[attempt.number].began, "running"))
        elif "running" in times and (not progress or attempt.number < min(progress)):
            marks.append((times["running"], "running"))
        outcome = attempt.outcome()
        is_last = attempt is all_attempts[-1]
        if outcome and not is_last:
            marks.append((max(marks[-1][0], times.get("stopping", outcome.ended)), "recovery"))
        allocation = allocations[attempt.number]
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
