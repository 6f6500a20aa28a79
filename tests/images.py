"""A container image made from this machine's own Python, since tests reach no public registry."""

import re
import shutil
import subprocess
from pathlib import Path

PROGRAMS = ("/usr/bin/python3", "/bin/bash", "/bin/sh", "/bin/cat")


def make_tree(root):
    library = subprocess.check_output([PROGRAMS[0], "-c", "import os; print(os.path.dirname(os.__file__))"], text=True)
    library = Path(library.strip())
    shutil.copytree(library, root / library.relative_to("/"), ignore=shutil.ignore_patterns("test", "config-*"))
    linked = subprocess.run(["ldd", *PROGRAMS, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    for path in map(Path, {*PROGRAMS, *re.findall(r"(/\S+) \(0x", linked.stdout)}):
        (root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))
    for folder in ("etc", "tmp"):
        (root / folder).mkdir()
    (root / "etc/image-name").write_text("tiny")
    return root
