"""Every path in a run folder. docs/internals/run-folder.md describes what the files hold."""

import contextlib
import errno
import fnmatch
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phalanx.record import reserve, shared_fs
from phalanx.record.files import Json, append_json, read_json, read_json_lines
from phalanx.record.job import Job
from phalanx.record.outcome import Cause, Outcome, State

RESERVED_NAMES = ("run.json", "copied.json", "token", "work", "checkpoints", "launches", "attempts")
"""All that Phalanx keeps at the top of a run folder."""
_TAIL_BYTES = 16384
_TAIL_LINES = 20


class DamagedFile(OSError):
    """A file that the run cannot do without is torn, or has gone with a run that is being removed."""


class _Child:
    """An attribute that gives the path of a fixed name in its owner's folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder | Launch | Attempt | None", owner: type) -> Path:
        return Path(self._name) if folder is None else folder.path / self._name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    header_file = _Child("run.json")
    token_file = _Child("token")
    work_dir = _Child("work")
    checkpoint_dir = _Child("checkpoints")

    @property
    def id(self) -> str:
        return self.path.name

    def work_dir_of(self, job: Job) -> Path:
        """Give the folder in which the job's ranks start."""
        return Path(job.source_dir) if job.in_place and job.source_dir else self.work_dir

    def launch(self, number: int) -> "Launch":
        return Launch(self, number)

    def launches(self) -> list["Launch"]:
        return [self.launch(number) for number in _numbers(self.path / "launches")]

    def attempt(self, number: int) -> "Attempt":
        return Attempt(self, number)

    def attempts(self, claimed_only: bool = True) -> list["Attempt"]:
        """List the attempts, oldest first. A script that runs without Phalanx leaves one that no leader has claimed."""
        found = (self.attempt(number) for number in _numbers(self.path / "attempts"))
        return [attempt for attempt in found if not claimed_only or shared_fs.exists(attempt.claim_file)]


@dataclass(frozen=True)
class Launch:
    """One submission of a run: the first, or a `resume`."""

    run: RunFolder
    number: int

    request_file = _Child("launch.json")
    code_archive = _Child("code.tar")
    diff_file = _Child("uncommitted.diff")
    unpacked_marker = _Child("unpacked")
    runtime_dir = _Child("runtime")
    handle_file = _Child("handle.json")
    manifest_file = _Child("job.yaml")
    leader_file = _Child("leader.json")
    submission_file = _Child("submission.json")
    vacate_file = _Child("vacate.json")
    waiting_file = _Child("waiting.json")
    held_file = _Child("held.json")
    call_file = _Child("call.pickle")
    agent_log = _Child("agents.log")
    cancel_file = _Child("cancel")
    kill_file = _Child("kill")
    stack_requests = _Child("stack-requests")
    scale_requests = _Child("scale-requests")
    leaders_dir = _Child("leaders")
    notices_dir = _Child("notices")
    reserve_file = _Child("reserve")
    result_file = _Child("result.json")

    @classmethod
    def at(cls, path: Path) -> "Launch":
        return cls(RunFolder(path.parent.parent), int(path.name))

    @property
    def path(self) -> Path:
        return self.run.path / "launches" / str(self.number)

    @property
    def added_folder(self) -> Path:
        """The folder that submitting this launch creates. The first launch creates the whole run's."""
        return self.run.path if self.number == 1 else self.path

    @property
    def secrets_file(self) -> Path:
        """This lies outside the run's folder, which people copy and share."""
        return self.run.path.parent / ".secrets" / f"{self.run.id}-{self.number}"

    def runtime_command(self, python: str, *arguments: str) -> list[str]:
        """Make the command that runs the launch's runtime, isolated from the job's own packages."""
        return [python, "-I", "-S", str(self.runtime_dir), *arguments]

    def scale_request(self, nodes: int) -> Path:
        """Name a new, empty file that asks for this size. The latest such request holds."""
        return self.scale_requests / f"{time.time_ns()}-{nodes}"

    def node_file(self, node: int) -> Path:
        return self.path / f"node-{node}.json"

    def unreachable_file(self, node: int) -> Path:
        return self.path / f"unreachable-{node}.json"

    def given_back_file(self, node: int | None = None) -> Path:
        return self.path / ("given-back.json" if node is None else f"given-back-{node}.json")

    def reserve_for(self, request: Path) -> Path:
        """An empty file, which a client renames to make this request when it can create none."""
        return self.path / f"reserve-{request.name}"

    def reserves(self) -> list[Path]:
        return [self.reserve_file, self.reserve_for(self.cancel_file), self.reserve_for(self.kill_file)]

    def ask_to_cancel(self) -> None:
        try:
            shared_fs.retried(self.cancel_file.touch)()
        except OSError:
            self.reserve_for(self.cancel_file).rename(self.cancel_file)

    def is_cancelled(self) -> bool:
        return shared_fs.exists(self.cancel_file)

    def has_ended(self) -> bool:
        """Whether it has a result, even a damaged one."""
        return shared_fs.exists(self.result_file)

    def last_of_log(self) -> str:
        """Read the last lines that the scheduler and the agents printed."""
        with contextlib.suppress(OSError), self.agent_log.open("rb") as log:
            log.seek(max(0, self.agent_log.stat().st_size - _TAIL_BYTES))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
        return ""

    def request(self) -> Json:
        return read_json(self.request_file) or {}

    def job(self) -> Job:
        if "job" not in (request := self.request()):
            raise DamagedFile(errno.ENODATA, "missing or damaged", str(self.request_file))
        return Job.from_json(request["job"])

    def known_job(self) -> Job:
        """Give the job, or if its file is torn the defaults in the shape that the events show. Start none from this."""
        try:
            return self.job()
        except DamagedFile:
            events = {event.get("event"): event for attempt in self.attempts() for event in attempt.events()}
            nodes = len(events.get("joined", {}).get("agents", [])) or 1
            return Job([], nodes=nodes, procs_per_node=len(events.get("running", {}).get("pids", [])) // nodes or 1)

    def attempts(self) -> list["Attempt"]:
        return [a for a in self.run.attempts() if a.claim().get("launch") == self.number]

    def result(self) -> Outcome | None:
        return _read_outcome(self.result_file)

    def conclude(self, result: Outcome) -> None:
        """Record the end of the launch, unless someone else already has."""
        self.create_even_if_full(self.result_file, result.to_json())
        self.forget_secrets()
        for unused in self.reserves():
            with contextlib.suppress(OSError):
                unused.unlink()

    def fail(self, cause: Cause) -> None:
        self.conclude(Outcome(State.FAILED, time.time(), cause))

    def forget_secrets(self) -> None:
        # Inside a container the file is a mount point.
        with contextlib.suppress(OSError):
            shared_fs.remove(self.secrets_file)

    def create_even_if_full(self, path: Path, value: Json) -> bool:
        return reserve.create_json_with(self.reserve_file, path, value)

    # Each of these files belongs to one backend. They are here because backends of other packages may use the names.
    batch_script = _Child("job.sbatch")
    controller_file = _Child("controller.json")
    avoided_file = _Child("avoided.json")
    told_marker = _Child("told")
    packet_file = _Child("packet.tar.gz")
    lent_file = _Child("lent.json")
    heard_file = _Child("heard.json")
    ended_file = _Child("ended.json")

    def door_file(self, node: int) -> Path:
        return self.path / f"door-{node}.json"

    def seat_file(self, allocation: str, node: int) -> Path:
        return self.path / "seats" / f"{allocation}-{node}"


@dataclass(frozen=True)
class Attempt:
    """One start of all ranks. Numbers run on from 1 across launches."""

    run: RunFolder
    number: int

    claim_file = _Child("claim.json")
    events_file = _Child("events.jsonl")
    outcome_file = _Child("outcome.json")
    progress_file = _Child("progress.json")
    batch_file = _Child("batch.json")
    returned_file = _Child("returned.pickle")
    hooks_dir = _Child("hooks")
    reserve_file = _Child(".reserve")

    @property
    def path(self) -> Path:
        return self.run.path / "attempts" / str(self.number)

    def raised_file(self, rank: int) -> Path:
        return self.path / f"raised-{rank}.pickle"

    def log_file(self, source: str, index: int) -> Path:
        """`source` is "rank", "node" (a launcher or the fork server) or "setup"."""
        return self.path / f"{source}-{index}.log"

    def error_file(self, rank: int) -> Path:
        """Where torch's `@record` writes, as under torchrun."""
        return self.path / f"error-{rank}.json"

    @property
    def flight_recorder_prefix(self) -> str:
        """torch adds the rank, and writes there when NCCL fails."""
        return str(self.path / "flight-recorder-")

    def metrics_file(self, rank: int) -> Path:
        return self.path / f"metrics-{rank}.jsonl"

    def training_file(self, rank: int) -> Path:
        return self.path / f"training-{rank}.jsonl"

    def usage_file(self, node: int) -> Path:
        return self.path / f"usage-{node}.jsonl"

    def unreachable_file(self, node: int) -> Path:
        return self.path / f"unreachable-{node}.json"

    def indices(self, kind: str) -> list[int]:
        """List the ranks or nodes that have a file of this kind: "metrics", "training" or "usage"."""
        found = fnmatch.filter(shared_fs.names(self.path), f"{kind}-*.jsonl")
        return sorted(int(name.removesuffix(".jsonl").rpartition("-")[2]) for name in found)

    def claim(self) -> Json:
        return read_json(self.claim_file) or {}

    def outcome(self) -> Outcome | None:
        return _read_outcome(self.outcome_file)

    def has_ended(self) -> bool:
        return shared_fs.exists(self.outcome_file)

    def conclude(self, outcome: Outcome) -> bool:
        """Record how the attempt ended. Return False if someone else already has."""
        is_first = reserve.create_json_with(self.reserve_file, self.outcome_file, outcome.to_json())
        with contextlib.suppress(OSError):
            self.reserve_file.unlink()
        return is_first

    def events(self) -> list[Json]:
        return list(read_json_lines(self.events_file))

    def warnings(self) -> list[str]:
        """List the agents' warnings, less those that they have withdrawn."""
        texts: list[str] = []
        for event in self.events():
            if event.get("event") == "warning":
                texts.append(event["text"])
            elif event.get("event") == "withdrawn" and event["text"] in texts:
                texts.remove(event["text"])
        return texts

    def add_event(self, event: str, **details: Any) -> None:
        # Events only narrate. On a full disk the outcome must still be reached.
        with contextlib.suppress(OSError):
            append_json(self.events_file, {"time": time.time(), "event": event, **details})


def is_a_jobs(name: str) -> bool:
    """Whether this entry at the top of a run folder is one that the job reaches as `../NAME`."""
    return name not in RESERVED_NAMES and not name.startswith(".")


def _read_outcome(path: Path) -> Outcome | None:
    try:
        return Outcome.from_json(read_json(path) or {})
    except (KeyError, TypeError, ValueError):
        return None


def _numbers(folder: Path) -> list[int]:
    return sorted(int(name) for name in shared_fs.names(folder) if name.isdecimal())
