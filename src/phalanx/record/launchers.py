"""How the launchers differ, for clients and the leader. What each does on a node is in `agent/launchers/`."""

from typing import NamedTuple


class Traits(NamedTuple):
    starts_ranks: bool = False
    """The agents start each rank themselves. Otherwise they start one command, which may start ranks."""
    has_ranks: bool = True
    """The job has `procs_per_node` ranks on each node, each with a log of its own."""
    has_driver: bool = False
    """The command runs only on the first node, and needs every node until it ends."""
    has_services: bool = False
    """The nodes start services, and exchange what they know of them, before any worker starts."""
    head_first: bool = False
    """The first node's services must be up before the other nodes start theirs."""
    can_preload: bool = False
    """Ranks can be forked from a process that has run their imports."""
    forms_torch_group: bool = False
    """The workers are expected to meet in one `torch.distributed` group."""
    one_gpu_per_rank: bool = False
    """A node's GPUs beyond its number of ranks stand idle."""
    sets_threads: bool = False
    """The launcher itself gives each task its number of threads."""


TRAITS = {
    "torch": Traits(starts_ranks=True, can_preload=True, forms_torch_group=True, one_gpu_per_rank=True),
    "node": Traits(has_ranks=False, forms_torch_group=True),
    "torchrun": Traits(forms_torch_group=True, one_gpu_per_rank=True),
    "ray": Traits(has_ranks=False, has_driver=True, has_services=True, head_first=True, sets_threads=True),
    "mpi": Traits(starts_ranks=True, has_services=True, one_gpu_per_rank=True),
    "tensorflow": Traits(starts_ranks=True, has_services=True),
}


def traits(launcher: str) -> Traits:
    """Look up a launcher. A run that a later release stored may name one that is unknown here."""
    return TRAITS.get(launcher, Traits())
