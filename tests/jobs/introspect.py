"""Prints what a script can see of how it was started."""

import atexit
import json
import os
import random
import signal
import sys
import threading

import numpy
import torch
from torch.utils.data import DataLoader, Dataset


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index**2


if __name__ == "__main__":
    atexit.register(print, "atexit ran")
    main = sys.modules["__main__"]
    same = {
        "main": [main.__name__, main.__file__, repr(main.__spec__), sorted(vars(main))],
        "argv": sys.argv,
        "path": sys.path,
        "flags": repr(sys.flags),
        "depth": sys._getframe().f_back is None,
        "threads": [torch.get_num_threads(), threading.active_count()],
        "handlers": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "import": repr(__import__),
    }
    for method in ("fork", "spawn") if os.environ.get("RANK", "0") == "0" else ():
        same[method] = [int(x) for x in DataLoader(Squares(), num_workers=1, multiprocessing_context=method)]
    # Workers that are still alive at exit must not hold it up.
    unfinished = iter(DataLoader(range(10**9), num_workers=1))
    next(unfinished)
    print("same", json.dumps(same))
    print("random", torch.rand(1).item(), numpy.random.rand(), random.random())
