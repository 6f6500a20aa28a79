"""The checkpoints in a folder, for a reader outside the job. Nothing is changed."""

import json
import posixpath
import re
from typing import Any

from phalanx.record.files import Json


def kept(files: Any, folder: str) -> list[tuple[str, Json]]:
    """Each one's path and metrics, oldest first. Reported ones if there are any, and else a Checkpointer's."""
    names = files.ls(folder, detail=False) if files.isdir(folder) else []
    ours = (name for name in names if re.fullmatch(r"(report|step)-.*\.json", posixpath.basename(name)))
    manifests = {name.removesuffix(".json"): json.loads(files.cat_file(name)) for name in ours}
    # Of one checkpoint's copies, the lowest rank's comes last and so stands.
    by_rank = sorted((path for path in manifests if "identity" in manifests[path]), key=lambda p: -manifests[p]["rank"])
    reported = {tuple(manifests[path]["identity"]): path for path in by_rank}.values()
    paths = sorted(reported, key=lambda path: reported_age(manifests[path]))
    paths = paths or sorted(manifests, key=lambda path: (manifests[path]["step"], manifests[path]["time"]))
    return [(path, manifests[path]["metrics"]) for path in paths]


def reported_age(manifest: Json) -> tuple[int, int, int]:
    generation, _, moment, _ = manifest["identity"]
    return generation, moment, manifest["number"]
