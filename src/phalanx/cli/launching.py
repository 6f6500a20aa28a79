"""What `run` and `resume` share: say what will run, submit it, follow it, and sum it up."""

import os
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict

import typer

from phalanx.cli import terminal
from phalanx.cli.printer import LogPrinter, follow
from phalanx.cli.report import exit_code, print_closing, shape
from phalanx.record.words import counted, duration, size
from phalanx.runs.explain import explain
from phalanx.runs.logs import LogReader
from phalanx.runs.prepare import Prepared
from phalanx.runs.run import Run
from phalanx.runs.submit import submit

_NAMED_LEFT_OUT = 6


def launch(prepared: Prepared, detach: bool, dry_run: bool, as_json: bool, sum_up_success: bool = True) -> None:
    for text in prepared.warnings:
        terminal.warning(text)
    if dry_run:
        return _print_plan(prepared, as_json)
    interrupts = _Interrupts(prepared.plan.job.grace)
    # An upload or a build is slow, and can be broken off with no harm.
    if prepared.backend.stops_with_client:
        interrupts.listen()
    run = submit(prepared, terminal.notice)
    first_attempt = len(run.record.attempts()) - len(run.launch.attempts()) + 1
    interrupts.listen()
    interrupts.aim_at(run)
    job = prepared.plan.job
    what = "run" if prepared.plan.launch.number == 1 else "resuming"
    job_id = run.backend.job_id(run.launch)
    where = prepared.spec.on + (f" as job {job_id}" if job_id else "")
    terminal.notice(f"{what} {terminal.paint(run.id, 'bold', sys.stderr)} ({run.name}) on {where}, {shape(job)}")
    terminal.notice("; ".join(f"{label} {text}" for label, text in _code_fields(prepared)))
    if detach:
        terminal.notice(f"follow it with `phalanx logs -f {run.id}`")
        return terminal.print_json(run.status().to_json()) if as_json else print(run.id)
    printer = LogPrinter(sys.stderr if as_json else sys.stdout, job.nodes)
    try:
        follow(run, LogReader(run, first_attempt=first_attempt), printer, interrupts.handle)
    except BrokenPipeError:
        # Whoever read the logs has had enough. The job is not to blame, and its exit code still matters.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        while run.wait(timeout=0.1).state.live:
            interrupts.handle(terminal.notice)
    # Following has already outwaited any outage, or given up on it.
    status = run.status() if run.status().out_of_touch else run.wait(say=terminal.notice)
    if sum_up_success or exit_code(status):
        print_closing(explain(run), run, sys.stderr)
    if as_json:
        terminal.print_json(status.to_json())
    raise typer.Exit(exit_code(status))


class _Interrupts:
    """Ctrl-C and SIGTERM cancel the run. They are only counted here, so that none can strand a half-submitted run."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._run: Run | None = None
        self._count = self._handled = 0

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def aim_at(self, run: Run) -> None:
        self._run = run
        self.handle(terminal.notice)

    def handle(self, say: Callable[[str], None]) -> None:
        if self._run is None or self._count == self._handled:
            return
        self._handled = self._count
        if not self._run.backend.stops_with_client:
            say(f"the run goes on; stop it with `phalanx cancel {self._run.id}`")
            raise typer.Exit(128 + signal.SIGINT)
        self._run.cancel(at_once=self._count > 1)
        again = f"cancelling; ranks have {duration(self._grace)} to stop (Ctrl-C again kills them now)"
        say("killing the ranks" if self._count > 1 else again)

    def _note(self, number: int, frame: object) -> None:
        self._count += 1


def _code_fields(prepared: Prepared, most: int | None = _NAMED_LEFT_OUT) -> list[tuple[str, str]]:
    code = prepared.code
    fields = [("code", f"{counted(len(code.files), 'file')}, {size(code.size)}" if code else "as it was frozen")]
    if code and code.left_out:
        more = len(code.left_out) - (most or len(code.left_out))
        fields.append(("left out", ", ".join(code.left_out[:most]) + (f" and {more:,} more" if more > 0 else "")))
    outward = {name: to for name, to in code.symlinks.items() if os.path.isabs(to)} if code else {}
    if links := {**outward, **prepared.plan.job.links}:
        fields.append(("linked", ", ".join(f"{name} -> {source}" for name, source in list(links.items())[:most])))
    return fields


def _print_plan(prepared: Prepared, as_json: bool) -> None:
    plan, code = prepared.plan, prepared.code
    if as_json:
        return terminal.print_json(
            {
                "name": prepared.name,
                "target": prepared.spec.on,
                "job": asdict(plan.job),
                "request": plan.request,
                "agents": plan.agents,
                "script": plan.script,
                "code": code and {"files": list(code.files), "bytes": code.size, "left_out": code.left_out},
                "warnings": prepared.warnings,
            }
        )
    job = plan.job
    times = {key: value for key, value in asdict(job).items() if key.endswith(("time", "timeout", "warning", "grace"))}
    fields = [
        ("command", shlex.join(job.command)),
        (
            "launcher",
            job.launcher + (", cold" if job.no_preload else "".join(f", preloading {m}" for m in job.preload)),
        ),
        ("modules", " ".join(job.modules)),
        ("environment", job.environment or (f"built from {job.requirements}" if job.requirements else "")),
        ("setup", (job.setup or "").strip()),
        ("env", "\n".join(f"{name}={shlex.quote(value)}" for name, value in job.env.items())),
        ("datasets", "\n".join(f"{name}={location}" for name, location in job.datasets.items())),
        ("budgets", f"{counted(job.max_restarts, 'restart')}, {counted(job.max_preemptions, 'preemption')}"),
        (
            "limits",
            ", ".join(f"{key.replace('_', ' ')} {duration(t)}" for key, t in times.items() if t is not None),
        ),
        ("from", job.source_dir or ""),
        *_code_fields(prepared, most=None),
        ("submit", shlex.join(plan.request)),
        ("agents", "\n".join(map(shlex.join, plan.agents))),
    ]
    print(f"Dry run of {prepared.name} on {prepared.spec.on}, {shape(job)}. Nothing was submitted.")
    kept = ("from", "code", "left out", "linked", "submit")
    terminal.print_fields(
        [(label, text) for label, text in fields if text and (label in kept or not job.as_is)], sys.stdout
    )
    return print(f"\n{plan.script}", end="") if plan.script else None
