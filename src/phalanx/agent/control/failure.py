"""One rank's end, and what its own evidence says about it."""

import re
import signal
from dataclasses import dataclass, field
from functools import cached_property

from phalanx.agent.context import shell_code
from phalanx.agent.control import error_text, gpu_errors
from phalanx.record.files import Json
from phalanx.record.outcome import Cause, Kind, Symptom
from phalanx.record.words import signal_name

SHOWN_LINES = 40
_DEVICE_MEMORY = re.compile(
    r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|Cuda failure (\d+ )?'out of memory'|Failed to CUDA (calloc|malloc)"
)
_HOST_MEMORY = re.compile(r"^[\w.]*MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory")
_WORKER_KILLED = re.compile(r"DataLoader worker .*(killed by signal: Killed|exited unexpectedly)")
_GPU_LIBRARY_ERROR = re.compile(r"CUDA error|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error|unhandled cuda error")
_LAUNCHERS_ERROR = re.compile(r"[\w.]*(ChildFailedError|ProcessExitedException)")
_LONGEST_QUOTE = 300


@dataclass(frozen=True)
class Failure:
    """What a node knows about one rank's end. `exit_code` is None while it has raised but not yet exited."""

    node: int
    host: str
    rank: int | None
    exit_code: int | None
    exception: Json | None = None
    last_lines: list[str] = field(default_factory=list)
    oom_killed: bool = False
    abort: Json | None = None
    """What native code printed before it aborted; see `error_text.abort_message`."""
    earlier_evidence: str | None = None
    """See `error_text.earlier_evidence`."""
    world_collectives: int | None = None
    recorded: Json | None = None
    """What torch's flight recorder holds; see `flight_recorder.summarize`."""

    @classmethod
    def from_output(
        cls, node: int, host: str, rank: int | None, exit_code: int | None, exception: Json | None, lines: list[str]
    ) -> "Failure":
        """Read the rank's last `lines`, so that only a few of them need to travel to the leader."""
        under_launcher = exception is not None and _LAUNCHERS_ERROR.match(exception["summary"])
        aborted = under_launcher or shell_code(exit_code or 0) == 128 + signal.SIGABRT
        return cls(
            node,
            host,
            rank,
            exit_code,
            exception or (error_text.printed_exception(lines) if exit_code == 1 else None),
            lines[-SHOWN_LINES:],
            abort=error_text.abort_message(lines) if aborted else None,
            earlier_evidence=error_text.earlier_evidence(lines),
        )

    @property
    def who(self) -> str:
        return f"the command on node {self.node}" if self.rank is None else f"rank {self.rank}"

    @cached_property
    def error(self) -> Json | None:
        """A rank can raise and then be aborted by the watchdog. The exception counts, unless the abort says more."""
        if not (self.exception and self.abort):
            return self.exception or self.abort
        raised = self.exception["summary"]
        is_vague = _GPU_LIBRARY_ERROR.search(raised) and not gpu_errors.recognize(raised)
        is_secondary = is_vague or error_text.is_lost_peer(raised)
        if _LAUNCHERS_ERROR.match(raised) or (is_secondary and gpu_errors.recognize(self.abort["summary"])):
            return self.abort
        return self.exception

    @property
    def message(self) -> str:
        if self.error:
            return str(self.error["summary"])
        return "\n".join(self.last_lines) if self.exit_code == -signal.SIGABRT else ""

    @property
    def detail(self) -> str:
        return str(self.error["traceback"]).rstrip() if self.error else "\n".join(self.last_lines)

    @property
    def as_witness(self) -> str:
        """The detail with its owner's name, for a cause that blames another rank or none."""
        return f"The error of {self.who}, which waited:\n{self.detail}"

    @property
    def symptom(self) -> Symptom | None:
        return self._recognized[0].symptom if self._recognized else None

    @cached_property
    def is_consequence(self) -> bool:
        """Whether this rank failed only because it lost a peer."""
        return error_text.is_lost_peer(self.message) and (self.symptom is None or self.symptom.may_follow_from_a_peer)

    def as_cause(self) -> Cause:
        kind, what = self._kind_and_description()
        symptom = self.symptom if kind is not Kind.OUT_OF_MEMORY else None
        detail = self.detail
        if symptom in (Symptom.DEVICE_ASSERT, Symptom.SHARED_MEMORY) and self.earlier_evidence:
            detail = f"{self.earlier_evidence}\n{detail}"
        return Cause(
            kind,
            f"{self.who} {what}",
            shell_code(self.exit_code or 1),
            self.rank,
            self.node,
            self.host,
            detail=detail,
            place=(self.error or {}).get("place") or None,
            symptom=symptom,
        )

    @cached_property
    def _recognized(self) -> tuple[gpu_errors.KnownError, str] | None:
        if not self.error:
            return None
        # A script or its framework may have wrapped the GPU's error, or failed again while it cleaned up.
        earlier = filter(None, map(gpu_errors.recognize, error_text.chained_messages(self.error["traceback"])))
        own = gpu_errors.recognize(self.message)
        if own is None and self.earlier_evidence and _WORKER_KILLED.search(self.message):
            return gpu_errors.recognize(self.earlier_evidence.removeprefix("ERROR: "))
        if own and not own[0].symptom.may_follow_from_a_peer:
            return own
        return next((found for found in earlier if not found[0].symptom.may_follow_from_a_peer), own)

    def _kind_and_description(self) -> tuple[Kind, str]:
        code = self.exit_code or 0
        if self.error:
            first_line = self.message.partition("\n")[0][:_LONGEST_QUOTE]
            if self._recognized and self._recognized[0].kind is Kind.HANG:
                return Kind.HANG, self._recognized[0].what
            if self._recognized:
                known, line = self._recognized
                return known.kind, f"{known.what}: {line.strip()[:_LONGEST_QUOTE]}"
            if _DEVICE_MEMORY.search(self.message if _GPU_LIBRARY_ERROR.search(first_line) else first_line):
                return Kind.OUT_OF_MEMORY, f"ran out of GPU memory: {first_line}"
            if _HOST_MEMORY.search(first_line) or (self.oom_killed and _WORKER_KILLED.search(first_line)):
                return Kind.OUT_OF_MEMORY, f"ran out of host memory: {first_line}"
            if self.error.get("aborted"):
                return Kind.SIGNAL, f"was killed by SIGABRT after an error in native code: {first_line}"
            if first_line == "bdb.BdbQuit":
                return Kind.EXCEPTION, "was quit in the debugger"
            return Kind.EXCEPTION, f"raised {first_line}"
        if self.oom_killed and shell_code(code) == 128 + signal.SIGKILL:
            return Kind.OUT_OF_MEMORY, "ran out of host memory and was killed by the kernel"
        if code < 0:
            return Kind.SIGNAL, f"was killed by {signal_name(-code)}"
        return Kind.EXIT, f"exited with code {code}"
