"""The words for how a run ended, shared by `run`, `wait`, `status` and `why`."""

import os
import shutil
import textwrap
import time
from collections.abc import Sequence
from typing import TextIO

from phalanx.console.escaping import joined, visible
from phalanx.console.terminal import STATE_COLOURS, echo, paint, print_fields
from phalanx.record import shared_fs
from phalanx.record.files import Json
from phalanx.record.folder import is_a_jobs
from phalanx.record.job import Job
from phalanx.record.outcome import Cause, State
from phalanx.record.words import counted, duration, first_few, numbered, span
from phalanx.runs import history
from phalanx.runs.explain import Explanation
from phalanx.runs.run import Run
from phalanx.runs.status import Status
from phalanx.runs.timeline import Timeline

EXIT_UNKNOWN = 125
_DETAIL_LINES = 24
_EARLIER_SHOWN = 3
_SIZES_SHOWN = 10
_VERBS = {State.SUCCEEDED: "", State.FAILED: "", State.CANCELLED: "was "}


def exit_code(status: Status) -> int:
    return EXIT_UNKNOWN if status.exit_code is None else status.exit_code


def shape(job: Job) -> str:
    if not job.has_agents:
        return "as its script asks"
    ranks = f" x {counted(job.procs_per_node, 'rank')}" if job.has_ranks else ""
    gpus = f", {counted(job.gpus_per_node, 'GPU')} a node" if job.gpus_per_node else ""
    nodes = f"{span(job.min_nodes, job.nodes)} nodes" if job.min_nodes else counted(job.nodes, "node")
    spares = f", with {counted(job.spares, 'spare')}" if job.spares else ""
    return nodes + ranks + gpus + spares + (", as a rehearsal on CPUs" if job.rehearse else "")


def describe_size(status: Status, sizes: Sequence[Json]) -> str:
    """Say how many nodes a run has, and has had. There is nothing to say of one whose size cannot change."""
    parts = []
    if status.min_nodes and status.size:
        nodes = counted(status.size, "node")
        size = f"{nodes} now" if status.state.live and not status.held_up else f"last on {nodes}"
        parts.append(f"{size}, of {span(status.min_nodes, status.nodes)}")
    if status.state.live and status.requested_nodes:
        parts.append(f"`scale` asked for {status.requested_nodes}")
    if len(sizes) > 1:
        counts = [str(each["nodes"]) for each in sizes[-_SIZES_SHOWN:]]
        parts.append(f"{'... ' if len(sizes) > _SIZES_SHOWN else ''}{' -> '.join(counts)} nodes")
    if status.idle_nodes:
        parts.append(describe_idle(status.idle_nodes))
    elif status.spares and status.state is State.RUNNING:
        parts.append("no spare is at hand")
    return "; ".join(parts)


def describe_idle(idle: Sequence[Json]) -> str:
    unready = [each["node"] for each in idle if not each["is_ready"]]
    held = "is held as a spare" if len(idle) == 1 else "are held as spares"
    which = "" if len(unready) == len(idle) else f"{numbered('node', unready)} "
    return f"{numbered('node', (each['node'] for each in idle))} {held}" + (
        f" ({which}not ready yet)" if unready else ""
    )


def headline(status: Status, stream: TextIO) -> str:
    verb = _VERBS.get(status.state, "is ")
    return joined(
        f"Run {status.id} ({visible(status.name, one_line=True)}) {verb}",
        paint(status.state, STATE_COLOURS[status.state], stream),
        " as a rehearsal" if status.rehearsal else "",
        f" with exit code {status.exit_code}" if status.state is State.FAILED else "",
        f": {status.reason}" if status.reason else "",
    )


def where_outputs(status: Status) -> str:
    if status.in_place:
        return f"{status.work_dir}, in place"
    if "files" in status.cannot:
        return f"{status.work_dir}, on {status.host}"
    if status.host:
        return f"{status.host}:{status.work_dir}\nfetch them with `phalanx pull {status.id}`"
    return status.work_dir


def describe_commit(commit: str, git: Json | None) -> str:
    """Say which commit the code is, and how it differs. Runs of older releases have no `git`."""
    if not git:
        return commit
    counts = {"edited": git["changed_count"], "untracked": git["untracked_count"]}
    differences = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{commit} on {git['branch'] or 'no branch'}" + (f", with {differences}" if differences else "")


def describe_steps(steps: Json) -> str:
    redone = f", {steps['redone']:,} more redone" if steps["redone"] else ""
    goodput = "" if steps["goodput"] is None else f"; goodput {steps['goodput']:.1%}"
    return f"{steps['kept']:,}{redone}{goodput}"


def print_why(why: Explanation, stream: TextIO, closing: Sequence[tuple[str, str]] = ()) -> None:
    print(headline(why.status, stream), file=stream)
    if why.status.cause:
        _print_cause(why.status.cause, stream)
    elif why.stall and why.status.state is not State.SUCCEEDED:
        ago = duration(round(time.time() - why.stall["time"]))
        echo(f"\n  Seen {ago} ago, {why.stall['text']}\n\n{_excerpt(why.stall['detail'])}\n", stream)
    fields = [(f"attempt {number}", cause.message) for number, cause in why.earlier.items()][-_EARLIER_SHOWN:]
    fields += [("size", size)] if (size := describe_size(why.status, why.sizes)) else []
    fields += [("warning", text) for text in why.warnings]
    fields += [("next", why.next_step)] if why.next_step else []
    if why.status.state is State.RUNNING and not why.next_step and "stacks" not in why.status.cannot:
        fields += [("next", f"If it seems stuck, `phalanx stacks {why.status.id}` shows where each rank is.")]
    width = max(40, shutil.get_terminal_size((110, 24)).columns - 16)
    wrap = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    wrapped = [(label, wrap.fill(visible(text)) if stream.isatty() else text) for label, text in fields]
    print_fields([*wrapped, *closing], stream)


def print_closing(why: Explanation, run: Run, stream: TextIO) -> None:
    status = why.status
    print(file=stream)
    timeline = Timeline(run.record, status.state.live)
    took = duration(sum(timeline.seconds.values()))
    tries = status.attempts - status.resizes
    counts = [f"{tries} attempts in all"] if tries > 1 and not status.resizes else []
    if status.resizes:
        counts += [counted(status.resizes, "resize"), *([counted(tries - 1, "restart")] if tries > 1 else [])]
    fields = [("took", "; ".join([took, *counts]))]
    if steps := history.steps(timeline):
        fields += [("steps", describe_steps(steps))]
    fields += [("outputs", where_outputs(status) + _new_files(run)), ("logs", f"phalanx logs {status.id}")]
    run.require_present()
    print_why(why, stream, fields)


def _print_cause(cause: Cause, stream: TextIO) -> None:
    is_a_rank = cause.rank is not None and cause.node is not None
    who = f"rank {cause.rank} on node {cause.node} ({cause.host}), " if is_a_rank else ""
    print(f"\n  {paint(cause.message, 'bold', stream)}", file=stream)
    print(paint(f"  First to fail: {who}{cause.kind.replace('_', ' ')}", "dim", stream), file=stream)
    if cause.detail.strip():
        print(f"\n{_excerpt(cause.detail)}", file=stream)
    print(file=stream)
    if cause.followed_by:
        others = numbered("rank", cause.followed_by)
        print(f"  Then {others} lost the connection; that is a consequence.\n", file=stream)
    if cause.also_failed:
        print(f"  Also failed, with errors of their own: {numbered('rank', cause.also_failed)}.\n", file=stream)


def _excerpt(detail: str) -> str:
    lines = visible(detail.replace("\r\n", "\n")).splitlines()
    if len(lines) > _DETAIL_LINES:
        half = _DETAIL_LINES // 2
        lines[half:-half] = [f"... {len(lines) - _DETAIL_LINES} more lines; --json has them all"]
    return textwrap.indent("\n".join(lines), "    ")


@shared_fs.retried
def _new_files(run: Run) -> str:
    """List the top-level paths that the job wrote."""
    marker = run.record.launch(1).unpacked_marker
    if not shared_fs.exists(marker) or not run.record.work_dir.is_dir():
        return ""
    since = marker.stat().st_mtime
    beside = (entry for entry in os.scandir(run.record.path) if is_a_jobs(entry.name))
    new = sorted(
        visible(os.path.relpath(entry, run.record.work_dir), one_line=True) + ("/" if entry.is_dir() else "")
        for entry in (*os.scandir(run.record.work_dir), *beside)
        if not entry.is_symlink() and _written_since(entry, since)
    )
    return f"\n{first_few(new)}" if new else ""


def _written_since(entry: "os.DirEntry[str]", since: float) -> bool:
    if entry.name in ("__pycache__", ".git") or entry.stat(follow_symlinks=False).st_mtime <= since:
        return False
    return not entry.is_dir(follow_symlinks=False) or any(_written_since(inner, since) for inner in os.scandir(entry))
