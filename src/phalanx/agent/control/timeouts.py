"""Explaining a collective that timed out: which one it was, and which ranks never arrived at it."""

import re
from collections import defaultdict
from typing import NamedTuple

from phalanx.agent.context import shell_code
from phalanx.agent.control import error_text, stacks
from phalanx.agent.control.failure import Failure
from phalanx.record.files import Json
from phalanx.record.outcome import Cause, Kind, Symptom
from phalanx.record.words import numbered

_NCCL_WORK = re.compile(r"WorkNCCL\(SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+))?")
_NCCL_GROUP = re.compile(r"\[PG (?:ID \d+ PG GUID )?(\w+)")
_PYTHON_CALL = re.compile(r'distributed_c10d\.py", line \d+, in ([a-z]\w+)')
_DEFAULT_GROUP = "0"
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_SAME_SIZE_ON_ALL_RANKS = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")


class Collective(NamedTuple):
    operation: str
    number: int | None = None
    group: str = _DEFAULT_GROUP
    elements: int | None = None

    def __str__(self) -> str:
        number = "" if self.number is None else f" #{self.number}"
        group = "" if self.group == _DEFAULT_GROUP else f" of process group {self.group}"
        return f"{self.operation}{number}{group}"


def timed_out(failure: Failure) -> bool:
    # A connection that timed out is the network's doing, and no wait for a peer.
    return failure.symptom is None and bool(error_text.TIMED_OUT.search(failure.message))


def explain(victims: list[Failure], survivors: list[Json], hosts: dict[int, str]) -> Cause | None:
    """Explain the timeouts among `victims`, if any. `survivors` are the stacks of the ranks that still run."""
    waiters = [each for each in victims if timed_out(each)]
    if not waiters:
        return None
    first, collective = waiters[0], _collective_of(waiters[0])
    code = shell_code(first.exit_code or 1)
    others = [each for each in victims if not timed_out(each)]
    is_forming = _is_forming_a_group(first)
    absent, missed_by_record = _absent_by_flight_recorder(waiters, survivors + list(map(_as_stack, others)))
    if absent := absent or [each for each in _absent(waiters, others, survivors) if not _is_in_a_collective(each)]:
        collective = None if is_forming else missed_by_record or collective
        node, whose = absent[0]["node"], "its" if len(absent) == 1 else "their"
        missed = f"never arrived at {collective}, and " if collective else ""
        message = f"{stacks.name(absent)} {missed}kept {whose} peers waiting until they timed out"
        detail = stacks.render(survivors) or first.as_witness
        symptom = Symptom.RENDEZVOUS_TIMEOUT if is_forming else Symptom.ABSENT_RANK
        return Cause(Kind.HANG, message, code, absent[0]["rank"], node, hosts[node], detail, symptom=symptom)
    if collective is None or first.rank is None:
        symptom = Symptom.RENDEZVOUS_TIMEOUT if is_forming else Symptom.COLLECTIVE_TIMEOUT
        message = f"{first.who} timed out waiting for its peers, and no rank was seen to be missing"
        return Cause(Kind.HANG, message, code, detail=first.as_witness, symptom=symptom)
    ranks_in: dict[Collective | None, list[int]] = defaultdict(list)
    for each in waiters:
        ranks_in[_collective_of(each)].append(each.rank or 0)
    known = {each: ranks for each, ranks in ranks_in.items() if each}
    at_one_point = len({(each.group, each.number) for each in known}) == 1
    if len(known) > 1 and at_one_point and not any(each.operation.upper() in _POINT_TO_POINT for each in known):
        return _mismatch(known, waiters, code)
    waits = "; ".join(f"{numbered('rank', ranks)} in {each}" for each, ranks in list(known.items())[:4])
    message = f"a collective timed out, and no rank was seen to be missing from it: {waits}"
    return Cause(Kind.HANG, message, code, detail=first.as_witness, symptom=Symptom.COLLECTIVE_TIMEOUT)


def _mismatch(ranks_in: dict[Collective, list[int]], waiters: list[Failure], code: int) -> Cause:
    """Describe ranks that made different calls at the same point. The smallest group is blamed."""
    calls = sorted(ranks_in.items(), key=lambda item: len(item[1]))
    shown = [
        f"{numbered('rank', ranks)} called {each}" + (f" on {each.elements:,} elements" if each.elements else "")
        for each, ranks in calls[:4]
    ]
    odd = next(each for each in waiters if each.rank == min(calls[0][1]))
    message = f"the ranks timed out in different collectives: {'; '.join(shown)}"
    return Cause(Kind.HANG, message, code, odd.rank, odd.node, odd.host, odd.detail, symptom=Symptom.MISMATCH)


def _absent(waiters: list[Failure], others: list[Failure], survivors: list[Json]) -> list[Json]:
    """Find the ranks that the `waiters` waited for, by the best evidence that there is without a flight recorder."""
    ended = list(map(_as_stack, others))
    reached = min((each.world_collectives or 0 for each in waiters), default=0)
    counted = [each for each in survivors + ended if each.get("world_collectives") is not None]
    # Ranks queue collectives ahead of their GPUs, so those that have arrived differ too. Only the last are absent.
    if (least := min((each["world_collectives"] for each in counted), default=reached)) < reached:
        behind = [each for each in counted if each["world_collectives"] == least]
        return [] if _have_all_begun(_collective_of(waiters[0]), least) else behind
    if odd := survivors if len(survivors) == 1 else stacks.outliers(survivors)[0]:
        return odd
    # From torch 2.7, a rank that is in no collective is told of the timeout, and aborts later.
    return [stack for stack, each in zip(ended, others, strict=True) if error_text.TOLD_OF_TIMEOUT in each.message]


def _have_all_begun(collective: Collective | None, least_count: int) -> bool:
    """A count may include other backends' collectives, so one above the collective's number proves nothing."""
    return collective is not None and (collective.group, collective.number) == (_DEFAULT_GROUP, least_count)


def _is_in_a_collective(stack: Json) -> bool:
    return bool(stack.get("recorded") and stack["recorded"]["unfinished"])


def _absent_by_flight_recorder(waiters: list[Failure], candidates: list[Json]) -> tuple[list[Json], Collective | None]:
    """A rank may be missing from one group only because it waits in another. The one that waits in none is named."""
    records = [each["recorded"] for each in candidates if each.get("recorded")]
    # gloo marks a collective that failed as finished.
    awaited = [each.recorded["unfinished"] or each.recorded["last"] for each in waiters if each.recorded]
    awaited += [record["unfinished"] for record in records if record["unfinished"]]
    idle = [each for each in candidates if each.get("recorded") and not each["recorded"]["unfinished"]]
    for entry in awaited:
        group, number = entry["group"], entry["number"]
        if absent := [each for each in idle if each["recorded"]["begun"].get(group, number) < number]:
            return absent, _recorded_collective(entry)
    return [], None


def _collective_of(failure: Failure) -> Collective | None:
    if work := _NCCL_WORK.search(failure.message):
        groups = _NCCL_GROUP.findall(failure.detail)
        elements = int(work[3]) if work[3] and work[2] in _SAME_SIZE_ON_ALL_RANKS else None
        return Collective(work[2], int(work[1]), groups[-1] if groups else _DEFAULT_GROUP, elements)
    if _is_forming_a_group(failure):
        return None
    calls = _PYTHON_CALL.findall(failure.detail)
    if failure.recorded and not {"send", "recv"} & set(calls):
        entry = failure.recorded["unfinished"] or failure.recorded["last"]
        return _recorded_collective(entry)
    return Collective(calls[-1]) if calls else None


def _is_forming_a_group(failure: Failure) -> bool:
    calls = _PYTHON_CALL.findall(failure.detail)
    return "init_process_group" in calls or "TCPStore" in failure.message or "DistStoreError" in failure.message


def _recorded_collective(entry: Json) -> Collective:
    return Collective(entry["operation"], entry["number"], entry["group"].partition(":")[2])


def _as_stack(failure: Failure) -> Json:
    """Give a rank that has ended the shape of one that still runs."""
    return {name: getattr(failure, name) for name in ("rank", "node", "recorded", "world_collectives")}
