"""The loop of steps.py under Ray Train, with two workers."""

import sys
import tempfile

import ray.train
import steps
from ray.train.torch import TorchTrainer

ray.cloudpickle.register_pickle_by_value(steps)
folder, count = sys.argv[1], int(sys.argv[2])
with tempfile.TemporaryDirectory() as storage:
    ray.init(num_cpus=4, include_dashboard=False)
    TorchTrainer(
        lambda: steps.train(folder, count),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=storage, failure_config=ray.train.FailureConfig(max_failures=1)),
    ).fit()
