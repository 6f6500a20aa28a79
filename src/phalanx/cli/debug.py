import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from phalanx.cli import options
from phalanx.errors import PhalanxError
from phalanx.record import breakpoints
from phalanx.record.outcome import State


def debug(
    run: options.RunName = "last",
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="Which rank. Default: each that waits, in turn.")
    ] = None,
) -> None:
    """Attach to a rank that waits at a breakpoint. Ctrl-D detaches, and the rank keeps waiting."""
    from phalanx.console import attaching
    from phalanx.console.printer import LogPrinter, follow
    from phalanx.console.report import headline
    from phalanx.runs.find import find
    from phalanx.runs.logs import LogReader

    found = find(run)
    status = found.status()
    found.backend.require("shell")
    if status.state is not State.RUNNING:
        raise PhalanxError(f"Run {found.id} is {status.state}, so no rank waits. Try `phalanx why {found.id}`.")
    if not (stops := attaching.waiting(found)):
        raise PhalanxError(f"No rank of run {found.id} waits at a breakpoint. Put breakpoint() where one should stop.")
    if not (chosen := attaching.waiting(found, rank)):
        raise PhalanxError(f"Rank {rank} does not wait, but {breakpoints.describe(stops)}.")
    if not attaching.has_terminal():
        words = attaching.attach_command(found, chosen[0])
        os.execvp(words[0], words)

    reader = LogReader(found, first_attempt=status.attempts, tail=0)
    list(reader.read_new())  # Only what is printed from here on is shown.
    printer = LogPrinter(sys.stdout, status.nodes + status.spares, fold=True)
    attacher = attaching.Attacher(found, reader, printer, rank)

    def attach_until_detached(say: Callable[[str], None]) -> None:
        attacher.attach_to_next()
        if attacher.has_detached or attacher.exit_code:
            raise typer.Exit(attacher.exit_code)

    with found.reporting_removal():
        follow(found, reader, printer, attach_until_detached)
    print(headline(found.status(), sys.stderr), file=sys.stderr)
