"""Warning of ranks or nodes that should have trained in one process group, and did not."""

from collections.abc import Collection

from phalanx.agent.control.messages import GroupsSeen
from phalanx.agent.control.topology import Topology
from phalanx.record.job import Job
from phalanx.record.launchers import traits
from phalanx.record.words import numbered

_FOR_SCRIPTS = "init_process_group() with no rank or world_size, to take both from the environment"
_FOR_LAUNCHERS = "Give the command's launcher $NNODES, $NODE_RANK, $MASTER_ADDR and $MASTER_PORT"


def is_sure(nodes: Collection[GroupsSeen]) -> bool:
    """A small group alone may be a preparing step. Optimizers that step in several places are not."""
    return sum(each.trained_apart for each in nodes) > 1 and not any(each.trained_together for each in nodes)


def is_likely(job: Job, nodes: Collection[GroupsSeen], succeeded: bool) -> bool:
    """Judge an attempt that has ended."""
    if any(each.in_whole_group for each in nodes):
        return False
    # Without a group, a failed job just did not get that far, and a once-a-node command may need none.
    needs_one = succeeded and job.has_ranks and traits(job.launcher).forms_torch_group
    return any(each.largest_group or (needs_one and each.uses_torch) for each in nodes)


def warning(job: Job, topology: Topology, nodes: Collection[GroupsSeen]) -> str | None:
    """Word the warning, unless the job has nobody to train apart from."""
    expected = topology.world_size if job.has_ranks else topology.node_count
    if expected == 1 or traits(job.launcher).has_driver:
        return None
    largest = max(each.largest_group for each in nodes)
    formed = f"the largest process group had {largest}" if largest else "no process group was formed"
    if any(each.in_whole_group for each in nodes):
        formed = "only processes that did not train were in one"
    elif largest >= expected:
        formed += ", all on one node"
    if job.has_ranks:
        what, remedy = f"{numbered('rank', range(expected))} never formed one group of {expected}", "Call"
    else:
        what, remedy = f"{numbered('node', topology.nodes)} never formed one group", f"{_FOR_LAUNCHERS}, and call"
    if not largest and not any(each.trained_apart for each in nodes):
        # A script that finds too few GPUs, say, often prints that and exits with 0.
        return (
            f"{what} ({formed}), and no optimizer step was seen. If the script ended early, `phalanx logs` may say "
            f"why. Otherwise they trained apart. {remedy} {_FOR_SCRIPTS}"
        )
    return f"{what} ({formed}), so they trained apart. {remedy} {_FOR_SCRIPTS}"
