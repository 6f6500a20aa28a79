"""A failure on demand, so that the recipes can show a restart. A real script needs nothing like it."""

import os
import signal
import time


def crash_once(step, crash_at):
    """Kill rank 1 at the step `crash_at`, unless the job has already been restarted."""
    if not crash_at or os.environ.get("RANK") != "1" or os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0":
        return
    if step == crash_at // 3:
        time.sleep(1)  # These models train so fast that a save every second might otherwise never fall due.
    if step == crash_at:
        os.kill(os.getpid(), signal.SIGKILL)
