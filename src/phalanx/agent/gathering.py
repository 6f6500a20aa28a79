"""How long placed nodes wait for the rest, where a scheduler places a job's nodes one by one.

They then give their places back, so that two half-placed jobs cannot hold each other's GPUs for ever.
"""

import random

from phalanx.record.files import read_json, write_json
from phalanx.record.folder import Launch
from phalanx.record.job import Job

# Kubernetes replaces a pod after a pause that doubles from 10 s to 10 minutes. A round outlasts that pause.
_FIRST_ROUND = 10.0
_LONGEST_ROUND = 1200.0


def patience(launch: Launch, job: Job) -> float:
    rounds = _rounds(launch)
    at_least = min(_LONGEST_ROUND, _FIRST_ROUND * 2 ** min(rounds, 10)) if rounds else 0
    # Jobs that gave way at the same moment would only swap places.
    return max(job.join_timeout, at_least) * random.Random(f"{launch.run.id} {rounds}").uniform(1, 1.5)


def note_round(launch: Launch) -> None:
    write_json(launch.given_back_file, {"rounds": _rounds(launch) + 1})


def _rounds(launch: Launch) -> int:
    return int((read_json(launch.given_back_file) or {}).get("rounds", 0))
