"""Places to run. A backend gets N nodes and starts one agent on each; the agent does the rest."""

import functools
from typing import TYPE_CHECKING

from phalanx.errors import PhalanxError

if TYPE_CHECKING:
    from phalanx.backends.base import Backend, Place

KINDS = ("local", "slurm", "kubernetes", "ray", "lepton")


@functools.cache
def at(place: "Place") -> "Backend":
    """One object for each place, so that its runs share a connection and a query."""
    if place.backend == "local":
        from phalanx.backends.local.backend import LocalBackend

        return LocalBackend(place)
    if place.backend == "slurm":
        from phalanx.backends.slurm.backend import SlurmBackend

        return SlurmBackend(place)
    if place.backend == "kubernetes":
        from phalanx.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(place)
    if place.backend == "ray":
        from phalanx.backends.ray.backend import RayBackend

        return RayBackend(place)
    if place.backend == "lepton":
        from phalanx.backends.lepton.backend import LeptonBackend

        return LeptonBackend(place)
    raise PhalanxError(f"This Phalanx has no backend named {place.backend}. Upgrade it.")
