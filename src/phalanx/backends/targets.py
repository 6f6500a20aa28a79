"""Targets: backends with their settings and defaults, saved under a name. Each is a file in `$PHALANX_HOME/targets`."""

import difflib
import os
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from phalanx.backends import BUILT_IN, at, named
from phalanx.backends.base import BackendConfig
from phalanx.errors import PhalanxError
from phalanx.home import home
from phalanx.record.files import Json, create_json, read_json, write_json

FORMAT = 1
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Target:
    name: str
    place: BackendConfig
    defaults: Json = field(default_factory=dict)
    """Keys of the job spec."""
    storage: str | None = None
    shapes: dict[str, Json] = field(default_factory=dict)
    """Named sets of keys of the job spec."""

    def shape(self, name: str) -> Json:
        if name in self.shapes:
            return self.shapes[name]
        if self.shapes:
            advice = f"It has {', '.join(self.shapes)}."
        else:
            advice = f"Save one with `phalanx target shape {self.name} {name}`."
        raise PhalanxError(f"The target {self.name} has no shape named {name}. {advice}")

    def to_json(self) -> Json:
        place = self.place._asdict() | {"settings": dict(self.place.settings)}
        return {"name": self.name, **place, "storage": self.storage, "defaults": self.defaults, "shapes": self.shapes}

    @classmethod
    def from_json(cls, stored: Json) -> "Target":
        settings = tuple(sorted(dict(stored.get("settings", {})).items()))
        place = BackendConfig(stored["backend"], stored["host"], stored["run_root"], stored["python"], settings)
        shapes = dict(stored.get("shapes", {}))
        return cls(stored["name"], place, dict(stored["defaults"]), stored.get("storage"), shapes)


def saved_names() -> list[str]:
    return sorted(path.stem for path in (home() / "targets").glob("[!.]*.json"))


def usable_names() -> list[str]:
    built_in = ["local", "slurm"] if shutil.which("sbatch") else ["local"]
    if _held_allocation():
        built_in.append("allocation")
    return list(dict.fromkeys([*built_in, *saved_names()]))


def hints(target: Target, was_chosen: bool) -> list[str]:
    """Point a user who holds a Slurm allocation to it, where a run on this target would leave it idle."""
    if not (job := _held_allocation()):
        return []
    way = "--on allocation starts at once on the nodes that it holds"
    if not was_chosen:
        return [f"this runs on this host only, though the shell is in Slurm job {job}; {way}"]
    if target.place.is_a("slurm") and not target.place.host:
        return [f"this queues a new job, though the shell is in Slurm job {job}; {way}"]
    return []


def find(name: str) -> Target:
    """Each backend's name is a target with no defaults, until one is saved under it."""
    if name in (saved := saved_names()):
        stored = read_json(_file(name)) or {}
        if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise PhalanxError(f"The target {name} was saved by a newer Phalanx. Upgrade to use it.")
        try:
            return Target.from_json({**stored, "name": name})
        except (KeyError, TypeError, ValueError):
            raise PhalanxError(f"{_file(name)} is damaged. Fix it, or `phalanx target rm {name}`.") from None
    if name in BUILT_IN:
        return Target(name, BackendConfig(name))
    known = list(dict.fromkeys([*BUILT_IN, *saved]))
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"There are {', '.join(known)}; `phalanx target add` saves more."
    raise PhalanxError(f"There is no target named {name}. {advice}")


def describe(target: Target) -> Json:
    """Give the target's settings and its capacity, or why that could not be had."""
    try:
        found: Json = {"partitions": [asdict(pool) for pool in at(target.place).pools()], "problem": None}
    except PhalanxError as error:
        found = {"partitions": [], "problem": str(error)}
    return target.to_json() | found


def require_name(name: str) -> None:
    if name == "local" or not _NAME.fullmatch(name):
        raise PhalanxError(
            f'{name!r} cannot name a target. Use up to 64 letters, digits and "._-", other than "local".'
        )


def configure(
    backend: str,
    host: str | None = None,
    run_root: str | None = None,
    python: str | None = None,
    storage: str | None = None,
    settings: Json | None = None,
    defaults: Json | None = None,
) -> tuple[BackendConfig, str | None]:
    """Check what a new target is given, and have its backend complete that. Returns its config and its storage."""
    # Paths that are not this machine's cannot be checked here.
    if named(backend).sees_our_files:
        if host is not None and not re.fullmatch(r"\w[\w.@:%+/\[\]-]*", host):
            raise PhalanxError(f"{host!r} is not a host. Give what you type after `ssh`; options go in ~/.ssh/config.")
        if run_root and not _is_plain(run_root):
            raise PhalanxError(f"{run_root!r} cannot hold runs. Give a plain path, with no colon or variable.")
        if run_root and not host:
            run_root = str(Path(run_root).expanduser().resolve())
    texts = {name: "yes" if value is True else str(value) for name, value in (settings or {}).items() if value}
    given = BackendConfig(backend, host, run_root or None, python or None, tuple(sorted(texts.items())))
    config, storage = named(backend).locate(given, storage, defaults or {})
    return config._replace(backend=backend), storage


def checked_storage(storage: str | None, is_remote: bool) -> str | None:
    if storage and re.fullmatch(r"s3://[\w.-]+(/.*)?", storage):
        return storage.rstrip("/")
    if storage and not _is_plain(storage):
        raise PhalanxError(f"{storage!r} cannot be a storage. Give a plain path, or s3://BUCKET/PREFIX.")
    return str(Path(storage).expanduser().resolve()) if storage and not is_remote else storage or None


def save(target: Target, replace: bool) -> None:
    require_name(target.name)
    file, stored = _file(target.name), {"format": FORMAT, **target.to_json()}
    file.parent.mkdir(parents=True, exist_ok=True)
    if replace:
        write_json(file, stored)
    elif not create_json(file, stored):
        raise PhalanxError(f"The target {target.name} exists. Add --force to replace it.")


def remove(name: str) -> None:
    if name not in saved_names():
        find(name)
        raise PhalanxError(f"{name} is built in, so there is nothing to remove.")
    _file(name).unlink()


def _held_allocation() -> str | None:
    """Give the Slurm job that this shell is in, unless the shell belongs to a run, which has those nodes."""
    return None if "PHALANX_RUN_ID" in os.environ else os.environ.get("SLURM_JOB_ID")


def _is_plain(path: str) -> bool:
    return path.isprintable() and not set(path) & set(":$")


def _file(name: str) -> Path:
    return home() / "targets" / f"{name}.json"
