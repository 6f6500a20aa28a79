"""Plans how a job gets the files that it would read if it ran in the user's folder, and warns of those it will lack."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from phalanx.agent.node import building
from phalanx.backends.base import Backend
from phalanx.errors import PhalanxError
from phalanx.home import home, runs_dir
from phalanx.memory import remembered
from phalanx.record.folder import RESERVED_NAMES
from phalanx.record.job import Job
from phalanx.record.words import first_few
from phalanx.remote import server
from phalanx.runs.paths import Paths
from phalanx.storage import git, ignored_files, outside_paths, roles, snapshot
from phalanx.storage.ignored_files import Missing, Reach
from phalanx.storage.snapshot import Snapshot

_OWN_CODE = re.compile(r"^[ \t]*(?:- +)?(?:(?:-e|--editable)[ =]*)?(?:\.{1,2}(?:[/\[].*)?|file:.*)\s*$", re.MULTILINE)


class _Request(NamedTuple):
    """What decides a snapshot. The runs of a sweep that agree in this share one."""

    root: Path
    skip: list[Path]
    script: str | None
    requirements: list[str]
    named: dict[str, str]
    reach: Reach
    links_data: bool
    checkout: git.Checkout | None


class _Found(NamedTuple):
    code: Snapshot
    missing: Missing
    outside: list[str]
    """The paths out of the folder that the code names."""
    warnings: list[str]


def checkout_of(folder: Path, warnings: list[str]) -> git.Checkout | None:
    try:
        return git.read(folder)
    except git.GitError as error:
        warnings.append(f"the commit is not recorded, and Git will not work in the work folder: {error}")
        return None


def freeze(
    job: Job,
    run_id: str,
    paths: Paths,
    reach: Reach,
    script: str | None,
    checkout: git.Checkout | None,
    warnings: list[str],
) -> tuple[Job, Snapshot]:
    """List what is frozen, and give the job its links to all else."""
    named = outside_paths.named_in([*job.command[1:], *(f"{key}={value}" for key, value in job.env.items())])
    root = paths.source_dir
    not_code = (root / name for name in (*job.links, *job.datasets.values()))
    request = _Request(
        root,
        skip=[home(), runs_dir(), Path(job.storage or home()), *not_code],
        script=script,
        requirements=_requirement_files(job, paths),
        named={name: option for name, option in named.items() if os.path.lexists(root / name)},
        reach=reach,
        links_data=reach.can_link and not any(name.split("/")[0] == "data" for name in job.links),
        checkout=checkout,
    )
    code, missing, outside, git_warnings = _snapshot(request)
    if code.symlinks.get("data") == str(root / "data"):
        job = replace(job, links={**job.links, "data": str(root / "data")})
    warnings += [*_describe(missing, paths), *git_warnings]
    # Whether the command itself names a path counts, since then the user has asked for it.
    outside_paths_found = dict.fromkeys(outside, False) | dict.fromkeys(outside_paths.among(named), True)
    job = replace(
        job,
        output_links={name: os.path.join(target, run_id) for name, target in missing.output_links.items()},
        parent_links=_link_outside_paths(root, outside_paths_found, reach, warnings) if reach.folder_lasts else {},
        linked_inputs=_link_targets(code, job, paths, reach, warnings),
    )
    return job, code


def freeze_package(job: Job, paths: Paths, reach: Reach, warnings: list[str]) -> tuple[Job, Snapshot]:
    """List all that a packager chose, except where a link takes its place."""
    try:
        _requirement_files(job, paths)
    except FileNotFoundError as error:
        name = os.path.relpath(error.filename, paths.source_dir)
        raise PhalanxError(f"{name} is not in the job's code. Commit it, or name it in include_pattern.") from None
    code = remembered(snapshot.scan_package)(paths.source_dir, [paths.source_dir / name for name in job.links])
    return replace(job, linked_inputs=_link_targets(code, job, paths, reach, warnings)), code


def _link_targets(code: Snapshot, job: Job, paths: Paths, reach: Reach, warnings: list[str]) -> list[str]:
    """List what the code's own links lead to. The user's folder stands for all that lies in it."""
    targets = {name: to for name, to in code.symlinks.items() if os.path.isabs(to) and name not in job.links}
    if reach.sees_this_machine:
        return sorted({str(code.root) if Path(to).is_relative_to(code.root) else to for to in targets.values()})
    for name in paths.absent(targets):
        warnings.append(f"{name} leads to {targets[name]}, which {paths.host.name} lacks. Give --link {name}=PATH")
    return []


def require_in_place(job: Job, paths: Paths, backend: Backend, has_other_code: bool) -> None:
    if has_other_code or job.links:
        other = "--code" if has_other_code else "--link"
        raise PhalanxError(f"--in-place runs in this folder as it is, so {other} cannot apply. Remove one of the two.")
    folder, host = str(paths.source_dir), paths.host
    if backend.place.is_remote and not (paths.dry_run and host.is_started_to_ask):
        is_there = host.sees(folder) and not host.call(server.absent, [folder])
        if not is_there or _sizes(host.call(server.listing, folder)) != _sizes(server.listing(folder)):
            raise PhalanxError(
                f"--in-place needs the nodes to see {folder}, and {host.name} does not. Without it, a copy is sent."
            )


def _sizes(listing: dict[str, "server.Stat"]) -> dict[str, int]:
    return {path: size for path, (size, _, _) in listing.items() if os.path.isfile(path)}


@remembered
def _snapshot(request: _Request) -> _Found:
    code = snapshot.scan(request.root, request.skip, [*filter(None, [request.script]), *request.requirements])
    # A data/ that is not frozen is linked whole, so that what one run downloads serves the next.
    if request.links_data and "data/" in code.left_out:
        code.drop_folder("data")
        code.symlinks["data"] = str(code.root / "data")
    missing = ignored_files.add_inputs(code, request.named, request.reach)
    code.finish()
    found = _Found(code, missing, outside_paths.in_code(code, request.script), [])
    try:
        if request.checkout:
            _add_repository(code, request.checkout, request)
    except git.GitError as error:
        found.warnings.append(f"Git will not work in the work folder: {error}")
    return found


def _add_repository(code: Snapshot, checkout: git.Checkout, request: _Request) -> None:
    copied = {*code.files, *(name for name in code.symlinks if not os.path.isabs(code.symlinks[name]))}
    # A link to a small file elsewhere is frozen as that file, which Git would take for a change.
    copied -= code.followed_links
    files = git.small_repository(checkout, copied, request.reach.spare_bytes)
    links = [*code.symlinks, *(os.path.relpath(each, code.root) for each in request.skip)]
    excluded = [f"/{name}" for name in links if name not in checkout.untracked] if checkout.top == code.root else ["*"]
    files["info/exclude"] = os.fsencode("\n".join([".phalanx-*", *excluded, *code.ignored_inputs, ""]))
    code.folders += [".git", ".git/info", ".git/objects", ".git/objects/pack", ".git/refs"]
    code.generated = {f".git/{name}": content for name, content in files.items()}


def _describe(missing: Missing, paths: Paths) -> list[str]:
    host, warnings = paths.host.alias, []
    if missing.outputs:
        first = missing.outputs[0].rstrip("/")
        option = f"--link {first}=PATH" if host else f"--link {first}, or --in-place"
        warnings.append(
            f"the job starts without {first_few(missing.outputs)}, which may be an earlier run's output. If it needs "
            f"that, add {option}. Naming a path in .phalanxignore ends this warning"
        )
    for name, target in missing.output_links.items():
        warnings.append(
            f"{name} leads to {target}, which other runs share, so each run gets a folder there that is named by its "
            f"id. `pull` and `rm` leave it alone. --link {name} gives the job the shared folder"
        )
    if missing.linked_folders:
        first = missing.linked_folders[0].rstrip("/")
        warnings.append(
            f"{first_few(missing.linked_folders)} has too many files to copy, so it is linked: what the job writes or "
            f"deletes there changes your own files. If that is meant, add --link {first}; else put it in .phalanxignore"
        )
    if missing.private:
        first = missing.private[0].rstrip("/")
        warnings.append(
            f"the job starts without {first_few(missing.private)}, which may hold keys and is never uploaded. Give its "
            f"values with --secret and --env, or --link {first}=PATH for a copy on {paths.host.name}"
        )
    if missing.inputs:
        first = missing.inputs[0].rstrip("/")
        if host:
            remedy = f"stays on this machine; --link {first}=PATH gives the job a copy that is on {host}"
        else:
            remedy = "is too much to freeze; --link FOLDER gives the job a folder where it is"
        warnings.append(f"{first_few(missing.inputs)} {remedy}")
    return warnings


def _link_outside_paths(root: Path, found: dict[str, bool], reach: Reach, warnings: list[str]) -> dict[str, str]:
    """The work folder's parent is the run's folder, so `../NAME` is made a link there."""
    links, lacking, new = {}, [], []
    for path, is_in_command in found.items():
        name, source = path.removeprefix("../"), Path(os.path.normpath(root / path))
        can_link = reach.sees_this_machine and "/" not in name and name not in RESERVED_NAMES
        if not os.path.exists(source):
            new.append(path)
        elif can_link and (is_in_command or not roles.holds_outputs(name, source.is_dir())):
            links[name] = str(source)
        else:
            lacking.append(path)
    remedy = "Give its full path, or add --in-place" if reach.sees_this_machine else "Give its full path on the cluster"
    if lacking:
        warnings.append(
            f"{first_few(lacking)} lies outside this folder, and the job starts in a copy that lacks it. {remedy}"
        )
    if new:
        warnings.append(
            f"{first_few(new)} does not exist. If the job makes it, it will be in the run's folder. {remedy}"
        )
    return links


def _requirement_files(job: Job, paths: Paths) -> list[str]:
    if not job.requirements:
        return []
    files = building.with_included(paths.source_dir / job.requirements)
    for file, content in files.items():
        if own := _OWN_CODE.search(building.text_of(content)):
            raise PhalanxError(
                f"{file.name} has `{own[0].strip()}`, but an environment is shared by all runs with the same file, "
                "so it would hold old code. Remove that line: the work folder is importable, or --env PYTHONPATH=src."
            )
    return [paths.in_code(str(file)) for file in files]
