"""From the command to every rank's first step."""

from functools import partial

from measure import PHALANX, TORCHRUN, compare, started


def seconds_to_start(launcher, ranks):
    with started([*launcher, f"--nproc-per-node={ranks}", "steps.py", "{folder}", 1]) as contender:
        contender.finish()
        return contender.first_steps(ranks)[-1].time - contender.began


for ranks in (2, 8):
    launchers = {"phalanx": PHALANX, "torchrun": TORCHRUN}
    measures = {name: partial(seconds_to_start, launcher, ranks) for name, launcher in launchers.items()}
    compare(f"Command to first step, {ranks} ranks", "s", measures, rounds=5, baseline="torchrun")
