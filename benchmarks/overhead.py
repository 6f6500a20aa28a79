"""What Phalanx costs while a job runs: steps a second, the agent's memory, and its checks."""

import json
import socket
import statistics
import subprocess
from functools import partial

import psutil
from measure import PHALANX, compare, started

JOB = ["steps.py", "{folder}", "4000"]
BARE = 'RANK=0 python "$@" & RANK=1 python "$@" && wait $!'


def steps_per_second(command, **env):
    with started(command, **env) as contender:
        contender.finish()
        return float((contender.folder / "rate").read_text())


def bare():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    return steps_per_second(["sh", "-c", BARE, "sh", *JOB], WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


def status(contender):
    return json.loads(subprocess.check_output(["phalanx", "status", "--json"], env=contender.env))


def seconds_of_checks():
    """With no set-up and nothing to preload, the checks are all that lies between joining and running."""
    with started([*PHALANX, "--nodes=2", "--", "true"]) as contender:
        contender.finish()
        lines = next(contender.folder.glob("home/runs/*/attempts/1/events.jsonl")).read_text().splitlines()
        times = {event["event"]: event["time"] for event in map(json.loads, lines)}
        return times["running"] - times["joined"]


measures = {"phalanx": partial(steps_per_second, [*PHALANX, "--procs-per-node=2", *JOB]), "bare processes": bare}
compare("Steps a second, 2 ranks", "/s", measures, rounds=9, baseline="bare processes")

with started([*PHALANX, "--nodes=2", "steps.py", "{folder}", 10**9]) as contender:
    contender.first_steps(2)
    agents = [psutil.Process(agent["pid"]) for agent in status(contender)["history"][0]["agents"]]
    cpu = agents[0].cpu_percent(interval=10)
    print(f"\nNode 0's agent: {agents[0].memory_info().rss / 1e6:.1f} MB resident, {cpu:.1f}% of a core")
print(f"Checks before step 1, 2 nodes: {statistics.median(seconds_of_checks() for _ in range(9)):.3f} s")
