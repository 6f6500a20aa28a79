"""Run one PyTorch training job on many nodes, and keep it running."""

# This file travels to the nodes and is loaded by every process of a job, so it imports nothing until asked.
__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from phalanx import data, train
    from phalanx.errors import PhalanxError, RunFailed
    from phalanx.experiment.configs import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from phalanx.experiment.executors import (
        Executor,
        KubernetesExecutor,
        LeptonExecutor,
        LocalExecutor,
        LocalTunnel,
        RayExecutor,
        SlurmExecutor,
        SSHTunnel,
    )
    from phalanx.experiment.experiment import Experiment, run
    from phalanx.experiment.result import Result
    from phalanx.experiment.tasks import Partial, Script
    from phalanx.experiment.trainer import TorchTrainer
    from phalanx.train import Checkpoint

_MODULES = {
    "errors": "PhalanxError RunFailed",
    "experiment.configs": "CheckpointConfig FailureConfig RunConfig ScalingConfig",
    "experiment.executors": "Executor KubernetesExecutor LeptonExecutor LocalExecutor RayExecutor SlurmExecutor "
    "LocalTunnel SSHTunnel",
    "experiment.experiment": "Experiment run",
    "experiment.result": "Result",
    "experiment.tasks": "Partial Script",
    "experiment.trainer": "TorchTrainer",
    "train": "Checkpoint",
}
__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "Executor",
    "Experiment",
    "FailureConfig",
    "KubernetesExecutor",
    "LeptonExecutor",
    "LocalExecutor",
    "LocalTunnel",
    "Partial",
    "PhalanxError",
    "RayExecutor",
    "Result",
    "RunConfig",
    "RunFailed",
    "SSHTunnel",
    "ScalingConfig",
    "Script",
    "SlurmExecutor",
    "TorchTrainer",
    "data",
    "run",
    "train",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in ("data", "train"):
        return import_module(f"phalanx.{name}")
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f"phalanx.{module}"), name)
    raise AttributeError(f"module 'phalanx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
