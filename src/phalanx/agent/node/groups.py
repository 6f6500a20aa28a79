"""Telling, from what one node's probes report, whether its processes are in a group with the whole job."""

import time

from phalanx.agent.control.messages import GroupsSeen
from phalanx.agent.control.topology import Topology
from phalanx.agent.node.probes import Probe

_MEMBERS_REPORT_WITHIN = 1.0


class Groups:
    def __init__(self, topology: Topology, has_ranks: bool) -> None:
        self._has_ranks = has_ranks
        self._has_other_nodes = topology.node_count > 1
        self._whole_size = topology.world_size if has_ranks else topology.node_count
        self._ranks: dict[int, dict[Probe, int]] = {}
        """For each size of group, the processes that have been in one, with their ranks."""
        self._in_whole_group: set[tuple[Probe, int]] = set()

    def formed(self, probe: Probe, size: int, rank: int) -> None:
        ranks = self._ranks.setdefault(size, {})
        ranks[probe] = rank
        if size >= self._whole_size:
            self._in_whole_group.add((probe, size))
        # The size proves nothing if all the ranks are here. Those of an earlier program are not this group's.
        lately = time.monotonic() - _MEMBERS_REPORT_WITHIN
        members = [each for each in ranks if each.channel.open or each.closed_at > lately]
        if self._has_other_nodes and len({ranks[each] for each in members}) == size:
            self._in_whole_group -= {(each, size) for each in members}

    def summary(self, probes: list[Probe]) -> GroupsSeen:
        """Processes that have other means to work together, such as Horovod's, are left out."""
        judged = {probe for probe in probes if not probe.has_other_transport}
        together = {probe for probe, _ in self._in_whole_group}
        trainers = {probe for probe in judged if probe.has_stepped}
        return GroupsSeen(
            uses_torch=any(probe.uses_torch for probe in judged),
            largest_group=max((size for size, ranks in self._ranks.items() if judged & ranks.keys()), default=0),
            in_whole_group=bool(together),
            trained_together=bool(trainers & together),
            trained_apart=len({probe.rank if self._has_ranks else None for probe in trainers - together}),
        )
