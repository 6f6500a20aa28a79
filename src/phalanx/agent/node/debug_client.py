"""The program that `phalanx debug` runs on a node. It joins its terminal, or its pipes, to a rank's prompt."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from queue import SimpleQueue

from phalanx.agent.inside.debugger import socket_path
from phalanx.agent.node.channel import Channel
from phalanx.record.files import Json


class _Ended(Exception):
    """The agent has ended the session while a line was being typed."""


def main(agent_socket: str, number: int) -> int:
    channel = Channel(socket.socket(socket.AF_UNIX))
    try:
        channel.socket.connect(socket_path(agent_socket))
    except OSError as error:
        print(f"phalanx: could not reach the rank's agent on {socket.gethostname()}: {error.strerror}", file=sys.stderr)
        return 1
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    channel.send("attach", number=number)
    with contextlib.suppress(BrokenPipeError):
        return _Client(channel).run()
    return 0


class _Client:
    """A thread listens to the agent, because `input` must have the main thread and may wait for ever."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._incoming: SimpleQueue[Json] = SimpleQueue()
        self._has_ended = False
        self._is_reading = False

    def run(self) -> int:
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGUSR1, self._on_end)
        threading.Thread(target=self._listen, daemon=True).start()
        while (message := self._incoming.get())["type"] not in ("end", "refused"):
            if message["type"] == "output":
                print(message["text"], end="", flush=True)
            elif message["type"] == "notice":
                print(f"phalanx: {message['text']}", file=sys.stderr)
            else:
                self._answer(message["text"])
        print(f"phalanx: {message['text']}", file=sys.stderr)
        return 0 if message["type"] == "end" else 1

    def _answer(self, prompt: str) -> None:
        while True:
            try:
                try:
                    self._is_reading = True
                    if self._has_ended:
                        return None
                    line = input(prompt)
                finally:
                    self._is_reading = False
                # Ctrl-D detaches, so it is typed as EOF to leave `interact`.
                return self._channel.send("line", text="" if line == "EOF" else f"{line}\n")
            except (KeyboardInterrupt, _Ended):
                print()
            except (EOFError, OSError):
                print()
                return self._channel.send("detach")

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError, ValueError), self._channel.socket.makefile("rb") as lines:
            for line in lines:
                self._incoming.put(json.loads(line))
        self._incoming.put({"type": "refused", "text": "the rank's agent has gone"})
        self._has_ended = True
        while self._is_reading:  # A single signal could arrive just before `input` begins to wait.
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.1)

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self._is_reading:
            raise KeyboardInterrupt
        self._channel.send("interrupt")

    def _on_end(self, number: int, frame: object) -> None:
        if self._is_reading:
            raise _Ended
