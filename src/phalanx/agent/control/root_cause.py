"""Naming the rank that failed first. Clocks and the order of exits both mislead, so errors are read."""

import re
from dataclasses import replace

from phalanx.agent.control import stacks, timeouts
from phalanx.agent.control.failure import Failure
from phalanx.record.files import Json
from phalanx.record.outcome import Cause, Kind, Symptom

_ONLY_AN_EXIT = re.compile(r"SystemExit|[\w.]*ChildFailedError")
# A GPU can report these when its peer's process or GPU has died, so any other error is the likelier cause.
_WEAKER_EVIDENCE = {Symptom.NVLINK: 1, Symptom.UNCLEAR_GPU_ERROR: 2, Symptom.WATCHDOG_STUCK: 3}


def still_unwinding(seen: list[Json], hosts: dict[int, str]) -> list[Failure]:
    """Find the errors that are still unwinding, in ranks whose peers have already failed because of them."""
    raised = [s for s in seen if s.get("exception") and not _ONLY_AN_EXIT.match(s["exception"]["summary"])]
    failures = [Failure(s["node"], hosts[s["node"]], s["rank"], None, s["exception"]) for s in raised]
    return [failure for failure in failures if not failure.is_consequence]


def find_cause(failures: list[Failure], left_early: list[Failure], seen: list[Json], hosts: dict[int, str]) -> Cause:
    """Pick the cause among `failures`, in order of arrival. `left_early` exited 0, and `seen` are running ranks."""
    victims, culprits = [], []
    peer_is_gone = bool(left_early)
    for each in failures:
        if each.is_consequence or (peer_is_gone and _is_a_peer_access_error(each)):
            victims.append(each)
            peer_is_gone |= timeouts.timed_out(each)
        else:
            culprits.append(each)
    failed = {(failure.node, failure.rank) for failure in failures}
    survivors = [stack for stack in seen if (stack["node"], stack["rank"]) not in failed]
    if culprits:
        cause = min(culprits, key=lambda each: _WEAKER_EVIDENCE.get(each.symptom, 0) if each.symptom else 0).as_cause()
    elif left_early and not (timeouts.timed_out(victims[0]) and survivors):
        first = left_early[0]
        message = f"{first.who} exited with code 0 while its peers were still waiting for it"
        cause = Cause(Kind.EXIT, message, 1, first.rank, first.node, first.host, victims[0].as_witness)
    else:
        cause = _cause_among_victims(victims, survivors, hosts)

    def ranks(group: list[Failure]) -> list[int]:
        return sorted({f.rank for f in group if f.rank is not None and f.rank != cause.rank})

    is_shared_by_all = cause.symptom in (Symptom.COLLECTIVE_TIMEOUT, Symptom.RENDEZVOUS_TIMEOUT) and cause.rank is None
    return replace(cause, followed_by=[] if is_shared_by_all else ranks(victims), also_failed=ranks(culprits))


def with_lost_gpu(cause: Cause, node: int, host: str, said: str) -> Cause:
    """Blame a GPU that the driver reports as gone for an error or a hang that could have had other causes."""
    message = f"node {node} ({host}) lost a GPU: {said}"
    rank = cause.rank if cause.node == node else None
    detail = f"{cause.message}\n{cause.detail}"
    lost = replace(cause, kind=Kind.HARDWARE, symptom=Symptom.GPU_LOST, message=message, detail=detail)
    return replace(lost, rank=rank, node=node, host=host)


def _is_a_peer_access_error(failure: Failure) -> bool:
    """A GPU that writes to its peer's memory over NVLink gets one when that peer's process is gone."""
    return failure.symptom is Symptom.NVLINK or "Invalid access of peer GPU memory" in failure.message


def _cause_among_victims(victims: list[Failure], survivors: list[Json], hosts: dict[int, str]) -> Cause:
    """Find the cause when every rank that failed has only lost a peer."""
    # The first to die may have taken the others' connections with it, so a timeout counts wherever it comes.
    first_is_network = victims[0].symptom is Symptom.INFINIBAND
    if not first_is_network and (cause := timeouts.explain(victims, survivors, hosts)):
        return cause
    if of_the_network := [each for each in victims if each.symptom]:
        return min(of_the_network, key=lambda each: each.symptom is not Symptom.INFINIBAND).as_cause()
    if odd := (survivors if len(survivors) == 1 else stacks.outliers(survivors)[0]):
        node, message = odd[0]["node"], f"{stacks.name(odd[:1])} dropped its peers but runs on"
        return Cause(Kind.HANG, message, 1, odd[0]["rank"], node, hosts[node], stacks.render(survivors))
    return victims[0].as_cause()
