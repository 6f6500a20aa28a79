"""Giving this terminal to a rank that waits at a breakpoint, between the polls of a follower."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable

from phalanx.console.printer import LogPrinter
from phalanx.errors import PhalanxError
from phalanx.record import breakpoints
from phalanx.record.breakpoints import Stop
from phalanx.runs.logs import LogReader
from phalanx.runs.run import Run


def has_terminal() -> bool:
    """Whether this process may read a terminal. One that a shell has put in the background would be stopped."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return os.isatty(0)


def waiting(run: Run, rank: int | None = None) -> list[Stop]:
    attempts = [each for each in run.launch.attempts()[-1:] if not each.outcome()]
    stops = breakpoints.waiting(event for attempt in attempts for event in attempt.events())
    return [stop for stop in stops if rank in (None, stop.rank)]


def attach_command(run: Run, stop: Stop) -> list[str]:
    return run.backend.exec_command(run.launch, stop.node, [breakpoints.ATTACH, str(stop.number)])


class Attacher:
    """Attaches to one waiting rank after another. The log is held back meanwhile, so that the prompt stays whole."""

    def __init__(self, run: Run, reader: LogReader, printer: LogPrinter, rank: int | None = None) -> None:
        self._run = run
        self._reader = reader
        self._printer = printer
        self._rank = rank
        self._last: tuple[int, int, int] | None = None
        self._times_left = 0
        self.exit_code = 0
        """That of the last command that attached."""
        self.has_detached = False
        """The user has left a rank at its prompt."""

    def attach_to_next(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        if not has_terminal() or not (stops := waiting(self._run, self._rank)):
            return
        attempt = len(self._run.record.attempts())
        # Nothing is attached to while the last one waits: it was left on purpose, or the record is behind.
        if last := next((stop for stop in stops if (attempt, stop.node, stop.number) == self._last), None):
            self.has_detached = last.times_left > self._times_left
            return
        stop = stops[0]
        self._last, self._times_left = (attempt, stop.node, stop.number), stop.times_left
        self._printer.show(self._reader.read_new())
        self._printer.close()
        try:
            self.exit_code = _on_terminal(attach_command(self._run, stop), meanwhile)
        except PhalanxError as error:  # The run is still worth following.
            self._printer.say(f"could not attach to {stop.who}: {error}")
            self.exit_code = 2


def _on_terminal(command: list[str], meanwhile: Callable[[], None]) -> int:
    """Run a command whose Ctrl-C is its own. It writes to the terminal even if the log goes to a file."""
    screen = 2 if os.isatty(2) else 0
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
        process = cleanup.enter_context(subprocess.Popen(command, stdout=screen, stderr=screen))
        cleanup.callback(process.terminate)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.1)
            meanwhile()
