"""Recording an attempt's first and latest step in few events, since every `status` reads them all."""

from collections.abc import Callable

from phalanx.record.steps import Steps

_SHORTEST_PAUSE = 3.0
_SHORTEST_REFRESH = 60.0


class StepLog:
    """All times are on the leader's clock."""

    def __init__(self, event: Callable[..., None]) -> None:
        self._event = event
        self._steps = self._written = Steps()
        self._ongoing = False
        self._longest_gap = 0.0

    def heard(self, steps: Steps) -> None:
        before, self._steps = self._steps, self._steps.merged(steps)
        sign, first, last = self._steps
        if sign != before.sign:
            self._longest_gap = 0.0
            self._write(ongoing=first is not None)
        elif first is not None and last is not None and last != before.last:
            self._longest_gap = max(self._longest_gap, last - (before.last or last))
            # The refresh bounds what is lost if all agents die at once.
            if not self._ongoing or last - (self._written.last or last) > max(_SHORTEST_REFRESH, (last - first) / 10):
                self._write(ongoing=True)

    def advance(self, now: float) -> None:
        """Note a pause. It must be twice any earlier one, or slow steps would each make two events."""
        if self._ongoing and now - (self._steps.last or now) > max(_SHORTEST_PAUSE, 2 * self._longest_gap):
            self._write(ongoing=False)

    def close(self) -> None:
        if self._ongoing:
            self._write(ongoing=False)

    def _write(self, ongoing: bool) -> None:
        self._written, self._ongoing = self._steps, ongoing
        self._event("steps", **self._steps._asdict(), ongoing=ongoing)
