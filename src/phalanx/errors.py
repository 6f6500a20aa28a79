"""The errors that users see."""

import contextlib
import os
from collections.abc import Iterator


class PhalanxError(Exception):
    """A fault that the user can fix. The message says what failed, where, and what to do."""

    key: str | None = None
    """The key of the job spec that is at fault, for a form to point at."""


class RunRemoved(PhalanxError):
    """The run has vanished since it was opened."""

    status = 404


class RunFailed(PhalanxError):
    """A run whose result was asked for did not succeed. The message is what `phalanx why` says."""

    result: object = None
    """From `TorchTrainer.fit`: the `Result`, with the metrics and checkpoints up to the failure."""


def describe(error: Exception) -> str:
    """Word an error for the user. An OSError gives its file and its reason, and no number."""
    if not isinstance(error, OSError):
        return str(error)
    where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
    return f"{where}{error.strerror or error}."


@contextlib.contextmanager
def about(key: str) -> Iterator[None]:
    """Mark the errors that are raised inside as faults of this key of the job spec."""
    try:
        yield
    except PhalanxError as error:
        error.key = error.key or key
        raise
