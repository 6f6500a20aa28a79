"""From a spec to a plan: everything is checked, and nothing is changed."""

import contextlib
import os
import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from phalanx import backends
from phalanx.backends import targets
from phalanx.backends.base import Backend, Plan
from phalanx.backends.targets import Target
from phalanx.errors import PhalanxError
from phalanx.home import home, runs_dir
from phalanx.job import commands
from phalanx.job.spec import JobSpec, with_defaults
from phalanx.record.job import Job
from phalanx.record.outcome import State
from phalanx.runs.paths import Paths
from phalanx.runs.run import Run
from phalanx.storage import snapshot
from phalanx.storage.snapshot import Snapshot

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"
_REMOTE_RUN_ROOT = "~/phalanx-runs"
_OWN_CODE = re.compile(r"^[ \t]*(?:- +)?(?:(?:-e|--editable)[ =]*)?(?:\.{1,2}(?:[/\[].*)?|file:.*)\s*$", re.MULTILINE)
_LAPSED = (
    "the script goes to Slurm as it is, so these promises lapse: its success is Slurm's word, which a pipe or a last "
    "command can falsify; nothing is checked, restarted or requeued, and no hang is noticed; there are no logs by "
    "rank, and no `why`, `stacks`, `shell` or `resume`"
)


@dataclass(frozen=True)
class Prepared:
    spec: JobSpec
    """As it was asked for, without the target's defaults."""
    name: str
    target: Target
    plan: Plan
    code: Snapshot | None
    """None when a resumed run keeps the code that it has."""
    warnings: list[str] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        return backends.at(self.target.place)


def prepare(spec: JobSpec, source_dir: Path, dry_run: bool = False) -> Prepared:
    """A dry run makes do with a cluster that cannot be asked."""
    run_id = "".join(secrets.choice(_ID_LETTERS) for _ in range(8))
    target = targets.find(spec.on)
    paths = Paths(source_dir.resolve(), backends.at(target.place).host, dry_run)
    if target.place.host:
        root = paths.in_home(target.place.run_root or _REMOTE_RUN_ROOT)
        target = replace(target, place=target.place._replace(run_root=root))
    elif os.pathsep in str(target.place.run_root or runs_dir()):
        raise PhalanxError(f"{home()} has a colon, which PYTHONPATH cannot hold. Set PHALANX_HOME to another path.")
    return _prepare(spec, spec.name, target, paths, run_id, 1, kept=None)


def prepare_resume(run: Run, spec: JobSpec, update_code: bool, dry_run: bool = False) -> Prepared:
    status, earlier = run.status(), run.launch.job()
    if earlier.as_is:
        raise PhalanxError(f"Run {run.id} went to Slurm as it is, so it cannot be resumed. Start a new run.")
    if status.out_of_touch:
        raise PhalanxError(str(status.reason))
    if status.state.live or not run.is_gone():
        raise PhalanxError(f"Run {run.id} is {status.state} and may still be at work. Cancel it first, or wait for it.")
    unchanged = spec.model_dump() == JobSpec(**run.launch.request()["spec"]).model_dump()
    if status.state is State.SUCCEEDED and not update_code and unchanged:
        raise PhalanxError(
            f"Run {run.id} succeeded, so there is nothing to resume. Change an option, or start a new run."
        )
    folder = run.backend.folder(run.id)
    if run.backend.host.ask("absent", paths=[str(folder.token_file)]):
        raise PhalanxError(f"{run.backend.host.spell(folder.path)} has been deleted, so start a new run.")
    target = run.target
    # The run stays where it is, but a default that was mended since then counts.
    with contextlib.suppress(PhalanxError):
        if (now := targets.find(target.name)).place[:2] == target.place[:2]:
            target = replace(target, defaults=now.defaults)
    paths = Paths(Path(earlier.source_dir or "."), run.backend.host, dry_run)
    return _prepare(spec, run.name, target, paths, run.id, run.launch.number + 1, None if update_code else earlier)


def _prepare(
    asked: JobSpec, name: str | None, target: Target, paths: Paths, run_id: str, number: int, kept: Job | None
) -> Prepared:
    spec = asked if asked.as_is else with_defaults(asked, target.defaults, target.name)
    source_dir, backend = paths.source_dir, backends.at(target.place)
    command = kept.command if kept else _command(spec, source_dir)
    name = name or commands.default_name(command)
    # A set-up command may be what provides a path, the program or the script.
    links = {**(kept.links if kept else {}), **paths.links(spec.links, must_exist=not spec.setup)}
    datasets = paths.datasets(spec.datasets, must_exist=not spec.setup)
    chosen = {key: value for key, value in spec.model_dump().items() if value is not None} | {
        "command": command,
        "links": links,
        "datasets": datasets,
        "environment": spec.environment and paths.environment(spec.environment),
        "requirements": spec.requirements and paths.in_code(spec.requirements),
        "source_dir": str(source_dir),
    }
    job, warnings, code = Job.from_json(chosen), [_LAPSED] * spec.as_is, None
    if commands.is_launcher(command) and spec.launcher != "node":
        warnings.append("the command is itself a launcher and will run once a rank; you probably want --launcher node")
    if kept is None:
        code = _survey(job, paths, warnings)
        data_is_left = "data/" in code.left_out and not any(PurePosixPath(each).parts[0] == "data" for each in links)
        if data_is_left and not target.place.host:
            code.left_out.remove("data/")
            job = replace(job, links={**links, "data": str(source_dir / "data")})
        elif data_is_left:
            warnings.append(
                f"data/ stays on this machine; --link data=PATH gives the job a folder on {target.place.host}"
            )
    launch = backend.folder(run_id).launch(number)
    plan = backend.plan(spec.model_copy(update={"name": name}), job, launch, paths.dry_run)
    return Prepared(asked, name, target, plan, code, [*plan.warnings, *warnings])


def _command(spec: JobSpec, source_dir: Path) -> list[str]:
    if not spec.as_is:
        return commands.localize(commands.to_arguments(spec.command), source_dir)
    script, *arguments = commands.localize([os.path.join(".", spec.command[0]), *spec.command[1:]], source_dir)
    if os.path.isabs(script) or not (source_dir / script).is_file():
        raise PhalanxError(f"{spec.command[0]} is not a file in {source_dir}. Run phalanx from a folder that holds it.")
    return [script, *arguments]


def _survey(job: Job, paths: Paths, warnings: list[str]) -> Snapshot:
    source_dir, script = paths.source_dir, commands.script_of(job.command)
    if not (job.setup or job.as_is):
        if script and not (paths.host.alias and os.path.isabs(script)):
            commands.require_script(script, source_dir)
        if not (paths.host.alias or job.modules or job.environment or job.requirements):
            commands.require_program(job.command, source_dir, {**os.environ, **job.env})
    if script and os.path.isabs(script):
        if script != job.command[0]:
            where = (
                f"it must be at that path on {paths.host.alias}"
                if paths.host.alias
                else "later edits will reach the job"
            )
            warnings.append(f"{script} lies outside {source_dir}, so it is not frozen: {where}")
        script = None
    elif script and job.setup and not (source_dir / script).exists():
        warnings.append(f"{script} does not exist in {source_dir}; the job fails unless its set-up creates it")
    not_code = (source_dir / name for name in (*job.links, *job.datasets.values()))
    needed = [os.path.normpath(script)] if script else []
    return snapshot.survey(source_dir, {home(), runs_dir(), *not_code}, [*needed, *_requirement_files(job, paths)])


def _requirement_files(job: Job, paths: Paths) -> list[str]:
    if not job.requirements:
        return []
    from phalanx.agent import building

    files = building.with_included(paths.source_dir / job.requirements)
    for file, content in files.items():
        if own := _OWN_CODE.search(building.text_of(content)):
            raise PhalanxError(
                f"{file.name} has `{own[0].strip()}`, but an environment is shared by all runs with the same file, "
                "so it would hold old code. Remove that line: the work folder is importable, or --env PYTHONPATH=src."
            )
    return [paths.in_code(str(file)) for file in files]
