"""Copied to `__main__.py` in a launch's runtime folder, which makes that folder a program."""

import os
import sys
from pathlib import Path

if sys.version_info < (3, 10):  # noqa: UP036
    print("phalanx: this is Python %d.%d, and the agent needs 3.10 or later" % sys.version_info[:2])  # noqa: UP031
    sys.exit(2)

from phalanx.record.folder import Launch

launch_dir = Path(__file__).resolve().parent.parent
role, *arguments = sys.argv[1:] or [""]

if role in ("shell", "enclosed-shell"):
    from phalanx.agent import shell

    if arguments[0].startswith("--term="):  # Where no variable can be passed in.
        os.environ["TERM"] = arguments.pop(0).removeprefix("--term=")
    sys.exit(shell.main(launch_dir, int(arguments[0]), arguments[1:], is_enclosed=role != "shell"))
elif role == "steward":
    from phalanx.agent.slurm.steward import Steward

    sys.exit(Steward(Launch.at(launch_dir)).run(arguments))
elif role == "fetch-image":
    from phalanx.agent.enclosure import images

    sys.exit(images.main(Launch.at(launch_dir)))
elif role == "build-environment":
    from phalanx.agent import building

    sys.exit(building.main(Launch.at(launch_dir)))
elif role == "knock":
    from phalanx.agent import shell
    from phalanx.agent.ray import door

    node, command = int(arguments[0]), arguments[1:]
    if not Launch.at(launch_dir).result():
        sys.exit(door.knock(Launch.at(launch_dir), node, command))
    print(f"phalanx: the run has ended, so this is on {os.uname().nodename}", file=sys.stderr)
    sys.exit(shell.main(launch_dir, node, command, is_enclosed=False))
elif role == "ray-steward":
    from phalanx.agent.ray import steward

    sys.exit(steward.main(Launch.at(launch_dir), *arguments))
elif role == "ray-bundle":
    from phalanx.agent.ray import bundle

    sys.exit(bundle.main(Launch.at(launch_dir), int(arguments[0])))
elif role == "ray-lookout":
    from phalanx.agent.ray import lookout

    sys.exit(lookout.main())
elif role == "lepton-worker":
    from phalanx.agent.lepton import worker

    sys.exit(worker.main(Launch.at(launch_dir)))
elif role == "pod":
    from phalanx.agent import pod

    sys.exit(pod.main(Launch.at(launch_dir)))
else:
    from phalanx.agent import main

    sys.exit(main.main(launch_dir))
