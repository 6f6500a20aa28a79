"""Commands on much: many runs, a long log, and a folder of many files. Each also at a tenth of the size."""

import contextlib
import os
import subprocess
import time
from functools import partial

from measure import PHALANX, compare, copy_run, grow_log, started


def cost(contender, *words, memory=False):
    # GNU time, since a child of this process would start out with this one's memory on its account.
    began = time.perf_counter()
    command = ["/usr/bin/time", "--format=%M", "phalanx", *words]
    done = subprocess.run(command, env=contender.env, cwd=contender.folder / "code", check=True, capture_output=True)
    return int(done.stderr.split()[-1]) / 1000 if memory else time.perf_counter() - began


def submit(contender, edit):
    if edit:
        (contender.folder / "code/edited.py").write_text(str(time.time()))
    seconds = cost(contender, "run", "--detach", "--", "true")
    cost(contender, "wait")
    return seconds


with contextlib.ExitStack() as cleanup:
    sizes, runs = {}, {}
    for name, tenths in (("full", 10), ("a tenth", 1)):
        sizes[name] = contender = cleanup.enter_context(started([*PHALANX, "--", "echo", "one line"]))
        contender.finish()
        runs[contender] = run = next(contender.folder.glob("home/runs/*"))
        copy_run(run, 1000 * tenths - 1)
        grow_log(run / "attempts/1/rank-0.log", 10**8 * tenths)
        for number in range(2000 * tenths):
            (file := contender.folder / f"code/part{number // 100}/module{number}.py").parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_bytes(b"x = 1\n" * 500)
        (contender.folder / "code/.gitignore").write_text("*.pyc\n/data/\n*.log\nbuild/\n")
        print(f"{name}: the first ls, which fills the index, took {cost(contender, 'ls'):.2f} s")
    os.sync()

    def tail(contender, memory):
        return cost(contender, "logs", runs[contender].name, "--tail=20", memory=memory)

    for title, unit, measure in (
        ("ls with 10,000 runs", "s", lambda contender: cost(contender, "ls")),
        ("logs --tail of 1 GB", "s", partial(tail, memory=False)),
        ("logs --tail of 1 GB, peak memory", "MB", partial(tail, memory=True)),
        ("run --detach of 20,000 files, one of them edited", "s", partial(submit, edit=True)),
        ("run --detach of 20,000 files, unchanged", "s", partial(submit, edit=False)),
    ):
        compare(title, unit, {name: partial(measure, each) for name, each in sizes.items()}, 9, baseline="a tenth")
