"""Running a terminal, or one command, on this node with the job's environment."""

import contextlib
import os
import select
import socket
import sys
from pathlib import Path

from phalanx.agent import environment, resources
from phalanx.agent.channel import Channel
from phalanx.record.files import read_json
from phalanx.record.folder import Launch

_ANSWER_TIMEOUT = 10.0


def main(launch_dir: Path, node: int, command: list[str]) -> int:
    launch = Launch.at(launch_dir)
    env = _from_agent(launch, node)
    if env is None:
        job = launch.job()
        env = environment.for_node(os.environ, launch, job, environment.Placement(node), resources.usable_cores())
        if job.setup or job.modules or job.environment or job.requirements:
            print("phalanx: the run is not live, so its modules, environment and set-up are missing", file=sys.stderr)
    env |= {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
    command = command or [os.environ.get("SHELL", "/bin/sh")]
    try:
        os.chdir(launch.run.work_dir)
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"phalanx: could not run {command[0]} on node {node}: {error.strerror}", file=sys.stderr)
        return 127


def _from_agent(launch: Launch, node: int) -> environment.Env | None:
    """Asked for and never stored, since an environment may hold secrets."""
    with contextlib.suppress(OSError, KeyError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect((read_json(launch.node_file(node)) or {})["socket"])
        channel = Channel(connection)
        channel.send("environment")
        while channel.open and select.select([connection], [], [], _ANSWER_TIMEOUT)[0]:
            for message in channel.receive():
                return dict(message["env"])
    return None
