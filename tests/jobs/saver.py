"""Saves on SIGTERM and exits 0, as Lightning does. Its save ends when there is a file named `saved`."""

import os
import signal
import time

rank, attempt = os.environ["RANK"], os.environ["PHALANX_ATTEMPT"]
warnings = []
signal.signal(signal.SIGTERM, lambda *_: warnings.append(1))
print(f"rank {rank} is up")
while attempt == "1" and not warnings:
    time.sleep(0.02)
print(f"rank {rank} is saving")
while not os.path.exists("saved"):
    time.sleep(0.02)
print(f"rank {rank} saved after {len(warnings)} warnings")
