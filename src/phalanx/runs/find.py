"""Finding runs by id, prefix or name."""

import contextlib
import os

from phalanx.errors import PhalanxError
from phalanx.home import home, runs_dir
from phalanx.runs.run import Run


def all_runs() -> tuple[list[Run], list[str]]:
    """The runs, newest first, and a message for each that could not be opened."""
    runs, problems = [], []
    folder = runs_dir()
    for name in _ids():
        try:
            runs.append(Run.open(folder / name))
        except PhalanxError as error:
            if (folder / name).is_dir():
                problems.append(str(error))
    return sorted(runs, key=lambda run: run.header["created"], reverse=True), problems


def find(reference: str, unique_name: bool = False) -> Run:
    """`reference` is an id, a unique prefix of one, "last", or a name (its newest run, unless `unique_name`)."""
    ids = _ids()
    if reference in ids:
        return Run.open(runs_dir() / reference)
    runs = all_runs()[0]
    if reference == "last" and runs:
        return runs[0]
    named = [run.id for run in runs if run.name == reference]
    matches = (named if unique_name else named[:1]) or [
        each for each in ids if reference and each.startswith(reference)
    ]
    if len(matches) == 1:
        return Run.open(runs_dir() / matches[0])
    if matches:
        listed = ", ".join(matches[:8]) + (", ..." if len(matches) > 8 else "")
        raise PhalanxError(f"{reference} matches {len(matches)} runs ({listed}). Give one's id.")
    if not ids:
        raise PhalanxError(f"There are no runs in {home()}. Start one with `phalanx run train.py`.")
    raise PhalanxError(f"No run has the id or name {reference}. `phalanx ls` lists them.")


def _ids() -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return sorted(name for name in os.listdir(runs_dir()) if not name.startswith("."))
    return []
