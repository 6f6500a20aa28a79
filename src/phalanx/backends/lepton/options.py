"""Lepton's own options of a job."""

from phalanx.job.declaration import TARGET, OptionGroup, option


class LeptonOptions(OptionGroup):
    """Lepton"""

    can_preempt: bool = option(commands=TARGET, alias=" /--no-can-preempt")
    """Lepton: it may displace other jobs."""
    can_be_preempted: bool = option(commands=TARGET, alias=" /--no-can-be-preempted")
    """Lepton: it may be displaced."""
