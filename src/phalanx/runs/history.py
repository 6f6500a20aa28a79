"""Where a run's time went, attempt by attempt, and what its nodes used."""

from dataclasses import asdict

from phalanx.record import notices
from phalanx.record.files import Json, read_json_lines
from phalanx.record.folder import Attempt, Launch, RunFolder
from phalanx.runs import damage, differences, membership, training
from phalanx.runs.timeline import Timeline


def summary(record: RunFolder, live: bool) -> Json:
    timeline = Timeline(record, live)
    usage = (_node_usage(record, node) for node in measured_nodes(record))
    return {
        "seconds": timeline.seconds,
        "history": [_describe(attempt, timeline.recoveries.get(attempt.number)) for attempt in record.attempts()],
        "launches": differences.launches(record),
        "sizes": sizes(record),
        "usage": [each for each in usage if each],
        "warnings": warnings(record),
        "steps": steps(timeline),
        "straggler": training.straggler(record),
    }


def sizes(record: RunFolder) -> list[Json]:
    """List the run's first size and each change, with the attempt that began at it."""
    found: list[Json] = []
    for attempt in record.attempts():
        count = len(membership.nodes_of(attempt))
        if count and (not found or found[-1]["nodes"] != count):
            found.append({"attempt": attempt.number, "time": attempt.claim().get("time"), "nodes": count})
    return found


def steps(timeline: Timeline) -> Json | None:
    """Count the steps, where it is known which were kept."""
    progress = timeline.progress.values()
    if not progress:
        return None
    redone = sum(each.redone_steps for each in progress)
    return {"kept": sum(each.steps for each in progress) - redone, "redone": redone, "goodput": timeline.goodput()}


def warnings(record: RunFolder) -> list[str]:
    last_given = {text: attempt.number for attempt in record.attempts() for text in _warnings_of(attempt)}
    since_resume = {attempt.number for launch in record.launches()[-1:] for attempt in launch.attempts()}
    texts = damage.warnings(record)
    # A resume may have fixed the cause, so an earlier warning must not read as a present one.
    texts += [text if number in since_resume else f"attempt {number}: {text}" for text, number in last_given.items()]
    texts += [text for launch in record.launches() for text in notices.warnings(launch)]
    return list(dict.fromkeys(texts))


def _warnings_of(attempt: Attempt) -> list[str]:
    of_training = read_json_lines(attempt.training_file(0))
    return [*attempt.warnings(), *(event["text"] for event in of_training if event.get("event") == "warning")]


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


def _describe(attempt: Attempt, recovery: float | None) -> Json:
    outcome = attempt.outcome()
    events = {event.get("event"): event for event in attempt.events()}
    return {
        "attempt": attempt.number,
        "started": attempt.claim().get("time"),
        "ended": outcome.ended if outcome else None,
        "state": "resized" if membership.is_resize(outcome) else outcome.state if outcome else None,
        "cause": asdict(outcome.cause) if outcome and outcome.cause else None,
        "agents": events.get("joined", {}).get("agents", []),
        "pids": events.get("running", {}).get("pids", []),
        "forked": events.get("running", {}).get("forked"),
        "recovery": recovery,
    }
