"""From SIGKILL of one of two ranks to every rank's next step, and the node's memory then."""

import importlib.util
import os
import signal
import time
from functools import partial

from measure import FOREVER, PHALANX, TORCHRUN, chosen_scripts, compare_with_memory, started

# Ray calls outside hosts by default, so it gets a network with no route out.
OFFLINE = """
ip link set lo up; ip link add eth0 type veth peer name eth1; ip address add 10.0.0.1/24 dev eth0
ip link set eth0 up; ip link set eth1 up; GLOO_SOCKET_IFNAME=lo exec "$@"
"""


def recover(command, **env):
    with started(command, **env) as contender:
        victim = next(step.pid for step in contender.first_steps(2) if step.rank == 1)
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        return contender.first_steps(4)[-1].time - killed, contender.memory()


scripts, rounds = chosen_scripts(__doc__)
for script in scripts:
    job = ["--nproc-per-node=2", "--max-restarts=1", script, *FOREVER]
    measures = {
        "phalanx": partial(recover, [*PHALANX, *job]),
        # With its default, shared store, torchrun's restarts sometimes fail on stale keys.
        "torchrun": partial(recover, [*TORCHRUN, *job], TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"),
    }
    if script == "steps.py" and importlib.util.find_spec("ray") and os.geteuid() == 0:
        on_ray = ["unshare", "--net", "sh", "-ec", OFFLINE, "sh", "python", "steps_on_ray.py", *FOREVER]
        measures["Ray Train"] = partial(recover, on_ray, RAY_USAGE_STATS_ENABLED="0")
    elif script == "steps.py":
        print("Ray Train is left out: it needs the bench extra, and root for its network namespace.")
    compare_with_memory(f"SIGKILL to next step, {script}, 2 ranks", measures, rounds)
