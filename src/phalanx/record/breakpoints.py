"""Which ranks wait at a debugger's prompt, according to an attempt's events."""

from collections.abc import Iterable
from typing import NamedTuple

from phalanx.record.files import Json
from phalanx.record.words import numbered

ATTACH = "--attach-to-breakpoint"
"""As the command of a node's shell, and followed by a stop's number, this joins that prompt."""


class Stop(NamedTuple):
    """One process's stay in the debugger, which may take many steps."""

    node: int
    number: int
    """It counts the stops on that node in the attempt."""
    rank: int | None
    place: str
    times_left: int = 0
    """How often someone has attached and detached again."""

    @property
    def who(self) -> str:
        return f"the command on node {self.node}" if self.rank is None else f"rank {self.rank}"


def waiting(events: Iterable[Json]) -> list[Stop]:
    """List the stops that have not ended, lowest rank first."""
    stops = {}
    for event in events:
        if event.get("event") == "breakpoint":
            stops[event["node"], event["number"]] = Stop(*(event[name] for name in Stop._fields))
        elif event.get("event") == "continued":
            stops.pop((event["node"], event["number"]), None)
        elif event.get("event") == "stopping":
            return []
    return sorted(stops.values(), key=lambda stop: (stop.rank or 0, stop.node, stop.number))


def describe(stops: list[Stop]) -> str:
    ranks = {stop.rank for stop in stops if stop.rank is not None}
    has_ranks = all(stop.rank is not None for stop in stops)
    names = ranks if has_ranks else {stop.node for stop in stops}
    places = list(dict.fromkeys(stop.place for stop in stops))
    who = numbered("rank" if has_ranks else "node", names) + (" waits" if len(names) == 1 else " wait")
    return f"{who} at a breakpoint at {places[0]}" + (" and elsewhere" if places[1:] else "")
