"""From the command until a sweep of 100 runs is submitted, and the disk that it then takes, beside a single run."""

import subprocess
import time
from functools import partial

from measure import PHALANX, compare, started

SWEEP = ["--sweep", "lr=" + ",".join(map(str, range(100))), "--parallel=1"]


def submit(options, what):
    with started([*PHALANX, *options, "--detach", "--", "sh", "-c", "sleep 60"]) as contender:
        contender.finish()
        seconds = time.time() - contender.began
        used = subprocess.check_output(["du", "-sk", contender.folder / "home"])
        cancel = ["experiment", "cancel"] if options else ["cancel"]
        subprocess.run(["phalanx", *cancel, "last"], env=contender.env, check=True, capture_output=True)
        return seconds if what == "s" else int(used.split()[0]) / 1024


for title, unit in (("Command to submitted", "s"), ("Disk", "MiB")):
    measures = {"100 runs": partial(submit, SWEEP, unit), "1 run": partial(submit, [], unit)}
    compare(title, unit, measures, rounds=5 if unit == "s" else 1, baseline="1 run")
