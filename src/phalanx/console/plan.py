"""Prints what will be submitted."""

import os
import shlex
import sys
from dataclasses import asdict

from phalanx.console import terminal
from phalanx.console.report import describe_commit, shape
from phalanx.record.words import counted, duration, first_few, size
from phalanx.runs.prepare import Prepared

_NAMED_LEFT_OUT = 6


def code_fields(prepared: Prepared, most: int | None = _NAMED_LEFT_OUT) -> list[tuple[str, str]]:
    code = prepared.code
    job, checkout = prepared.plan.job, prepared.checkout
    without_code = "in place" if job.in_place else "from the run's own copy, without later edits"
    outward = {name: to for name, to in code.symlinks.items() if os.path.isabs(to)} if code else {}
    links = {**outward, **job.links, **job.output_links, **{f"../{n}": to for n, to in job.parent_links.items()}}
    # Where a link leads goes without saying if that is the same path in the user's folder.
    linked = [n if to == os.path.normpath(f"{job.source_dir}/{n}") else f"{n} -> {to}" for n, to in links.items()]
    fields = [
        ("code", f"{counted(len(code.files), 'file')}, {size(code.size)}" if code else without_code),
        ("commit", describe_commit(checkout.commit, checkout.to_json()) if checkout else ""),
        ("with ignored", first_few(code.ignored_inputs, most) if code else ""),
        ("left out", first_few(code.left_out, most) if code else ""),
        ("linked", first_few(linked, most)),
    ]
    return [(label, text) for label, text in fields if text]


def print_plan(prepared: Prepared, as_json: bool) -> None:
    plan, code = prepared.plan, prepared.code
    if as_json:
        described = {
            "name": prepared.name,
            "target": prepared.spec.on,
            "job": asdict(plan.job),
            "request": plan.request,
            "agents": plan.agents,
            "script": plan.script,
            "code": code and {"files": list(code.files), "bytes": code.size, "left_out": code.left_out},
            "warnings": prepared.warnings,
        }
        terminal.print_json(described)
        return
    terminal.echo(f"Dry run of {prepared.name} on {prepared.spec.on}, {shape(plan.job)}. Nothing was submitted.")
    terminal.print_fields(plan_fields(prepared), sys.stdout)
    if plan.script:
        terminal.echo(f"\n{plan.script}", end="")


def plan_fields(prepared: Prepared) -> list[tuple[str, str]]:
    plan, job = prepared.plan, prepared.plan.job
    times = {key: value for key, value in asdict(job).items() if key.endswith(("time", "timeout", "warning", "grace"))}
    package = prepared.fetched and prepared.fetched.package
    start = ", cold" if job.no_preload else "".join(f", preloading {module}" for module in job.preload)
    fields = [
        ("command", f"the function {job.call['name']}" if job.call else shlex.join(job.command)),
        ("launcher", job.launcher + start),
        ("note", "\n".join(prepared.notices)),
        ("modules", " ".join(job.modules)),
        ("environment", job.environment or (f"built from {job.requirements}" if job.requirements else "")),
        ("setup", (job.setup or "").strip()),
        ("on success", (job.on_success or "").strip()),
        ("notices", "\n".join(filter(None, map(job.options.get, ("notify", "notify_command"))))),
        ("env", "\n".join(f"{name}={shlex.quote(value)}" for name, value in job.env.items())),
        ("secrets", ", ".join(v if v == name else f"{v} from {name}" for v, name in job.secrets.items())),
        ("image", ", by ".join(filter(None, [job.image, job.enclosure])) if job.image else ""),
        ("mounts", "\n".join(f"{m.source} at {m.path}{', read-only' if m.read_only else ''}" for m in job.mounts)),
        ("datasets", "\n".join(f"{name}={location}" for name, location in job.datasets.items())),
        ("budgets", f"{counted(job.max_restarts, 'restart')}, {counted(job.max_preemptions, 'preemption')}"),
        ("limits", ", ".join(f"{key.replace('_', ' ')} {duration(t)}" for key, t in times.items() if t is not None)),
        ("from", str(package or "") or prepared.spec.code or job.source_dir or ""),
        *code_fields(prepared, most=None),
        ("submit", shlex.join(plan.request)),
        ("agents", "\n".join(map(shlex.join, plan.agents))),
    ]
    without_agents = ("from", "code", "commit", "with ignored", "left out", "linked", "submit")
    return [(label, text) for label, text in fields if text and (job.has_agents or label in without_agents)]
