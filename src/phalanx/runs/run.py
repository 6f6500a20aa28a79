"""A handle on one run."""

import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from phalanx import backends
from phalanx.backends.base import Backend, Presence, Sighting
from phalanx.errors import PhalanxError
from phalanx.record import FORMAT
from phalanx.record.files import Json, read_json
from phalanx.record.folder import Launch, RunFolder
from phalanx.record.outcome import State
from phalanx.runs.status import Status, derive

POLL_INTERVAL = 0.05
_TEARDOWN_TIMEOUT = 30.0
_STACKS_TIMEOUT = 20.0


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    header: Json

    @classmethod
    def open(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        header = read_json(folder.header_file) or {}
        if isinstance(header.get("format"), int) and header["format"] > FORMAT:
            raise PhalanxError(
                f"Run {folder.id} was made by a newer Phalanx (format {header['format']}). Upgrade to read it."
            )
        if not {"format", "name", "target", "created"} <= header.keys():
            raise PhalanxError(f"{folder.header_file} is missing or damaged. The run's files are still in {path}.")
        return cls(folder, header)

    @property
    def id(self) -> str:
        return self.folder.id

    @property
    def name(self) -> str:
        return str(self.header["name"])

    @property
    def backend(self) -> Backend:
        return backends.for_target(self.header["target"])

    @property
    def record(self) -> RunFolder:
        return self.backend.reach(self.folder)

    @property
    def launch(self) -> Launch:
        """The newest submission."""
        record = self.record
        return next(reversed(record.launches()), record.launch(1))

    def status(self) -> Status:
        return statuses([self])[0]

    def sighting(self) -> Sighting:
        return self.backend.poll([self.launch])[0]

    def is_gone(self) -> bool:
        """Whether the scheduler holds nothing of this run any more. After a result, allow for its teardown."""
        deadline = time.monotonic() + _TEARDOWN_TIMEOUT
        while (presence := self.sighting().presence) is not Presence.GONE:
            finished = self.launch.result() is not None
            if presence is Presence.UNREACHABLE or not finished or time.monotonic() > deadline:
                return finished
            time.sleep(POLL_INTERVAL / 5)
        return True

    def wait(self, timeout: float | None = None) -> Status:
        """The status once the run has ended and its processes are gone, or at the timeout."""
        began = time.monotonic()
        while (status := self.status()).state.live:
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                return status
            time.sleep(min(0.5, POLL_INTERVAL + waited / 100))
        self.is_gone()
        return self.status()

    def cancel(self, at_once: bool = False) -> None:
        """Ask for the run to end, within its grace or `at_once`. `wait` tells when it has."""
        if self.launch.result() is None:
            self.backend.cancel(self.launch, at_once)

    def stacks(self) -> Json:
        status = self.status()
        if status.state is not State.RUNNING:
            raise PhalanxError(f"Run {self.id} is {status.state}, so no rank has a stack. Try `phalanx why {self.id}`.")
        request = self.launch.stack_requests / f"{os.urandom(6).hex()}.request"
        self.backend.post(self.launch, request)
        deadline = time.monotonic() + _STACKS_TIMEOUT
        while (answer := read_json(request.with_suffix(".json"))) is None:
            if time.monotonic() > deadline or not self.status().state.live:
                raise PhalanxError(f"Node 0 of run {self.id} did not answer. See `phalanx status {self.id}`.")
            time.sleep(POLL_INTERVAL)
        return answer

    def remove(self, even_if_unreachable: bool = False) -> None:
        """Delete the run with its outputs. Links are removed, never followed."""
        if not self.is_gone() and not (even_if_unreachable and self.sighting().presence is Presence.UNREACHABLE):
            raise PhalanxError(f"Run {self.id} may still be at work. Cancel it first, or add --force.")
        doomed = self.folder.path.rename(self.folder.path.with_name(f".removed-{self.id}"))
        for parent, folders, _ in os.walk(doomed):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(0o700)
        shutil.rmtree(doomed)


def statuses(runs: Sequence[Run]) -> list[Status]:
    """One query to each target, about only those runs that have no result yet."""
    launches = [run.launch for run in runs]
    open_by_target: dict[str, list[Launch]] = {}
    for run, launch in zip(runs, launches, strict=True):
        if not launch.result_file.exists():
            open_by_target.setdefault(run.header["target"], []).append(launch)
    sightings: dict[Launch, Sighting] = {}
    for target, asked in open_by_target.items():
        sightings.update(zip(asked, backends.for_target(target).poll(asked), strict=True))
    return [derive(run.header, launch, sightings.get(launch)) for run, launch in zip(runs, launches, strict=True)]
