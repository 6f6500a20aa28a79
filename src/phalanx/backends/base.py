"""The seam between runs and the places where they run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from phalanx.record.folder import Launch, RunFolder
from phalanx.record.job import Job

if TYPE_CHECKING:
    from phalanx.job.spec import JobSpec


@dataclass(frozen=True)
class Capacity:
    gpus_per_node: int
    """The most GPUs that one node can have."""


@dataclass(frozen=True)
class Plan:
    """Exactly what will be submitted. A dry run prints this object, and a real one submits it."""

    launch: Launch
    job: Job
    request: list[str]
    """The command that hands the job to the scheduler."""
    agents: list[list[str]]
    """The command that starts each node's agent."""
    warnings: list[str] = field(default_factory=list)


class Presence(Enum):
    WAITING = auto()
    PLACED = auto()
    GONE = auto()
    UNREACHABLE = auto()


@dataclass(frozen=True)
class Sighting:
    """The scheduler's word on a launch. It never says how the job went: only the run folder does."""

    presence: Presence
    reason: str | None = None


class Backend(ABC):
    stops_with_client: bool
    """Whether Ctrl-C in `phalanx run` cancels the run, rather than just ceasing to follow it."""

    @abstractmethod
    def capacity(self) -> Capacity: ...

    @abstractmethod
    def plan(self, spec: "JobSpec", job: Job, launch: Launch, capacity: Capacity) -> Plan:
        """Make the choices that `spec` left open, or refuse it. Changes nothing."""

    @abstractmethod
    def submit(self, plan: Plan) -> None:
        """Hand over a launch whose folder is complete, and record a handle in it."""

    @abstractmethod
    def poll(self, launches: Sequence[Launch]) -> list[Sighting]:
        """One query for all of them."""

    @abstractmethod
    def reach(self, run: RunFolder) -> RunFolder:
        """The run's record, up to date, in a folder that this machine can read."""

    @abstractmethod
    def post(self, launch: Launch, request: Path) -> None:
        """Create an empty file in the launch's folder, where the leader looks for requests."""

    @abstractmethod
    def cancel(self, launch: Launch, at_once: bool) -> None: ...

    @abstractmethod
    def exec_command(self, launch: Launch, node: int, command: Sequence[str]) -> list[str]:
        """A local command that runs `command` (a shell if empty) on a node, with the job's environment."""
