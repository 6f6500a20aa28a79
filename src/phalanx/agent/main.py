"""An agent's life. A backend starts one on each node: `python RUNTIME_DIR --node INDEX`."""

import argparse
import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from phalanx.agent import EXIT_REPLACE_ME, LEAVING_SIGNALS, secrets, short_temp_dir
from phalanx.agent.children import Children
from phalanx.agent.context import Context, NodeFault
from phalanx.agent.enclosure import porter
from phalanx.agent.enclosure.commands import PYXIS
from phalanx.agent.environment import Placement
from phalanx.agent.leader import Deposed, Leader
from phalanx.agent.node import BEAT_INTERVAL, Node
from phalanx.agent.slurm import variables as slurm_variables
from phalanx.record.files import create_json, read_json, write_json
from phalanx.record.folder import Launch
from phalanx.record.outcome import Cause, Kind, Outcome, State

_KEEPER_ENDED = "the process that kept this run on this machine was ended"


def main(launch_dir: Path) -> int:
    parser = argparse.ArgumentParser(prog="phalanx agent")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--node", type=int)
    which.add_argument("--slurm", action="store_true", help="srun started this agent, and says which node it is")
    parser.add_argument("--nodes-on-host", type=int, default=1, help="how many agents share this host's cores")
    parser.add_argument("--loopback", action="store_true", help="all nodes are on this host")
    parser.add_argument("--one-by-one", action="store_true", help="nodes are placed and replaced singly")
    parser.add_argument("--scratch", help="where to make the agent's temporary folder")
    parser.add_argument("--lifeline", type=int, help="a pipe to the backend: beats go out, and its end ends the run")
    parser.add_argument("--enclosed", metavar="SCRATCH", help="a porter has started this agent in its enclosure")
    args = parser.parse_args()
    launch = Launch.at(launch_dir)
    placement, host = (
        Placement(args.node, args.nodes_on_host, args.loopback, None, args.one_by_one),
        socket.gethostname(),
    )
    if args.slurm:
        placement = Placement(int(os.environ["SLURM_NODEID"]), allocation=slurm_variables.allocation(os.environ))
        host = os.environ.get("SLURMD_NODENAME", host)
    if args.enclosed:
        return _serve(launch, placement, host, Path(args.enclosed), None)
    if args.slurm and not _take_seat(launch, placement, host):
        return 1
    return serve_node(launch, placement, host, args.scratch, args.lifeline)


def serve_node(
    launch: Launch, placement: Placement, host: str, temp_dir: str | None = None, lifeline: int | None = None
) -> int:
    if not _has_secrets(launch, placement, host):
        return 1
    for folder in launch.job().own_folders():
        with contextlib.suppress(OSError):  # Most jobs never use it.
            os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="phalanx-", dir=temp_dir or short_temp_dir()) as scratch:
        if launch.job().enclosure not in (None, PYXIS):
            who = f"node {placement.node} ({host})"
            return porter.run(launch, sys.argv[1:], Path(scratch), lifeline, who)
        return _serve(launch, placement, host, Path(scratch), lifeline)


def _serve(launch: Launch, placement: Placement, host: str, scratch: Path, lifeline: int | None) -> int:
    try:
        asyncio.run(_run(launch, placement, host, scratch, lifeline))
    except NodeFault as fault:
        print(f"phalanx: {fault}", file=sys.stderr)
        return 1
    except Deposed:
        print("phalanx: another agent has taken over as node 0", file=sys.stderr)
        return 1
    return 0 if launch.result() else EXIT_REPLACE_ME


def _has_secrets(launch: Launch, placement: Placement, host: str) -> bool:
    if secrets.load(launch).env.keys() >= launch.job().secrets.keys():
        return True
    message = f"node {placement.node} ({host}) cannot read the job's secrets in {launch.secrets_file}"
    launch.conclude(Outcome(State.FAILED, time.time(), Cause(Kind.CHECK_FAILED, message, node=placement.node)))
    return False


def _take_seat(launch: Launch, placement: Placement, host: str) -> bool:
    seat = launch.seat_file(placement.allocation or "", placement.node)
    seat.parent.mkdir(exist_ok=True)
    if create_json(seat, {"host": host}):
        return True
    hosts = f"{(read_json(seat) or {}).get('host')} and {host}"
    message = f"two agents were started as node {placement.node}, on {hosts}; srun must start one task a node"
    launch.conclude(Outcome(State.FAILED, time.time(), Cause(Kind.CHECK_FAILED, message, node=placement.node)))
    return False


async def _run(launch: Launch, placement: Placement, host: str, scratch: Path, lifeline: int | None) -> None:
    token, hidden = launch.run.token_file.read_text(), secrets.load(launch).env
    mask = secrets.Mask(hidden.values())
    context = Context(launch, launch.job(), placement, host, token, scratch, Children(), hidden, mask)
    node = Node(context)
    leader = Leader(context) if placement.node == 0 else None
    with contextlib.suppress(OSError):
        write_json(launch.node_file(placement.node), {"host": context.host, "socket": str(context.socket_path)})

    def leave(what: str, for_good: bool = False) -> None:
        node.leave(what, for_good)
        if leader:
            leader.leave(what, for_good)

    async def lead(leader: Leader) -> None:
        await leader.run()
        node.dismissed = True

    loop = asyncio.get_running_loop()
    for number in LEAVING_SIGNALS:
        loop.add_signal_handler(number, leave, f"its agent received {number.name}")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    has_porter = (scratch / porter.SOCKET).exists()
    holding = asyncio.create_task(_heed_porter(scratch, leave) if has_porter else _hold_lifeline(lifeline, leave))
    try:
        await asyncio.gather(node.run(), *([lead(leader)] if leader else []))
    finally:
        holding.cancel()
        signal.set_wakeup_fd(-1)  # A closing loop closes that pipe before it stops using it.


async def _hold_lifeline(fd: int | None, leave: Callable[[str, bool], None]) -> None:
    if fd is not None:
        await _beat(fd)
        leave(_KEEPER_ENDED, True)


async def _heed_porter(scratch: Path, leave: Callable[[str, bool], None]) -> None:
    connection, loop = socket.socket(socket.AF_UNIX), asyncio.get_running_loop()
    with connection, contextlib.suppress(ConnectionError):
        connection.connect(str(scratch / porter.SOCKET))
        connection.setblocking(False)
        beating = asyncio.create_task(_beat(connection.fileno()))
        try:
            while word := await loop.sock_recv(connection, 1):
                for_good = word[0] == porter.FOR_GOOD
                leave(_KEEPER_ENDED if for_good else f"its agent received {signal.Signals(word[0]).name}", for_good)
        finally:
            beating.cancel()
    leave("the process outside its enclosure was ended", False)


async def _beat(fd: int) -> None:
    """Until nobody listens."""
    os.set_blocking(fd, False)
    with contextlib.suppress(ConnectionError):
        while True:
            with contextlib.suppress(BlockingIOError):
                os.write(fd, b".")
            await asyncio.sleep(BEAT_INTERVAL)
