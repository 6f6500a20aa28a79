"""What all routes share."""

import json
from typing import Annotated, Any

from fastapi import Depends
from fastapi.responses import JSONResponse

from phalanx.errors import PhalanxError
from phalanx.home import runs_dir
from phalanx.runs.run import Run


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Escaped, since a file's name need not be UTF-8."""
        return json.dumps(content).encode()


class Missing(PhalanxError):
    status = 404


def describe(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}."
    return str(error)


def run_by_id(run_id: str) -> Run:
    if not (run_id.isascii() and run_id.isalnum() and len(run_id) < 100 and (runs_dir() / run_id).is_dir()):
        raise Missing(f"There is no run {run_id}. It may have been deleted.")
    return Run.open(runs_dir() / run_id)


NamedRun = Annotated[Run, Depends(run_by_id)]
