"""How a local launch is found again: by its keeper's host, process id and time of birth."""

import socket

from phalanx.agent import processes
from phalanx.record.files import Json, create_json
from phalanx.record.folder import Launch


def describe(pid: int) -> Json:
    process = processes.look_up(pid)
    return {"host": socket.gethostname(), "pid": pid, "birth": process.birth if process else ""}


def record(launch: Launch, pid: int) -> None:
    """Both the client and the keeper call this, so that it is done even if the client is killed."""
    create_json(launch.handle_file, describe(pid))


def is_alive(handle: Json) -> bool:
    return processes.is_alive(handle["pid"], handle["birth"])
