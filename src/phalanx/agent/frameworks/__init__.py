"""Launchers whose nodes must assemble something before the job's command starts."""

from phalanx.agent.frameworks.base import Framework
from phalanx.agent.frameworks.mpi import Mpi
from phalanx.agent.frameworks.ray import Ray
from phalanx.agent.frameworks.tensorflow import TensorFlow

BY_LAUNCHER: dict[str, type[Framework]] = {"mpi": Mpi, "ray": Ray, "tensorflow": TensorFlow}
