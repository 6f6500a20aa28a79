"""From a prepared plan to a run."""

import contextlib
import hashlib
import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict

from phalanx import __version__
from phalanx.backends.base import Rejected
from phalanx.errors import PhalanxError
from phalanx.home import runs_dir
from phalanx.hosts.host import LinkDown, connect
from phalanx.record import FORMAT
from phalanx.record.files import write_json
from phalanx.record.folder import Launch, RunFolder
from phalanx.runs.prepare import Prepared
from phalanx.runs.run import Run
from phalanx.storage import runtime

_RESERVE_BYTES = 256 * 1024


def submit(prepared: Prepared, say: Callable[[str], None] = lambda text: None) -> Run:
    """The launch is built under a hidden name and then renamed, so nobody ever sees half of one."""
    backend, there = prepared.backend, prepared.plan.launch
    here = RunFolder(runs_dir() / there.run.id).launch(there.number)
    is_first = here.number == 1
    draft = RunFolder((runs_dir() if is_first else here.run.path) / f".draft-{secrets.token_hex(4)}").launch(
        here.number
    )
    drafted, final, placed = ((each.run if is_first else each).path for each in (draft, here, there))
    try:
        _write_launch(draft, prepared)
        if is_first:
            _write_run(draft.run, there.run.id, prepared)
        backend.stage(prepared.plan, draft, say)
        drafted.rename(final)
        backend.submit(prepared.plan, say)
    except Rejected:
        with contextlib.suppress(LinkDown):
            backend.host.ask("remove", path=str(placed))
        connect(None).ask("remove", path=str(final))
        raise
    except OSError as error:
        if not is_first and final.exists() and drafted.exists():
            raise PhalanxError(f"Run {there.run.id} has just been resumed by another command.") from None
        is_ours = placed == final or str(runs_dir()) in str(error.filename or runs_dir())
        where, setting = (final, "set PHALANX_HOME") if is_ours else (backend.host.spell(placed), "change --run-root")
        raise PhalanxError(
            f"Could not create {where}: {error.strerror or error}. Free some space there, or {setting}."
        ) from None
    finally:
        shutil.rmtree(draft.run.path, ignore_errors=True)
    return Run.open(here.run.path)


def _write_launch(launch: Launch, prepared: Prepared) -> None:
    launch.path.mkdir(parents=True)
    if prepared.code:
        prepared.code.write(launch.code_archive)
    runtime.write(launch.runtime_dir)
    # Space that agents give up to record the result on a full disk. It looks random, so that it cannot be compressed
    # away, but is the same each time, so that it is uploaded only once.
    launch.reserve_file.write_bytes(hashlib.shake_128().digest(_RESERVE_BYTES))
    request = {
        "submitted": time.time(),
        "phalanx": __version__,
        "python": prepared.plan.python,
        "spec": prepared.spec.model_dump(exclude_unset=True),
        "job": asdict(prepared.plan.job),
    }
    write_json(launch.request_file, request)


def _write_run(run: RunFolder, run_id: str, prepared: Prepared) -> None:
    run.work_dir.mkdir()
    run.token_file.touch(mode=0o600)
    run.token_file.write_text(secrets.token_hex(32))
    header = {
        "format": FORMAT,
        "id": run_id,
        "name": prepared.name,
        "target": prepared.target.name,
        "place": prepared.target.to_json(),
        "created": time.time(),
    }
    write_json(run.header_file, header)
