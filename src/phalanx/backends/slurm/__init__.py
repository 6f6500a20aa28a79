"""Slurm, through its own commands on a login host. `phalanx.agent.slurm` is the part that runs inside the job."""
