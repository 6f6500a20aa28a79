import time
from typing import Annotated

import typer

from phalanx.console import terminal
from phalanx.record.words import duration

_SHOWN = 20


def ls(
    show_all: Annotated[
        bool, typer.Option("--all", "-a", help=f"List all runs, not just the newest {_SHOWN}.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for all runs.")] = False,
) -> None:
    """List runs, newest first."""
    from phalanx.runs.find import all_runs
    from phalanx.runs.run import statuses

    runs, problems = all_runs()
    for problem in problems:
        terminal.warning(problem)
    if as_json:
        return terminal.print_json([status.to_json() for status in statuses(runs)])
    if not runs:
        return terminal.notice("no runs yet; start one with `phalanx run train.py`")
    shown = [run for index, run in enumerate(runs) if show_all or index < _SHOWN or not run.launch.result_file.exists()]
    now = time.time()
    rows = [
        (
            status.id,
            status.name if len(status.name) <= 32 else status.name[:31] + "…",
            terminal.paint(status.state, terminal.STATE_COLOURS[status.state]),
            status.target,
            f"{status.nodes}x{status.procs_per_node}",
            duration(round(now - status.created)).split()[0] + " ago",
            duration((status.ended or now) - status.created) if status.ended or status.state.live else "",
            status.cause.message if status.cause else status.reason or "",
        )
        for status in statuses(shown)
    ]
    terminal.print_table(("ID", "NAME", "STATE", "ON", "SIZE", "CREATED", "TIME", "NOTE"), rows)
    if len(shown) < len(runs):
        terminal.notice(f"{len(runs) - len(shown):,} older runs are not shown; add --all")
    return None
