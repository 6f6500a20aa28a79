"""steps.py as one Slurm task a rank: `steps_on_submitit.py FOLDER PROCS_PER_NODE`."""

import sys
import time

import submitit


def rank(folder):
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    import steps

    steps.dist.init_process_group("gloo")
    steps.train(folder, 1)
    steps.dist.destroy_process_group()
    time.sleep(0.1)


executor = submitit.SlurmExecutor(sys.argv[1])
executor.update_parameters(nodes=2, ntasks_per_node=int(sys.argv[2]), time=10)
executor.submit(rank, sys.argv[1]).results()
