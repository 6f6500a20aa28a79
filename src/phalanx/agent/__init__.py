"""The program that runs on every node. It travels with the job: standard library and `record` only."""

import signal

LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
EXIT_REPLACE_ME = 75
"""An agent's exit code when its node is going away and the run should go on elsewhere."""
EXIT_FOR_GOOD = 3
"""In a pod: the run has failed or was cancelled, so another pod would be of no use."""

_LONGEST_SOCKET_FOLDER = 50


def short_temp_dir() -> str:
    """A socket's path has at most about 100 bytes, and schedulers set TMPDIR to deep folders."""
    import tempfile

    usual = tempfile.gettempdir()
    return usual if len(usual.encode()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
