"""Warm ranks beside cold ones, over openings that do more than import. Each job has 2 ranks and restarts once."""

import re
import textwrap

import pytest

ONCE, EACH_RANK, EACH_START = 1, 2, 4
"""How often the heavy library is imported. A plain 2 is for an opening that has to be run again."""

HEAVY = """
    import os
    setting = os.environ.get("SETTING")
    with open(os.environ["IMPORTS"], "a") as count:
        count.write("x")
"""
TAIL = """
def finish():
    import os, pathlib, sys, time
    print("saw", globals().get("seen"), heavy.setting, sys.gettrace(), sys.getprofile())
    attempt = os.environ["PHALANX_ATTEMPT"]
    pathlib.Path(f"done-{attempt}-{os.environ['RANK']}").touch()
    while not all(os.path.exists(f"done-{attempt}-{rank}") for rank in (0, 1)):
        time.sleep(0.01)
    if (attempt, os.environ["RANK"]) == ("1", "1"):
        pathlib.Path("last.ckpt").write_text("saved")
        os._exit(3)
    if attempt == "1":
        time.sleep(600)

finish()
"""
A_THREAD = (
    "import threading, time; thread = threading.Thread(target=time.sleep, args=[600], daemon=True); thread.start()"
)
A_NATIVE_THREAD = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
"""


def case(name, opening, imports, notice=None, files=None, fast=False):
    return pytest.param(opening, imports, notice, files or {}, id=name, marks=[] if fast else [pytest.mark.slow])


OPENINGS = [
    case(
        "prints, variables and the path",
        """
        import os, sys, warnings
        from pathlib import Path
        print("before", end=" ")
        os.environ["SETTING"] = "set"
        sys.path.insert(0, str(Path(__file__).resolve().parent / "extra"))
        import found, heavy
        warnings.warn("once a rank")
        os.write(2, b"natively\\n")
        import json
        seen = found.value
        """,
        ONCE,
        files={"extra/found.py": "value = 7; print('from found')"},
        fast=True,
    ),
    case(
        "logging to the console",
        """
        import logging
        logging.basicConfig(level="INFO", format="%(name)s %(message)s")
        logging.getLogger("job").info("importing")
        import heavy
        logging.getLogger("job").info("imported")
        """,
        ONCE,
    ),
    case(
        "logging to a file",
        """
        import logging, heavy
        logging.basicConfig(filename="job.log", format="%(message)s")
        import json
        logging.error("here")
        """,
        ONCE,
    ),
    case(
        "a file that is written, with imports made ahead",
        """
        with open("starts", "a") as starts:
            starts.write("x")
        import heavy
        """,
        ONCE,
    ),
    case(
        "a file that is written, then a variable",
        """
        import os
        open("starts", "a").write("x")
        os.environ["SETTING"] = "late"
        import heavy
        """,
        EACH_START,
        "t.py:2 writes starts, so each rank imports heavy itself, at every start",
    ),
    case(
        "a folder that is made",
        """
        import os
        os.makedirs("out/logs", exist_ok=True)
        os.environ["SETTING"] = "late"
        import heavy
        seen = os.listdir("out")
        """,
        ONCE,
    ),
    case(
        "a folder that is made if it is missing",
        "import heavy, folders\nimport json",
        2,
        files={"folders.py": "import os\nif not os.path.exists('out'):\n    os.makedirs('out/logs')"},
    ),
    case(
        "a variable that a module sets after it has read the rank",
        "import config\nimport heavy",
        EACH_RANK,
        "config.py:2 reads RANK",
        files={"config.py": "import os\nrank = os.environ.get('RANK')\nos.environ.update(SETTING='late')"},
    ),
    case(
        "a library's settings that are written",
        "from pathlib import Path\nPath('backend').write_text('torch')\nimport choosing, heavy\nseen = choosing.found",
        EACH_START,
        "t.py:2 writes backend",
        files={"site-packages/choosing.py": "import os; found = os.path.exists('backend')"},
    ),
    case(
        "a random number after the rank",
        """
        import os
        os.environ["SETTING"] = os.environ["RANK"]
        import heavy, numpy.random
        open(f"{numpy.random.rand()}.unique", "x")
        import yaml
        """,
        2 * EACH_RANK,
        "t.py:4 draws a random number, so each rank imports yaml itself",
    ),
    case(
        "a library that looks for the rank among all variables",
        "import scanning, heavy\nseen = scanning.rank",
        EACH_RANK,
        "importing scanning reads all variables",
        files={"site-packages/scanning.py": "import os; rank = os.environ.copy().get('RANK', '0')"},
    ),
    case(
        "a library's program that is ended at exit",
        "import serving, heavy",
        EACH_START,
        "importing serving starts a process",
        files={
            "site-packages/serving.py": """
                import atexit, subprocess
                helper = subprocess.Popen(["sleep", "600"])
                atexit.register(lambda: (helper.terminate(), print(helper.wait())))
            """
        },
    ),
    case(
        "a library that forks",
        "import heavy, managing\nseen = managing.shared.copy()",
        2,
        "forks, so each rank imports managing itself",
        files={"site-packages/managing.py": "import multiprocessing; shared = multiprocessing.Manager().dict(a=1)"},
    ),
    case(
        "a library's folder that it removes at exit",
        "import scratch, heavy\nimport os\nseen = os.path.isdir(scratch.folder)",
        EACH_START,
        "importing scratch keeps a temporary folder",
        files={
            "site-packages/scratch.py": """
                import atexit, shutil, tempfile
                atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
            """
        },
    ),
    case(
        "an optional import that fails, after the clock",
        "import time, heavy\nbegan = time.time()\ntry:\n    import broken\nexcept OSError:\n    pass",
        2,
        "t.py:2 uses the clock",
        files={"site-packages/broken.py": "print('trying'); raise OSError"},
    ),
    case(
        "a file that is being read",
        """
        source = open("lines", "rb", buffering=0)
        first = source.read(2)
        import heavy
        seen = first, source.read(2)
        """,
        ONCE,
        files={"lines": "aabbccdd"},
    ),
    case(
        "a checkpoint that appears",
        """
        import os, heavy, settings
        import json
        seen = settings.resume
        """,
        2,
        files={"settings.py": "import os; resume = os.path.exists('last.ckpt')"},
        fast=True,
    ),
    case(
        "a folder that is listed",
        "import heavy, glob\nseen = glob.glob('*.ckpt')\nimport json",
        2,
    ),
    case(
        "a seed",
        """
        import random, numpy as np
        random.seed(1)
        np.random.seed(2)
        import heavy
        seen = random.random(), np.random.rand()
        """,
        ONCE,
    ),
    case(
        "a library that seeds",
        "import seeding, random, heavy\nseen = random.random()",
        ONCE,
        files={"site-packages/seeding.py": "import random; random.seed(3); random.random()"},
    ),
    case(
        "the process id and the clock",
        """
        import os, time
        pid, began = os.getpid(), time.time()
        import heavy
        earlier = [os.path.getmtime(name) for name in os.listdir() if name == "last.ckpt"]
        seen = pid == os.getpid(), all(began > each - 0.02 for each in earlier)
        """,
        ONCE,
    ),
    case(
        "the rank, with imports made ahead",
        "import os\nseen = int(os.environ.get('RANK', 0)), os.getenv('MASTER_PORT') is None\nimport heavy",
        ONCE,
    ),
    case(
        "a variable made of the rank",
        "import os\nos.environ['SETTING'] = os.environ['LOCAL_RANK']\nimport heavy",
        EACH_RANK,
        "t.py:2 reads LOCAL_RANK, so each rank imports heavy itself, once",
        fast=True,
    ),
    case(
        "a variable made of the attempt",
        "import os\nos.environ['SETTING'] = os.environ['RANK'] + os.environ['PHALANX_ATTEMPT']\nimport heavy",
        EACH_START,
        "t.py:2 reads PHALANX_ATTEMPT",
    ),
    case(
        "a meeting point that is set",
        "import os\nos.environ['MASTER_PORT'] = '29500'\nimport heavy\nseen = os.environ['MASTER_PORT']",
        ONCE,
    ),
    case(
        "a copy of the environment",
        "import os, heavy\nenv = dict(os.environ)\nimport json\nseen = env['RANK'], env['PHALANX_ATTEMPT']",
        ONCE,
    ),
    case(
        "a library that keeps a copy of the environment",
        "import copying, heavy\nseen = copying.env['RANK']",
        EACH_START,
        "importing copying keeps a copy of all variables",
        files={"site-packages/copying.py": "import os; env = os.environ.copy()"},
    ),
    case(
        "a library that reads the rank",
        "import outer, heavy\nseen = outer.inner.rank",
        EACH_RANK,
        "importing inner reads RANK, so each rank imports outer itself, once",
        files={
            "site-packages/outer.py": "print('outer'); import inner",
            "site-packages/inner.py": "import os; rank = os.environ.get('RANK', '0'); print('inner', rank)",
        },
    ),
    case(
        "a rank-zero decorator",
        """
        import heavy, rank_zero
        @rank_zero.only
        def greet():
            print("greeting")
        greet()
        import json
        """,
        ONCE,
        files={
            "rank_zero.py": """
                import os
                def only(function):
                    return function if os.environ.get("RANK", "0") == "0" else lambda: None
            """
        },
    ),
    case(
        "dotenv",
        "from dotenv import load_dotenv\nload_dotenv('vars')\nimport heavy",
        ONCE,
        files={"vars": "SETTING=${HOME}/cache"},
    ),
    case(
        "dotenv with the rank",
        "from dotenv import load_dotenv\nload_dotenv('vars')\nimport heavy",
        EACH_START,
        "reads all variables",
        files={"vars": "SETTING=cache-${RANK}"},
    ),
    case(
        "handlers",
        """
        import atexit, gc, signal, sys
        before = signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        atexit.register(print, "at exit")
        gc.disable()
        import heavy
        signal.raise_signal(signal.SIGUSR1)
        seen = before, signal.getsignal(signal.SIGCHLD), gc.isenabled(), gc.get_threshold()
        """,
        ONCE,
    ),
    case(
        "a duplicate of the output",
        "import os, doubling, heavy\nos.write(doubling.out, b'through the duplicate\\n')",
        ONCE,
        files={"site-packages/doubling.py": "import os; out = os.dup(1)"},
    ),
    case(
        "a library's temporary folder",
        "import os, media, heavy\nseen = os.path.isdir(media.folder.name)\nmedia.folder.cleanup()",
        ONCE,
        files={"site-packages/media.py": "import tempfile; folder = tempfile.TemporaryDirectory()"},
    ),
    case(
        "a library that writes into the job's folder",
        "import heavy, noting",
        ONCE,
        "importing noting writes notes",
        files={"site-packages/noting.py": "open('notes', 'a').write('x')"},
    ),
    case(
        "a thread after the heavy imports",
        f"import heavy\n{A_THREAD}\nimport json\nseen = thread.is_alive()",
        ONCE,
    ),
    case(
        "a pool of threads that has ended",
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            seen = list(pool.map(abs, [-1, -2]))
        import heavy
        """,
        EACH_RANK,
        "t.py:3 starts a thread, so each rank imports heavy itself, once",
    ),
    case(
        "a library's thread",
        "import threaded, heavy\nseen = threaded.thread.is_alive()",
        EACH_START,
        "importing threaded starts a thread, so each rank imports threaded itself, and a standby",
        files={"site-packages/threaded.py": A_THREAD},
    ),
    case(
        "a thread that writes, and is waited for",
        """
        import threading
        thread = threading.Thread(target=lambda: open("starts", "a").write("x"))
        thread.start()
        thread.join()
        import heavy
        """,
        EACH_START,
        "t.py:2 starts a thread",
    ),
    case(
        "a library's native thread",
        "import os, native, heavy\nseen = len(os.listdir('/proc/self/task'))",
        EACH_START,
        "importing native starts a thread",
        files={"site-packages/native.py": A_NATIVE_THREAD},
    ),
    case(
        "a library's socket",
        """
        import os, listening, heavy
        open(f"port-{os.environ['PHALANX_ATTEMPT']}-{listening.server.getsockname()[1]}.unique", "x")
        """,
        EACH_START,
        "importing listening keeps a socket open",
        files={"site-packages/listening.py": "import socket; server = socket.create_server(('127.0.0.1', 0))"},
    ),
    case(
        "a program that is run",
        "import subprocess, heavy\nseen = subprocess.getoutput('echo $RANK')\nimport json",
        ONCE,
    ),
]


def write_job(user, script, files):
    site = user.folder / "site-packages"
    site.mkdir()
    user.env |= {"PYTHONPATH": str(site), "IMPORTS": str(user.folder / "imports")}
    for name, text in {"site-packages/heavy.py": HEAVY, **files}.items():
        user.write(f"../{name}" if name.startswith("site-packages/") else name, text)
    return user.write("t.py", script)


def imports_so_far(user):
    return len((user.folder / "imports").read_text())


def run_with_a_restart(user, *args):
    return user.run("--procs-per-node", 2, "--max-restarts", 1, *args)


def observed(job):
    """All that the ranks printed and wrote."""
    folder = job.folder.path
    logs = {
        str(log.relative_to(folder)): re.sub(rf"(?m)^\S+ |{job.id}", "", log.read_text())
        for log in folder.glob("attempts/*/*.log")
    }
    files = [path for path in job.work_dir.glob("*") if path.is_file() and path.suffix != ".unique"]
    assert ["saw " in log for log in logs.values()] == [True] * 4, logs
    return logs, {path.name: path.read_bytes() for path in files}


@pytest.mark.parametrize(("opening", "imports", "notice", "files"), OPENINGS)
def test_warm_ranks_do_what_cold_ones_do(user, opening, imports, notice, files):
    script = write_job(user, textwrap.dedent(opening).lstrip("\n") + "\n" + TAIL, files)
    warm = run_with_a_restart(user, script)
    assert imports_so_far(user) == imports, warm.stderr
    assert notice in warm.stderr if notice else not re.search("phalanx: .*(itself|start cold)", warm.stderr), (
        warm.stderr
    )
    assert observed(warm) == observed(run_with_a_restart(user, "--no-preload", script))


REAL_LIBRARIES = """
import os
os.environ["HF_HOME"] = os.path.abspath("hub")

import lightning
import torch
import torchmetrics
import transformers
from lightning.pytorch.utilities import rank_zero_only
from transformers import Trainer

import heavy, models
import json

models.greet()
torchmetrics.utilities.prints.rank_zero_only(print)("torchmetrics' rank zero")
seen = (
    rank_zero_only.rank, type(rank_zero_only.rank), torchmetrics.utilities.prints.rank_zero_only.rank,
    os.path.relpath(transformers.utils.hub.constants.HF_HOME), transformers.BertConfig().hidden_size,
    torch.rand(1), torch.get_float32_matmul_precision(), torch.cuda._is_in_bad_fork(),
    sorted(os.environ),
)
"""
MODELS = """
    import dataclasses, logging
    import lightning, torch
    from lightning.pytorch.utilities import rank_zero_only

    log = logging.getLogger(__name__)
    torch.manual_seed(5)
    torch.set_float32_matmul_precision("high")

    @dataclasses.dataclass
    class Settings:
        width: int = 3

    class Model(lightning.LightningModule):
        @torch.no_grad()
        def sample(self): ...

    @rank_zero_only
    def greet():
        print("Lightning's rank zero")
"""


@pytest.mark.slow
def test_lightning_and_transformers_are_imported_once_and_only_rank_0_is_rank_zero(user):
    script = write_job(user, REAL_LIBRARIES + TAIL, {"models.py": MODELS})
    warm = run_with_a_restart(user, script)
    assert imports_so_far(user) == ONCE, warm.stderr
    assert "itself" not in warm.stderr
    assert [warm.logs("--rank", rank).count("rank zero") > 0 for rank in (0, 1)] == [True, False]
    assert observed(warm) == observed(run_with_a_restart(user, "--no-preload", script))


def test_a_library_that_lists_all_variables_keeps_the_imports_shared_under_slurm(user):
    user.env["SLURM_JOB_ID"] = "1"
    script = write_job(user, "import os, tqdm, heavy\nprint('task', os.environ['SLURM_PROCID'])", {})
    assert user.run("--procs-per-node", 2, script).printed(r"task (\d)") == ["0", "1"]
    assert imports_so_far(user) == ONCE


# The real one takes seconds to import.
LIKE_TORCHMETRICS = {
    "site-packages/torchmetrics/__init__.py": "",
    "site-packages/torchmetrics/utilities/__init__.py": "",
    "site-packages/torchmetrics/utilities/prints.py": """
        import os
        def rank_zero_only(function):
            return lambda *args: function(*args) if rank_zero_only.rank == 0 else None
        rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("use", ["rank_zero_only(print)('first')", "seen = [rank_zero_only.rank]"])
def test_an_opening_that_uses_rank_zero_only_gets_its_own_rank(user, use):
    opening = f"from torchmetrics.utilities.prints import rank_zero_only\n{use}\nimport heavy\n"
    script = write_job(user, opening + TAIL + "print(list(map(type, globals().get('seen', []))))", LIKE_TORCHMETRICS)
    assert observed(run_with_a_restart(user, script)) == observed(run_with_a_restart(user, "--no-preload", script))


def test_what_a_function_needs_is_imported_once_for_all_ranks(user):
    count, library = user.folder / "imports", user.folder / "site-packages"
    library.mkdir()
    (library / "heavy.py").write_text(textwrap.dedent(HEAVY))
    user.env |= {"IMPORTS": str(count), "PYTHONPATH": str(library)}
    user.driver(
        """
        import heavy, os
        os.remove(os.environ["IMPORTS"])
        px.run(px.Partial(lambda: heavy.setting), executor=here(ntasks_per_node=3))
        """
    )
    assert len(count.read_text()) == ONCE
