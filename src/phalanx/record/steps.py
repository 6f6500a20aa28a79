"""When an attempt took its first step and its last."""

from typing import NamedTuple

SIGNS = ("collective", "report", "optimizer")
"""What can show a step, weakest first. Start-up has collectives too, so they count only where nothing else does."""


class Steps(NamedTuple):
    sign: str = SIGNS[0]
    first: float | None = None
    """It is None until the first step, as when an optimizer has only been made."""
    last: float | None = None

    def merged(self, other: "Steps") -> "Steps":
        if self.sign != other.sign:
            return max(self, other, key=lambda steps: SIGNS.index(steps.sign))
        times = [time for time in (self.first, self.last, other.first, other.last) if time is not None]
        return Steps(self.sign, min(times, default=None), max(times, default=None))

    def shifted(self, seconds: float) -> "Steps":
        if self.first is None or self.last is None:
            return self
        return Steps(self.sign, self.first + seconds, self.last + seconds)
