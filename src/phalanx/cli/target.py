"""`phalanx target`, which saves, lists and tries targets."""

import contextlib
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from phalanx import backends
from phalanx.backends import targets
from phalanx.cli import job_flags, options
from phalanx.console import terminal
from phalanx.errors import PhalanxError
from phalanx.job.options import OPTIONS, SETTINGS
from phalanx.record.files import Json
from phalanx.record.words import duration

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Save, list and try places to run.")
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The target's name.")]
_SETTINGS = {key: option for own in SETTINGS.values() for key, option in own.items()}
_FOR_A_CHECK = ("gpus_per_node", "partition", "account", "modules", "environment", "image", "notify")


@app.command()
@job_flags.add([*_SETTINGS.values(), *job_flags.of_command("target add")])
def add(
    target: _Name,
    backend: Annotated[str, typer.Option(metavar="slurm|ssh|kubernetes|ray|lepton|local", help="The kind of cluster.")],
    host: Annotated[str | None, typer.Option(metavar="ALIAS", help="The login host, as ssh knows it.")] = None,
    setting: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For a backend of another package. Repeatable.")
    ] = None,
    run_root: Annotated[
        str | None, typer.Option(metavar="PATH", help="A folder for runs that all nodes share.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Python 3.10 or later for the agents, if none is found.")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="PATH|s3://...", help="Its file area, for `phalanx storage` and --mount.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace a target of this name.")] = False,
    **flags: Any,
) -> None:
    """Save a cluster under a name, for `run --on`. Job options that you give here become its defaults."""
    targets.require_name(target)
    defaults = _keys_given(flags)
    settings = _settings_given(flags, backend, setting or [])
    config, storage = targets.configure(backend, host, run_root, python, storage, settings, defaults)
    shapes = {}
    with contextlib.suppress(PhalanxError):
        shapes = targets.find(target).shapes
    storage = targets.checked_storage(storage, config.is_remote)
    targets.save(targets.Target(target, config, defaults, storage, shapes), replace=force)
    terminal.echo(f"Saved {target}. Try it with `phalanx target check {target}`.")


@app.command("shape")
@job_flags.add(job_flags.of_command("target shape"))
def save_shape(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The target's name.")],
    label: Annotated[str, typer.Argument(metavar="NAME", help="The shape's name.")],
    remove: Annotated[bool, typer.Option("--remove", help="Forget the shape.")] = False,
    **flags: Any,
) -> None:
    """Name a kind of node on a target, such as gpu.8xh100-80gb, for `run --shape`."""
    found, keys = targets.find(target), _keys_given(flags)
    if bool(keys) == remove:
        raise PhalanxError("Give what the shape is made of, as in --gpus-per-node 8 --memory 1T, or else --remove.")
    if remove and label not in found.shapes:
        raise PhalanxError(f"The target {target} has no shape named {label}.")
    shapes = {name: each for name, each in (found.shapes | {label: keys}).items() if each}
    targets.save(replace(found, shapes=shapes), replace=True)
    terminal.echo(f"{'Removed' if remove else 'Saved'} the shape {label} on {target}.")


@app.command()
def ls(
    target: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this target.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """List targets with their partitions, free nodes and GPUs."""
    listed = []
    for name in [target] if target else targets.usable_names():
        try:
            listed.append(targets.describe(targets.find(name)))
        except PhalanxError as error:
            if target:
                raise
            terminal.warning(str(error))
    if as_json:
        return terminal.print_json(listed)
    rows = [row for each in listed for row in _rows(each)]
    terminal.print_table(("TARGET", "HOST", "PARTITION", "FREE NODES", "FREE GPUS", "TIME LIMIT"), rows)
    for each in listed:
        if each["shapes"]:
            terminal.echo(f"{each['name']} has the shapes {', '.join(each['shapes'])}")
        if each["problem"]:
            terminal.warning(f"{each['name']}: {each['problem']}")
    return None


@app.command()
@job_flags.add(OPTIONS[key] for key in _FOR_A_CHECK)
def check(
    target: _Name,
    nodes: Annotated[
        int | None, typer.Option(metavar="N", help="Number of nodes. Default: 2, or all plain hosts.")
    ] = None,
    **flags: Any,
) -> None:
    """Try a target with a tiny job: the queue, the network's speed, a killed rank, and a resume. Prints a report."""
    from phalanx.cli.launching import launch
    from phalanx.job.spec import with_flags
    from phalanx.runs import trial_report
    from phalanx.runs.find import find
    from phalanx.runs.prepare import prepare

    base = {"command": ["python", "trial_job.py"], "name": f"check-{target}", "on": target, "time": "10m"}
    found = targets.find(target)
    gpus = found.defaults.get("gpus_per_node", 0)
    if nodes is None:
        nodes = backends.at(found.place).most_nodes or 2
    limits = {"max_restarts": 1, "max_preemptions": 1, "hang_timeout": "1m"}
    spec = with_flags({**base, **limits, "gpus_per_node": gpus, "env": trial_report.ENV}, flags | {"nodes": nodes})
    exit_code = 0
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(trial_report.JOB_FILE, folder)
        prepared = prepare(spec, Path(folder))
        try:
            launch(prepared, sum_up_success=False, hide=trial_report.is_nccl_info)
        except typer.Exit as end:
            exit_code = end.exit_code
    run = find(prepared.plan.launch.run.id)
    if run.status().state.live:  # Ctrl-C has only stopped following it.
        raise typer.Exit(exit_code)
    report = trial_report.report(run)
    terminal.echo(f"\nCheck of the target {target}")
    terminal.print_fields(report.rows, sys.stdout)
    if not report.passed:
        terminal.echo(f"The check of {target} failed. `phalanx logs {run.id}` has its whole output.")
        raise typer.Exit(exit_code or 1)
    run.remove()
    terminal.echo(f"The target {target} works.")


@app.command()
def rm(target: _Name) -> None:
    """Forget a target. Its runs stay, and can still be read."""
    targets.remove(target)
    terminal.echo(f"Removed {target}")


def _keys_given(flags: Json) -> Json:
    from phalanx.job.spec import checked_keys

    given = {key: value for key, value in flags.items() if key in OPTIONS and value not in (None, [])}
    return checked_keys(given, lambda key: OPTIONS[key].flag)


def _settings_given(flags: Json, backend: str, assignments: list[str]) -> Json:
    known = backends.named(backend).options
    given = {key: flags[key] for key in _SETTINGS if flags[key]}
    if strays := [key for key in given if key not in known]:
        raise PhalanxError(f"The backend {backend} has no use for {_SETTINGS[strays[0]].flag}. Remove it.")
    for name, _, value in (each.partition("=") for each in assignments):
        if not value or name not in known:
            raise PhalanxError(f"--setting {name}: give NAME=VALUE. {backend} has {', '.join(known) or 'none'}.")
        given[name] = value
    return given


def _starred_if_default(pool: Json, chosen: str | None) -> str:
    is_default = pool["name"] == chosen if chosen else pool["is_default"]
    return f"{pool['name']}*" if pool["name"] and is_default else str(pool["name"])


def _rows(target: Json) -> list[tuple[str, ...]]:
    settings = target["settings"]
    # Plain hosts are each a pool.
    where = "" if "hosts" in settings else target["host"] or settings.get("context") or settings.get("address", "")
    start = (target["name"], where)
    chosen = target["defaults"].get("partition")
    rows: list[tuple[str, ...]] = [
        (
            *start,
            _starred_if_default(pool, chosen),
            f"{pool['free_nodes']} of {pool['nodes']}",
            f"{pool['free_gpus']} of {pool['gpus']} {', '.join(pool['gpu_types'])}".strip() if pool["gpus"] else "none",
            duration(pool["time_limit"]) if pool["time_limit"] else "none",
        )
        for pool in target["partitions"]
    ]
    return rows or [(*start, "?", "?", "?", "?")]
