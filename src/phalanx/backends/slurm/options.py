"""Slurm's own options of a job."""

from typing import Literal

from phalanx.job.checks import one_line, time_limit
from phalanx.job.declaration import SHAPE, TARGET, OptionGroup, option, time_option


def _sbatch_options(lines: list[str]) -> list[str]:
    from phalanx.backends.slurm import sbatch_options

    return [option for line in lines for option in sbatch_options.to_pass_on(line)]


class SlurmOptions(OptionGroup):
    """Slurm"""

    partition: str | None = option("NAME", SHAPE, alias="-p", label="Node group", names_a_pool=True, read=one_line)
    """Slurm's partition."""
    account: str | None = option("NAME", TARGET, alias="-A", read=one_line)
    """Slurm's account."""
    qos: str | None = option("NAME", TARGET, read=one_line)
    """Slurm's QOS."""
    constraint: str | None = option("FEATURES", SHAPE, read=one_line)
    """Slurm's constraint."""
    reservation: str | None = option("NAME", TARGET, read=one_line, also_on="lepton")
    """Slurm's or Lepton's reservation."""
    exclude: str | None = option("NODES", TARGET, read=one_line)
    """Slurm nodes to avoid."""
    gpu_request: Literal["gpus-per-node", "gres", "none"] | None = option("HOW", TARGET)
    """Ask for GPUs by gres or gpus-per-node, or by none for whole nodes. Default: what the site accepts."""
    allocation_time: float | None = time_option(TARGET, read=time_limit)
    """Ask Slurm for this much time per allocation. At its end, the job saves and is queued again."""
    sbatch: list[str] = option("OPTION", SHAPE, check=_sbatch_options, adds=True, joins_defaults=True)
    """Any other sbatch option, as in --sbatch=--exclusive."""


class SlurmSettings(OptionGroup):
    cluster: str | None = option("NAME")
    """Slurm: one of a site's clusters, as for sbatch -M. Default: the login host's."""
