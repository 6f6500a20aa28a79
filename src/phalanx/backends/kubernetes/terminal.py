"""A program that joins this process's terminal, or its pipes, to a command in a pod: SETTINGS POD COMMAND..."""

import contextlib
import json
import os
import signal
import sys
import termios
import threading
import tty
from queue import SimpleQueue

from phalanx.backends.kubernetes.api import Api
from phalanx.backends.kubernetes.session import Session
from phalanx.backends.kubernetes.settings import Settings
from phalanx.errors import PhalanxError

_LINK_LOST = 255


def main(settings: str, pod: str, *command: str) -> int:
    is_terminal = os.isatty(0) and os.isatty(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        session = Api(Settings(*json.loads(settings))).open_exec(pod, list(command), is_terminal)
    except PhalanxError as error:
        print(f"error: {error}", file=sys.stderr)
        return _LINK_LOST
    session.share_between_threads()
    with contextlib.ExitStack() as cleanup:
        if is_terminal:
            cleanup.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
            _follow_size(session)
        threading.Thread(target=_forward_input, args=[session], daemon=True).start()
        with contextlib.suppress(BrokenPipeError):
            while piece := session.receive():
                with open(piece[0], "wb", closefd=False) as stream:
                    stream.write(piece[1])
            if session.exit_code is None:
                print(f"phalanx: the connection to {pod} ended", end="\r\n", file=sys.stderr)
    return _LINK_LOST if session.exit_code is None else session.exit_code


def _follow_size(session: Session) -> None:
    """One thread sends every change, so that an older size never overtakes a newer one."""
    changes: SimpleQueue[int] = SimpleQueue()

    def resize() -> None:
        with contextlib.suppress(OSError):
            session.resize(*os.get_terminal_size(1))

    def follow() -> None:
        while changes.get():
            resize()

    signal.signal(signal.SIGWINCH, lambda number, _: changes.put(number))
    resize()
    threading.Thread(target=follow, daemon=True).start()


def _forward_input(session: Session) -> None:
    with contextlib.suppress(OSError):
        while typed := os.read(0, 65536):
            session.write(typed)
        session.end_input()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
