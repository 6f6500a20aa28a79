"""Reads the configuration file of a job's `accelerate launch` line."""

import os

import yaml

from phalanx.backends.targets import Target
from phalanx.job.spec import JobSpec
from phalanx.record.files import Json
from phalanx.remote.host import LinkDown
from phalanx.runs.paths import Paths

_ACCELERATE_DEFAULT = "${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/accelerate/default_config.yaml"


def read(spec: JobSpec, target: Target, paths: Paths, file: str | None) -> Json | None:
    """Read `file`, or else the default one. Return None if only a node can tell what it holds."""
    job = {**target.defaults, **spec.model_dump(exclude_unset=True)}
    if file is None and (job.get("image") or job.get("setup") or "HF_HOME" in job.get("env", {})):
        return None
    try:
        if file is None:
            text = paths.host.run(["/bin/bash", "-c", f'cat "{_ACCELERATE_DEFAULT}" 2>/dev/null'])[0].output
        elif spec.code or (os.path.isabs(file) and target.place.is_remote):
            return None
        else:
            text = (paths.source_dir / file).read_text(errors="replace")
        config = yaml.safe_load(text) or {}
    except (OSError, LinkDown, yaml.YAMLError):
        return None
    return config if isinstance(config, dict) else None
