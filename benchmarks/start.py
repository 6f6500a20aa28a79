"""From the command to every rank's first step, and the node's memory then."""

from functools import partial

from measure import FOREVER, PHALANX, TORCHRUN, chosen_scripts, compare_with_memory, started


def start(launcher, ranks, script):
    with started([*launcher, f"--nproc-per-node={ranks}", script, *FOREVER]) as contender:
        return contender.first_steps(ranks)[-1].time - contender.began, contender.memory()


scripts, rounds = chosen_scripts(__doc__)
for script in scripts:
    for ranks in (2, 8):
        launchers = {"phalanx": PHALANX, "torchrun": TORCHRUN}
        measures = {name: partial(start, launcher, ranks, script) for name, launcher in launchers.items()}
        compare_with_memory(f"Command to first step, {script}, {ranks} ranks", measures, rounds)
