"""Copied to `__main__.py` in a launch's runtime folder, which makes that folder a program."""

import sys
from pathlib import Path

launch_dir = Path(__file__).resolve().parent.parent

if sys.argv[1:2] == ["shell"]:
    from phalanx.agent import shell

    sys.exit(shell.main(launch_dir, int(sys.argv[2]), sys.argv[3:]))
else:
    from phalanx.agent import main

    sys.exit(main.main(launch_dir))
