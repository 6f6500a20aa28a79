import contextlib
import gc
from typing import Annotated

import typer

from phalanx.cli import options
from phalanx.console import terminal
from phalanx.console.run_table import print_runs
from phalanx.errors import RunRemoved
from phalanx.home import runs_dir
from phalanx.record.files import Json
from phalanx.record.words import counted, size
from phalanx.runs import disk
from phalanx.runs.run import Run
from phalanx.runs.selection import Filter, select

_SHOWN = 20


def ls(
    states: options.States = None,
    targets: options.Targets = None,
    names: options.Names = None,
    older_than: options.OlderThan = None,
    newer_than: options.NewerThan = None,
    with_disk: Annotated[bool, typer.Option("--disk", help="Measure each run's disk use, on clusters too.")] = False,
    show_all: Annotated[
        bool, typer.Option("--all", "-a", help=f"List all runs, not just the newest {_SHOWN}.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for all runs that match.")] = False,
) -> None:
    """List runs, newest first, with the settings in which they differ."""
    gc.disable()  # The collector would go over thousands of runs' statuses again and again, and free none.
    runs, listing = select(Filter.parse(states, targets, names, older_than, newer_than))
    for problem in listing.problems:
        terminal.warning(problem)
    unfinished = {run.id for run in listing.unfinished}
    shown = [run for at, run in enumerate(runs) if show_all or as_json or at < _SHOWN or run["id"] in unfinished]
    used = _measure(shown) if with_disk else None
    if as_json:
        terminal.print_json(runs if used is None else [run | {"disk_bytes": used.get(run["id"])} for run in runs])
    elif not (listing.ended or listing.unfinished):
        terminal.notice("no runs yet; start one with `phalanx run train.py`")
    elif not runs:
        terminal.notice("no run matches")
    else:
        print_runs(shown, used)
        if used:
            terminal.notice(f"{size(sum(used.values()))} in {counted(len(used), 'run')}")
        if len(shown) < len(runs):
            terminal.notice(f"{len(runs) - len(shown):,} older runs are not shown; add --all")


def _measure(statuses: list[Json]) -> dict[str, int]:
    runs = []
    for status in statuses:
        with contextlib.suppress(RunRemoved):
            runs.append(Run.open(runs_dir() / status["id"]))
    use = disk.measure(runs)
    for why in dict.fromkeys(use.unanswered.values()):
        terminal.warning(why)
    return use.of_run
