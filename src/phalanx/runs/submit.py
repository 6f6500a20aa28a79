"""From a spec to a run. `prepare` checks everything and changes nothing; `submit` sends what it prepared."""

import glob
import os
import secrets
import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath

from phalanx import __version__, backends
from phalanx.backends.base import Backend, Plan
from phalanx.errors import PhalanxError
from phalanx.home import home
from phalanx.job import commands
from phalanx.job.spec import JobSpec
from phalanx.record import FORMAT
from phalanx.record.files import write_json
from phalanx.record.folder import Launch, RunFolder
from phalanx.record.job import Job
from phalanx.record.outcome import State
from phalanx.runs.find import runs_dir
from phalanx.runs.run import Run
from phalanx.storage import runtime, snapshot
from phalanx.storage.snapshot import Snapshot

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"
_RESERVE_BYTES = 256 * 1024


@dataclass(frozen=True)
class Prepared:
    spec: JobSpec
    name: str
    backend: Backend
    plan: Plan
    code: Snapshot | None
    """None when a resumed run keeps the code that it has."""
    warnings: list[str] = field(default_factory=list)


def prepare(spec: JobSpec, source_dir: Path) -> Prepared:
    run_id = "".join(secrets.choice(_ID_LETTERS) for _ in range(8))
    if os.pathsep in str(runs_dir()):
        raise PhalanxError(f"{home()} has a colon, which PYTHONPATH cannot hold. Set PHALANX_HOME to another path.")
    return _prepare(spec, source_dir.resolve(), RunFolder(runs_dir() / run_id).launch(1), kept=None)


def prepare_resume(run: Run, spec: JobSpec, update_code: bool) -> Prepared:
    status = run.status()
    if status.state.live or not run.is_gone():
        raise PhalanxError(f"Run {run.id} is {status.state} and may still be at work. Cancel it first, or wait for it.")
    if status.state is State.SUCCEEDED and not update_code and spec == JobSpec(**run.launch.request()["spec"]):
        raise PhalanxError(
            f"Run {run.id} succeeded, so there is nothing to resume. Change an option, or start a new run."
        )
    earlier = run.launch.job()
    launch = run.folder.launch(run.launch.number + 1)
    prepared = _prepare(spec, Path(earlier.source_dir or "."), launch, kept=None if update_code else earlier)
    return replace(prepared, name=run.name)


def submit(prepared: Prepared) -> Run:
    """The launch is built under a hidden name and then renamed, so nobody ever sees half of one."""
    launch = prepared.plan.launch
    hidden = f".draft-{secrets.token_hex(4)}"
    if launch.number == 1:
        final, draft = launch.run.path, runs_dir() / hidden
        staged = RunFolder(draft).launch(1)
    else:
        final, draft = launch.path, launch.run.path / hidden
        staged = RunFolder(draft).launch(launch.number)
    try:
        _write_launch(staged, prepared)
        if launch.number == 1:
            _write_run(staged.run, launch.run.id, prepared)
        (draft if launch.number == 1 else staged.path).rename(final)
        prepared.backend.submit(prepared.plan)
    except OSError as error:
        if launch.number > 1 and final.exists() and draft.exists() and staged.path.exists():
            raise PhalanxError(f"Run {launch.run.id} has just been resumed by another command.") from None
        raise PhalanxError(
            f"Could not create {final}: {error.strerror or error}. Free some space there, or set PHALANX_HOME."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Run.open(launch.run.path)


def _prepare(spec: JobSpec, source_dir: Path, launch: Launch, kept: Job | None) -> Prepared:
    backend = backends.for_target(spec.on)
    command = kept.command if kept else commands.localize(commands.to_arguments(spec.command), source_dir)
    links = {**(kept.links if kept else {}), **_links(spec, source_dir)}
    chosen = {key: value for key, value in spec.model_dump().items() if value is not None}
    datasets = {name: _dataset_location(name, spec, source_dir) for name in spec.datasets}
    job = Job.from_json(
        chosen | {"command": command, "links": links, "datasets": datasets, "source_dir": str(source_dir)}
    )
    plan = backend.plan(spec, job, launch, backend.capacity())
    warnings = list(plan.warnings)
    if commands.is_launcher(command) and spec.launcher != "node":
        warnings.append("the command is itself a launcher and will run once a rank; you probably want --launcher node")
    code = None
    if kept is None:
        # A set-up command may be what provides the program or the script.
        if not spec.setup:
            commands.require_runnable(command, source_dir, {**os.environ, **spec.env})
        code = _survey(command, source_dir, [*links, *datasets.values()], bool(spec.setup), warnings)
        if "data/" in code.left_out and not any(PurePosixPath(name).parts[0] == "data" for name in links):
            code.left_out.remove("data/")
            plan = replace(plan, job=replace(plan.job, links={**links, "data": str(source_dir / "data")}))
    return Prepared(spec, spec.name or commands.default_name(command), backend, plan, code, warnings)


def _survey(
    command: list[str], source_dir: Path, not_code: list[str], has_setup: bool, warnings: list[str]
) -> Snapshot:
    script = commands.script_of(command)
    if script and os.path.isabs(script):
        if script != command[0]:
            warnings.append(f"{script} lies outside {source_dir}, so it is not frozen: later edits will reach the job")
        script = None
    elif script and has_setup and not (source_dir / script).exists():
        warnings.append(f"{script} does not exist in {source_dir}; the job fails unless its set-up creates it")
    skip = {home(), runs_dir(), *(source_dir / name for name in not_code)}
    return snapshot.survey(source_dir, skip, script and os.path.normpath(script))


def _links(spec: JobSpec, source_dir: Path) -> dict[str, str]:
    links = {}
    for link in spec.links:
        name, _, source = link.partition("=")
        path = Path(os.path.normpath(source_dir / os.path.expanduser(source or name)))
        if not path.exists() and not spec.setup:
            raise PhalanxError(f"Cannot link {name}: {path} does not exist. Create it, or give --link {name}=SOURCE.")
        links[str(PurePosixPath(name))] = str(path)
    return links


def _dataset_location(name: str, spec: JobSpec, source_dir: Path) -> str:
    """A path is read where it is, never copied."""
    location = spec.datasets[name]
    if "://" in location:
        return location
    path = os.path.normpath(source_dir / os.path.expanduser(location))
    if not location or not (spec.setup or os.path.exists(path) or glob.glob(path)):
        raise PhalanxError(f"The dataset {name} is not at {path}. Give a Parquet file, a folder of them, or a URL.")
    return path


def _write_launch(launch: Launch, prepared: Prepared) -> None:
    launch.path.mkdir(parents=True)
    if prepared.code:
        prepared.code.write(launch.code_archive)
    runtime.write(launch.runtime_dir)
    # Space that agents give up to record the result on a full disk. Random, so that it cannot be compressed away.
    launch.reserve_file.write_bytes(os.urandom(_RESERVE_BYTES))
    request = {
        "submitted": time.time(),
        "phalanx": __version__,
        "spec": prepared.spec.model_dump(),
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
        "target": prepared.spec.on,
        "created": time.time(),
    }
    write_json(run.header_file, header)
