"""Naming the rank that failed first. Clocks and the order of exits both mislead, so errors are read."""

import re
import signal
from dataclasses import dataclass, field, replace

from phalanx.agent import stacks
from phalanx.agent.context import shell_code
from phalanx.record.files import Json
from phalanx.record.outcome import Cause, Kind
from phalanx.record.words import numbered, signal_name

_TRANSPORT = re.compile(r"gloo|nccl|c10d|TCPStore|Dist(Network|Store|Backend)Error", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|broken pipe|connection (refused|was likely closed)|connectFullMesh"
    r"|remote process exited|ncclRemoteError|communicator was aborted|socket (unexpectedly )?closed"
    r"|failed to recv|read error|timed out|timeout",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed out|collective operation timeout|wait timeout", re.IGNORECASE)
_DEVICE_MEMORY = re.compile(r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_HOST_MEMORY = re.compile(r"^[\w.]*MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory")
_WORKER_KILLED = re.compile(r"DataLoader worker .*(killed by signal: Killed|exited unexpectedly)")
_ONLY_AN_EXIT = re.compile(r"SystemExit|[\w.]*ChildFailedError")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_TRACEBACK = "Traceback (most recent call last):"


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

    @property
    def who(self) -> str:
        return f"the command on node {self.node}" if self.rank is None else f"rank {self.rank}"

    @property
    def error(self) -> Json | None:
        return self.exception or (_printed_exception(self.last_lines) if self.exit_code == 1 else None)

    @property
    def last_words(self) -> str:
        if error := self.error:
            return str(error["summary"])
        # NCCL's watchdog aborts, after a message and a native backtrace.
        return "\n".join(self.last_lines) if self.exit_code == -signal.SIGABRT else ""

    @property
    def is_consequence(self) -> bool:
        """It lost a peer, so the fault lies elsewhere."""
        return bool(_TRANSPORT.search(self.last_words) and _PEER_GONE.search(self.last_words))


def in_flight(seen: list[Json], hosts: dict[int, str]) -> list[Failure]:
    """Errors that are still unwinding, in ranks whose peers have already failed because of them."""
    raised = [s for s in seen if s.get("exception") and not _ONLY_AN_EXIT.match(s["exception"]["summary"])]
    failures = [Failure(s["node"], hosts[s["node"]], s["rank"], None, s["exception"]) for s in raised]
    return [failure for failure in failures if not failure.is_consequence]


def find_cause(failures: list[Failure], left_early: list[Failure], seen: list[Json], hosts: dict[int, str]) -> Cause:
    """`failures` is in order of arrival; `left_early` exited 0 unasked; `seen` are the survivors' stacks."""
    victims = [failure for failure in failures if failure.is_consequence]
    culprits = [failure for failure in failures if not failure.is_consequence]
    failed = {(failure.node, failure.rank) for failure in failures}
    survivors = [stack for stack in seen if (stack["node"], stack["rank"]) not in failed]
    timed_out = bool(victims and _TIMED_OUT.search(victims[0].last_words))
    if culprits:
        cause = _describe(culprits[0])
    elif left_early and not (timed_out and survivors):
        first = left_early[0]
        message = f"{first.who} exited with code 0 while its peers were still waiting for it"
        cause = Cause(Kind.EXIT, message, 1, first.rank, first.node, first.host, _error_text(victims[0]))
    elif odd := (survivors if len(survivors) == 1 else stacks.odd_ones(survivors)[0]):
        what = "kept its peers waiting until they timed out" if timed_out else "dropped its peers but runs on"
        node = odd[0]["node"]
        message, detail = f"{stacks.name(odd[:1])} {what}", stacks.render(survivors)
        cause = Cause(Kind.HANG, message, 1, odd[0]["rank"], node, hosts[node], detail)
    else:
        cause = _describe(victims[0])

    def ranks(group: list[Failure]) -> list[int]:
        return sorted({f.rank for f in group if f.rank is not None and f.rank != cause.rank})

    return replace(cause, followed_by=ranks(victims), also_failed=ranks(culprits))


def never_one_group(largest: int, expected: int) -> str:
    formed = f"the largest process group had {largest}" if largest else "no process group was formed"
    return (
        f"{numbered('rank', range(expected))} never formed one group of {expected} ({formed}), so they did not "
        "train together. Call init_process_group() with no rank or world_size, to take both from the environment"
    )


def _describe(failure: Failure) -> Cause:
    code = 1 if failure.exit_code is None else shell_code(failure.exit_code)
    kind, what = _kind_of(failure)
    return Cause(
        kind,
        f"{failure.who} {what}",
        code or 1,
        failure.rank,
        failure.node,
        failure.host,
        detail=_error_text(failure),
        place=(failure.error or {}).get("place") or None,
    )


def _kind_of(failure: Failure) -> tuple[Kind, str]:
    code = failure.exit_code or 0
    if failure.error:
        summary = failure.error["summary"].splitlines()[0][:300]
        if _DEVICE_MEMORY.search(summary):
            return Kind.OUT_OF_MEMORY, f"ran out of GPU memory: {summary}"
        if _HOST_MEMORY.search(summary) or (failure.oom_killed and _WORKER_KILLED.search(summary)):
            return Kind.OUT_OF_MEMORY, f"ran out of host memory: {summary}"
        return Kind.EXCEPTION, f"raised {summary}"
    if failure.oom_killed and shell_code(code) == 128 + signal.SIGKILL:
        return Kind.OUT_OF_MEMORY, "ran out of host memory and was killed by the kernel"
    if code < 0:
        return Kind.SIGNAL, f"was killed by {signal_name(-code)}"
    return Kind.EXIT, f"exited with code {code}"


def _error_text(failure: Failure) -> str:
    return str(failure.error["traceback"]).rstrip() if failure.error else "\n".join(failure.last_lines)


def _printed_exception(lines: list[str]) -> Json | None:
    """A traceback that ends the output: from a script with its own exception hook, or one that exits after it."""
    plain = [_RANK_PREFIX.sub("", line) for line in lines]
    if _TRACEBACK not in plain:
        return None
    block = plain[len(plain) - 1 - plain[::-1].index(_TRACEBACK) :]
    end = next((index for index, line in enumerate(block) if index and not line.startswith(" ")), None)
    if end is None or len(block) - end > 5:
        return None
    files = re.findall(r'File "(.*)", line (\d+)', "\n".join(block[:end]))
    place = f"{block[end].partition(':')[0]} at {':'.join(files[-1])}" if files else ""
    return {"summary": block[end] or "an exception", "place": place, "traceback": "\n".join(block)}
