"""From what the processes on two nodes do, to the warning that they trained apart."""

from types import SimpleNamespace

import pytest

from phalanx.agent.control import apart
from phalanx.agent.control.topology import Topology
from phalanx.agent.node.groups import Groups
from phalanx.agent.node.probes import Probe
from phalanx.record.job import Job


def process(group=None, steps=True, torch=True, earlier=False, horovod=False):
    """`group` is the process's rank in its group, and that group's size."""
    return SimpleNamespace(group=group, steps=steps, torch=torch, earlier=earlier, horovod=horovod)


def verdict(launcher, nodes, succeeded=True):
    job = Job(["true"], launcher=launcher, nodes=2)
    seen = []
    for node, processes in enumerate(nodes):
        groups, probes = Groups(Topology.fixed(job), job.has_ranks), []
        for each in processes:
            probe = Probe(SimpleNamespace(open=True), rank=node, uses_torch=each.torch, has_stepped=each.steps)
            probe.has_other_transport = each.horovod
            probes.append(probe)
            if each.group:
                groups.formed(probe, size=each.group[1], rank=each.group[0])
            probe.channel.open = not each.earlier
        seen.append(groups.summary(probes))
    return "at once" if apart.is_sure(seen) else "at the end" if apart.is_likely(job, seen, succeeded) else None


def alike(*processes):
    return [processes, processes]


PREPARING = process((0, 1), steps=False, earlier=True)
CASES = {
    "one group": ([[process((0, 2))], [process((1, 2))]], None),
    "two ranks a node in one group": ([[process((0, 4)), process((1, 4))], [process((2, 4)), process((3, 4))]], None),
    "no group": (alike(process()), "at once"),
    "a group of one each": (alike(process((0, 1))), "at once"),
    "a group each, as large as the job": (alike(process((0, 2)), process((1, 2))), "at once"),
    "a group each, and no optimizer": (alike(process((0, 2), steps=False), process((1, 2), steps=False)), "at the end"),
    "a preparing step first": ([[PREPARING, process((0, 2))], [PREPARING, process((1, 2))]], None),
    "two programs, with the nodes' ranks swapped": (
        [[process((0, 2), earlier=True), process((1, 2))], [process((1, 2), earlier=True), process((0, 2))]],
        None,
    ),
    "a joint check, and then no group": (
        [[process((0, 2), steps=False), process()], [process((1, 2), steps=False), process()]],
        "at once",
    ),
    "a helper with a model of its own": ([[process((0, 2)), process()], [process((1, 2)), process()]], None),
    "no torch": (alike(process(steps=False, torch=False)), None),
    "no Python": (alike(), None),
    "Horovod": (alike(process(horovod=True)), None),
}


@pytest.mark.parametrize("launcher", ["torch", "torchrun", "node", "mpi"])
@pytest.mark.parametrize(("nodes", "expected"), CASES.values(), ids=CASES)
def test_the_verdict(launcher, nodes, expected):
    assert verdict(launcher, nodes) == expected


@pytest.mark.parametrize(
    ("launcher", "succeeded", "expected"),
    [("torch", True, "at the end"), ("torch", False, None), ("node", True, None), ("mpi", True, None)],
)
def test_torch_with_no_group_and_no_optimizer_is_suspect_only_in_ranks_that_finish(launcher, succeeded, expected):
    assert verdict(launcher, alike(process(steps=False)), succeeded) == expected
