"""Finding runs by id, prefix or name."""

import os

from phalanx.errors import PhalanxError
from phalanx.home import home, runs_dir
from phalanx.runs import index
from phalanx.runs.run import Run


def names() -> dict[str, str]:
    """Map each run's id to its name, newest first."""
    listing = index.read()
    rows = [*listing.ended, *(run.header | {"id": run.id} for run in listing.unfinished)]
    return {row["id"]: row["name"] for row in index.newest_first(rows)}


def find(reference: str, unique_name: bool = False) -> Run:
    """Open the run with this id, unique prefix, "last" or name. A name means its newest, unless `unique_name`."""
    if reference.isalnum() and os.path.isdir(runs_dir() / reference):
        return Run.open(runs_dir() / reference)
    ids, runs = index.ids(), names()
    if reference == "last":
        last = Run.open(runs_dir() / next(iter(runs))) if runs else None
        # An older run's success must not stand in for one that cannot be read.
        for folder in (runs_dir() / each for each in ids if each not in runs):
            if folder.is_dir() and (not last or folder.stat().st_mtime > last.header["created"]):
                raise PhalanxError(
                    f"Run {folder.name} may be the last, and cannot be read. `phalanx status {folder.name}` says why."
                )
        if last:
            return last
    named = [run for run, name in runs.items() if name == reference]
    prefixed = [each for each in ids if reference and each.startswith(reference)]
    matches = (named if unique_name else named[:1]) or prefixed
    if len(matches) == 1:
        return Run.open(runs_dir() / matches[0])
    if matches:
        listed = ", ".join(matches[:8]) + (", ..." if len(matches) > 8 else "")
        raise PhalanxError(f"{reference} matches {len(matches)} runs ({listed}). Give one's id.")
    if not ids:
        raise PhalanxError(f"There are no runs in {home()}. Start one with `phalanx run train.py`.")
    raise PhalanxError(f"No run has the id or name {reference}. `phalanx ls` lists them, and `last` is the newest.")
