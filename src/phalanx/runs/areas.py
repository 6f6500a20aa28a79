"""Opening a target's file area."""

import contextlib
from collections.abc import Iterator, Mapping

from phalanx import backends
from phalanx.backends import targets
from phalanx.hosts.files import HostFiles
from phalanx.job.spec import secret_names
from phalanx.runs.paths import storage_root
from phalanx.storage import s3, secrets
from phalanx.storage.area import Area


@contextlib.contextmanager
def area_of(target_name: str) -> Iterator[Area]:
    """The target's own variables and secrets reach S3, so that it is set up once for client and jobs."""
    target = targets.find(target_name)
    root = storage_root(target)
    if not root.startswith("s3://"):
        yield Area(HostFiles(backends.at(target.place).host), root)
        return
    files = s3.files(variables(target.defaults.get("env", {}), secret_names(target.defaults.get("secrets", []))))
    with s3.explained(root):
        yield Area(files, root.removeprefix("s3://"))


def variables(env: Mapping[str, str], secret_of: Mapping[str, str]) -> dict[str, str]:
    return {**env, **{variable: secrets.value(name, variable) for variable, name in secret_of.items()}}
