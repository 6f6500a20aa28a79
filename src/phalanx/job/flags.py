"""A spec as the command line that would ask for it."""

import json
import shlex

from phalanx.job import commands
from phalanx.job.spec import JobSpec

ADD_UP = {
    *("env", "links", "datasets", "sbatch", "secrets", "mounts"),
    *("node_selector", "tolerations", "resources", "pod_patch"),
}
"""The keys whose flags add to a job file's values, and are named in the singular."""


def flag(key: str) -> str:
    return f"--{(key.removesuffix('s') if key in ADD_UP else key).replace('_', '-')}"


def command_line(spec: JobSpec) -> str:
    options = []
    for key, value in spec.model_dump(exclude_defaults=True, exclude={"command"}).items():
        values = [f"{name}={each}" for name, each in value.items()] if isinstance(value, dict) else value
        for each in values if isinstance(values, list) else [values]:
            text = (
                json.dumps(each) if isinstance(each, dict) else f"{each:f}s" if isinstance(each, float) else str(each)
            )
            text = text.replace(".000000s", "s") if isinstance(each, float) else text
            joint = "=" if text.startswith("-") else " "
            options.append(flag(key) + ("" if each is True else joint + shlex.quote(text)))
    return " \\\n  ".join(["phalanx run", *options, "-- " + shlex.join(commands.to_arguments(spec.command))])
