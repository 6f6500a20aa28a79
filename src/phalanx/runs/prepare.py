"""Turns a spec into a plan. It checks everything, and changes nothing."""

import contextlib
import os
import re
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from phalanx import backends
from phalanx.agent.containers import images
from phalanx.agent.node import building, software
from phalanx.agent.node.command import version_problem
from phalanx.agent.node.secrets import SHORTEST_MASKED, Mask, Secrets
from phalanx.backends import targets
from phalanx.backends.base import Backend, Plan
from phalanx.backends.targets import Target
from phalanx.errors import PhalanxError, about
from phalanx.home import home, runs_dir
from phalanx.job import commands
from phalanx.job.checks import parse_mount, secret_names, url_fault
from phalanx.job.options import OPTIONS
from phalanx.job.spec import JobSpec, with_defaults
from phalanx.record import debug
from phalanx.record.files import Json
from phalanx.record.folder import Launch
from phalanx.record.job import REHEARSE_VARIABLE, Job, Mount
from phalanx.record.notices import URL_VARIABLE, secret_name
from phalanx.record.outcome import State
from phalanx.remote import server
from phalanx.runs import damage, sources, user_files
from phalanx.runs.paths import Paths
from phalanx.runs.run import Run
from phalanx.storage import git, snapshot
from phalanx.storage import secrets as stored_secrets
from phalanx.storage.ignored_files import Reach

_WARNING_WITHOUT_AGENTS = (
    "the script goes to Slurm as it is, so these promises lapse: its success is Slurm's word, which a pipe or a last "
    "command can falsify; nothing is checked, restarted or requeued, and no hang is noticed; there are no logs by "
    "rank, and no `why`, `stacks`, `shell` or `resume`"
)
_WARNING_WITHOUT_TRAINER = (
    "--checkpoint-every seems to have nothing to hook: the code names no Trainer of Lightning's or of Transformers'"
)
_WARNING_OF_OPEN_WEBHOOK = (
    "--notify's URL is stored with the run, and whoever reads it can post to the channel; "
    "save it with `phalanx secret set NAME`, and give --notify secret:NAME"
)
_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"
_REMOTE_RUN_ROOT = "~/phalanx-runs"


@dataclass(frozen=True)
class Prepared:
    spec: JobSpec
    """As it was asked for, without the target's defaults."""
    name: str
    target: Target
    plan: Plan
    code: snapshot.Snapshot | None
    """None when the job runs in place, or a resumed run keeps the code that it has."""
    warnings: list[str]
    secrets: Secrets = field(repr=False)
    pickled: bytes | None = field(default=None, repr=False)
    fetched: sources.Fetched | None = None
    """Holds the code, where the spec names a source."""
    checkout: git.Checkout | None = None
    notices: Sequence[str] = ()
    replaces: Run | None = None
    """The run that is being resumed, if it has a launch that waits. Submitting cancels that."""

    @property
    def backend(self) -> Backend:
        return backends.at(self.target.place)


class Call(NamedTuple):
    """A function for the job to run."""

    pickled: bytes
    about: Json
    """See `Job.call`."""


def prepare(
    spec: JobSpec, source_dir: Path, dry_run: bool = False, target: Target | None = None, call: Call | None = None
) -> Prepared:
    """Plan a new run.

    A dry run makes do with a cluster that cannot be asked. A `target` that is given need not have been saved.
    """
    if os.environ.get(REHEARSE_VARIABLE) == "1" and spec.has_agents and "rehearse" not in spec.model_fields_set:
        spec = spec.model_copy(update={"rehearse": True})
    run_id = "".join(secrets.choice(_ID_LETTERS) for _ in range(8))
    with about("on"):
        target = target or targets.find(spec.on)
        paths = Paths(source_dir.resolve(), backends.at(target.place).host, dry_run)
    if target.place.is_remote:
        root = paths.in_home(target.place.run_root or _REMOTE_RUN_ROOT)
        target = replace(target, place=target.place._replace(run_root=root))
    elif os.pathsep in str(target.place.run_root or runs_dir()):
        raise PhalanxError(f"{home()} has a colon, which PYTHONPATH cannot hold. Set PHALANX_HOME to another path.")
    launch = backends.at(target.place).folder(run_id).launch(1)
    notices, warnings = list[str](), list[str]()
    if spec.has_agents and commands.is_launcher(commands.to_arguments(spec.command)):
        # The shell's parser is slow to import, and most commands need none.
        from phalanx.job import own_launcher
        from phalanx.runs import accelerate_config

        spec, notices, warnings = own_launcher.adapt(spec, partial(accelerate_config.read, spec, target, paths))
    if spec.has_agents:
        notices += targets.hints(target, was_chosen="on" in spec.model_fields_set or spec.rehearse)
    prepared = _prepare(spec, spec.name, target, paths, launch, None, call and call.about)
    return replace(prepared, pickled=call and call.pickled, warnings=warnings + prepared.warnings, notices=notices)


def prepare_resume(
    run: Run, spec: JobSpec, update_code: bool, dry_run: bool = False, command: list[str] | None = None
) -> Prepared:
    """Plan a run's next launch. `command` is the last launch's, with other arguments. See `resume.plan`."""
    status, earlier = run.status(), run.launch.job()
    run.backend.require_of_launch(run.launch, "resume")
    if status.out_of_touch:
        raise PhalanxError(str(status.reason))
    before = JobSpec(**damage.require_spec(run.launch))
    takes_over = status.only_waits and (spec.nodes, spec.spares) != (before.nodes, before.spares)
    if not takes_over and (status.state.live or not run.is_gone()):
        raise PhalanxError(f"Run {run.id} is {status.state} and may still be at work. Cancel it first, or wait for it.")
    unchanged = spec.model_dump() == before.model_dump()
    if status.state is State.SUCCEEDED and not update_code and unchanged:
        raise PhalanxError(
            f"Run {run.id} succeeded, so there is nothing to resume. Change an option, or start a new run."
        )
    for followed in (runs_dir() / name for name in run.folder.launch(1).request().get("after", [])):
        if followed.is_dir() and (its := Run.open(followed).status()).state is not State.SUCCEEDED:
            raise PhalanxError(
                f"Run {run.id} follows {its.id} ({its.name}), which has not succeeded. Resume that first."
            )
    folder = run.backend.folder(run.id)
    if "files" not in run.backend.cannot and run.backend.host.call(server.absent, paths=[str(folder.token_file)]):
        raise PhalanxError(f"{run.backend.host.spell(folder.path)} has been deleted, so start a new run.")
    target = run.target
    # The run stays where it is, but a default that was fixed since then counts.
    with contextlib.suppress(PhalanxError):
        if (now := targets.find(target.name)).place[:2] == target.place[:2]:
            target = replace(target, defaults=now.defaults, shapes=now.shapes)
    paths = Paths(Path(earlier.source_dir or "."), run.backend.host, dry_run)
    kept = None if update_code else replace(earlier, command=command or earlier.command)
    prepared = _prepare(spec, run.name, target, paths, folder.launch(run.launch.number + 1), kept, earlier.call)
    return replace(prepared, replaces=run if takes_over else None)


def _prepare(
    asked: JobSpec, name: str | None, target: Target, paths: Paths, launch: Launch, kept: Job | None, call: Json | None
) -> Prepared:
    """Plan a launch. `kept` is the job of an earlier one, whose code and command stay."""
    backend = backends.at(target.place)
    if not (asked.has_agents or backend.takes_batch_scripts):
        raise PhalanxError("--as-is hands a script to sbatch. Choose a Slurm target with --on.")
    spec = _with_targets_defaults(asked, target, backend) if asked.has_agents else asked
    if spec.rehearse:
        spec = spec.model_copy(update={"cpu": True})
    with about("code"):
        source = spec.code and not kept and sources.anchored(spec.code, paths.source_dir)
        fetched = sources.fetch(source, target) if source else None
    # What is linked must outlast a fetched folder, so it is looked for where the user is.
    in_code = replace(paths, source_dir=fetched.folder) if fetched else paths
    package = fetched.package if fetched else None
    if package and call:
        call = call | {"path": package.import_path(paths.source_dir, call["path"])}
    command = kept.command if kept else _command(spec, in_code.source_dir)
    name = name or commands.default_name(command)
    job, code = replace(_job(spec, command, target, paths, in_code, kept), call=call), None
    warnings = [] if spec.has_agents else [_WARNING_WITHOUT_AGENTS]
    if job.is_elastic and not backend.is_elastic:
        raise PhalanxError(
            f"A run on {target.name} cannot go on without one of its nodes. Give --nodes one number, and no --spares."
        )
    secret_values = _secrets(job, spec.image_pull_secret, backend)
    if call and "arguments" in call:
        job = replace(job, call=call | {"arguments": Mask(secret_values.env.values()).hide_in(call["arguments"])})
    warnings += [
        f"the secret in {variable} has under {SHORTEST_MASKED} characters, so it is not masked in logs"
        for variable, value in secret_values.env.items()
        if _is_too_short_to_mask(value)
    ]
    if unused := [key for key in ("image_pull_secret", "shm_size") if getattr(asked, key) and not spec.image]:
        warnings.append(f"there is no --image, so {' and '.join(unused)} will not apply")
    if re.search(r"//hooks\.slack\.com/|/hooks/\w{26}$", spec.notify or ""):
        warnings.append(_WARNING_OF_OPEN_WEBHOOK)
    _check_python(job, paths)
    if commands.is_launcher(command) and spec.launcher != "node":
        warnings.append(
            "the command seems to be a launcher itself, and will run once a rank; --launcher node runs it once a node"
        )
    if spec.in_place:
        user_files.require_in_place(job, paths, backend, has_other_code=bool(spec.code))
    # A run in place has the folder as it is now, even when it is resumed.
    if package:
        checkout = package.checkout
        warnings += package.warnings
    else:
        checkout = user_files.checkout_of(in_code.source_dir, warnings) if spec.in_place or not kept else None
    if kept:
        job = replace(job, **{key: getattr(kept, key) for key in ("output_links", "parent_links", "linked_inputs")})
    else:
        script = _check_command(job, in_code, warnings, str(package) if package else spec.code)
        if not spec.in_place:
            reach = Reach(backend.spare_bytes, not target.place.is_remote, folder_lasts=not fetched)
            with about("command"):
                if package:
                    job, code = user_files.freeze_package(job, in_code, reach, warnings)
                else:
                    job, code = user_files.freeze(job, launch.run.id, in_code, reach, script, checkout, warnings)
            if fetched and reach.sees_this_machine:
                job = replace(job, parent_links=fetched.parent_links)
        if spec.checkpoint_every and script and code and _lacks_trainer(code, script):
            warnings.append(_WARNING_WITHOUT_TRAINER)
    if not backend.has_own_names and (hiding := job.mounts_over(str(launch.run.path))):
        raise PhalanxError(
            f"A mount at {hiding.path} would hide the run's folder, {launch.run.path}. Mount it elsewhere."
        )
    plan = backend.plan(spec.model_copy(update={"name": name}), job, launch, paths.dry_run)
    warnings[:0] = plan.warnings
    return Prepared(asked, name, target, plan, code, warnings, secret_values, fetched=fetched, checkout=checkout)


def _job(spec: JobSpec, command: list[str], target: Target, paths: Paths, in_code: Paths, kept: Job | None) -> Job:
    """Make the job that nodes read: the spec's values, with each path as the nodes see it."""
    backend, storage = backends.at(target.place), paths.storage(target)
    values = spec.model_dump(exclude_none=True) | {
        "command": command,
        "nodes": spec.max_nodes,
        "min_nodes": spec.min_nodes if spec.min_nodes < spec.max_nodes else None,
        # A set-up command may be what provides a path, the program or the script.
        "links": (kept.links if kept else {}) | paths.links(spec.links, must_exist=not spec.setup),
        "datasets": paths.datasets(spec.datasets, must_exist=not spec.setup),
        "mounts": _mounts(spec, paths, storage, backend),
        "environment": spec.environment and paths.environment(spec.environment),
        "requirements": spec.requirements and in_code.in_code(spec.requirements),
        "source_dir": str(paths.source_dir),
        "setup": spec.setup and commands.strict(spec.setup),
        "on_success": spec.on_success and commands.strict(spec.on_success),
        "secrets": secret_names(spec.secrets) | _secret_url(spec, backend),
        "storage": storage,
        "can_attach": "shell" not in backend.cannot,
        "options": {key: getattr(spec, key) for key, option in OPTIONS.items() if option.for_nodes},
        # The agents may be on other machines, and learn of it from the job.
        "env": {debug.VARIABLE: "1", **spec.env} if debug.is_on() else spec.env,
    }
    return Job.from_json(values)


@about("notify")
def _secret_url(spec: JobSpec, backend: Backend) -> dict[str, str]:
    """Give the entry by which a secret URL for notices travels with the job's secrets."""
    if not (name := secret_name(spec.notify)):
        return {}
    if not backend.keeps_secret(name) and (fault := url_fault(stored_secrets.value(name).strip())):
        raise PhalanxError(f"The secret {name} must hold the URL for notices, but {fault}. Save it again.")
    return {URL_VARIABLE: name}


@about("mounts")
def _mounts(spec: JobSpec, paths: Paths, storage: str, backend: Backend) -> list[Mount]:
    if backend.has_own_names:
        return list(map(parse_mount, spec.mounts))
    return paths.mounts(spec.mounts, storage, backend.runs_in_pods)


def _with_targets_defaults(asked: JobSpec, target: Target, backend: Backend) -> JobSpec:
    shape = asked.shape or target.defaults.get("shape")
    # This machine has no shapes, and a rehearsal on it does without.
    if shape and not backend.has_own_names and (target.shapes or not backend.is_this_machine):
        with about("shape"):
            asked = with_defaults(asked, target.shape(shape), target.name)
    spec = with_defaults(asked, target.defaults, target.name)
    if not backend.runs_in_pods or spec.image:
        return spec
    if "image" not in target.defaults:
        with about("image"):
            raise PhalanxError(f"A job on {target.name} runs in an image. Give one that has Python with --image.")
    # The job's own environment then lies within the target's image.
    return spec.model_copy(update={"image": target.defaults["image"]})


@about("secrets")
def _secrets(job: Job, for_registry: str | None, backend: Backend) -> Secrets:
    saved = {variable: name for variable, name in job.secrets.items() if not backend.keeps_secret(name)}
    if backend.runs_in_pods:  # It may be the cluster's own.
        for_registry = for_registry if for_registry in stored_secrets.names() else None
    login = stored_secrets.value(for_registry) if for_registry and job.image else None
    if login and ":" not in login:
        raise PhalanxError(f"The secret {for_registry} must hold USER:PASSWORD for the image's registry.")
    return Secrets({variable: stored_secrets.value(name, variable) for variable, name in saved.items()}, login)


def _is_too_short_to_mask(value: str) -> bool:
    """A value is masked line by line."""
    return all(len(line.strip()) < SHORTEST_MASKED for line in value.splitlines())


def _lacks_trainer(code: snapshot.Snapshot, script: str) -> bool:
    """A library may hold the Trainer, so only the nodes can be sure."""
    return not any(re.search("(?i)trainer|lightning", text) for _, text in code.sources(script))


def _check_python(job: Job, paths: Paths) -> None:
    """Refuse a Python that cannot load the job's function. An image's is checked at its pull, a set-up's on nodes."""
    if job.call and not (job.image or job.setup or paths.dry_run or building.is_conda_file(job.requirements or "")):
        loading = software.load_modules(job.modules) + software.enter_environment(job.environment)
        ask = f'"$(command -v python || command -v python3)" -c {shlex.quote(images.ASK_VERSION)}'
        search_path = {name: value for name, value in job.env.items() if name.endswith(("PATH", "PREFIX"))}
        (answer,) = paths.host.run(software.in_bash(replace(job, env=search_path), loading + ask))
        if not answer.code and (problem := version_problem(job.call, answer.output.split()[-1])):
            raise PhalanxError(f"On {paths.host.name}, {problem}.")


def _command(spec: JobSpec, source_dir: Path) -> list[str]:
    if spec.has_agents:
        return commands.localize(commands.to_arguments(spec.command), source_dir)
    script, *arguments = commands.localize([os.path.join(".", spec.command[0]), *spec.command[1:]], source_dir)
    if os.path.isabs(script) or not (source_dir / script).is_file():
        raise PhalanxError(f"{spec.command[0]} is not a file in {source_dir}. Run phalanx from a folder that holds it.")
    return [script, *arguments]


@about("command")
def _check_command(job: Job, paths: Paths, warnings: list[str], source: str | None) -> str | None:
    """Check that the command can run. Return its script, if that is in the code's folder."""
    source_dir, script = paths.source_dir, commands.script_of(job.command)
    is_in_container = bool(job.image or (script and job.mounts_over(script)))
    if job.has_agents and not job.setup:
        if script and not (os.path.isabs(script) and (paths.host.alias or is_in_container)):
            if source and not (source_dir / script).exists():
                where = "on this machine or in a mount" if os.path.isabs(script) else f"in the job's code ({source})"
                raise PhalanxError(f"{script} is not {where}. Check its path, or choose other code.")
            commands.require_script(script, source_dir)
        if not (paths.host.alias or job.modules or job.environment or job.requirements or job.image or job.mounts):
            commands.require_program(job.command, source_dir, {**os.environ, **job.env})
        if script and (mount := job.mounts_over(script)):
            paths.require_mounted(mount, script)
    if script and os.path.isabs(script):
        if script != job.command[0] and not (is_in_container or job.in_place):
            host = paths.host.alias
            where = f"it must be at that path on {host}" if host else "later edits will reach the job"
            warnings.append(f"{script} lies outside {source_dir}, so it is not frozen: {where}")
        script = None
    elif script and job.setup and not (source_dir / script).exists():
        warnings.append(f"{script} does not exist in {source_dir}; the job fails unless its set-up creates it")
    return os.path.normpath(script) if script else None
