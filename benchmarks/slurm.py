"""From submission to every rank's first step on 2 nodes. Run it on a login host, with TMPDIR on shared storage."""

import subprocess
import sys
from functools import partial

from measure import PHALANX, compare, started


def commands(procs):
    job = ["steps.py", "{folder}", 1]
    sbatch = ["sbatch", "--nodes=2", f"--cpus-per-task={procs}", "--wait", "--output={folder}/slurm.out"]
    return {
        "phalanx": [*PHALANX, "--on=slurm", "--nodes=2", f"--procs-per-node={procs}", *job],
        "sbatch+srun+torchrun": [*sbatch, "torchrun.sbatch", procs, *job],
        "submitit": [sys.executable, "steps_on_submitit.py", "{folder}", procs],
    }


def seconds_to_start(command, ranks):
    with started(command) as contender:
        last = contender.first_steps(ranks)[-1]
        contender.finish()
    # The next contender must not wait behind this one's teardown.
    while subprocess.check_output(["squeue", "--me", "--noheader"]):
        pass
    return last.time - contender.began


for procs in (1, 4):
    measures = {name: partial(seconds_to_start, command, 2 * procs) for name, command in commands(procs).items()}
    compare(f"Submission to first step, 2 nodes x {procs}", "s", measures, rounds=3, baseline="sbatch+srun+torchrun")
