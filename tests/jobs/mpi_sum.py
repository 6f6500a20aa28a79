import os
import sys

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
assert (world.rank, world.size) == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
if f"{world.rank}@{os.environ['PHALANX_ATTEMPT']}" in sys.argv:
    world.Abort(7) if "--abort" in sys.argv else os._exit(7)
total = np.empty(100_000)
world.Allreduce(np.full_like(total, world.rank + 1), total)
neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
print(f"rank {world.rank} of {world.size} has the sum {total[-1]:g} among {neighbours} on {os.uname().nodename}")
