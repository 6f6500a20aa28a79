"""Gives a job the inputs that Git ignores: small ones are frozen with the code, and others are linked."""

import functools
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from phalanx.storage import roles
from phalanx.storage.roles import Role
from phalanx.storage.snapshot import Snapshot, scan_folder

_LARGEST_FROZEN = 4 * 1024**2
_LARGEST_UNIGNORED = 32 * 1024**2
_MOST_IN_A_FOLDER = 5000
_MOST_FILES = 10_000


class Reach(NamedTuple):
    """How files can get to the nodes."""

    spare_bytes: int
    """How much may be frozen beyond the code."""
    sees_this_machine: bool
    folder_lasts: bool
    """False for code that was fetched into a temporary folder."""

    @property
    def can_link(self) -> bool:
        return self.sees_this_machine and self.folder_lasts


@dataclass
class Missing:
    """The paths that a job will not find as `python train.py` would, or that it shares with the user."""

    outputs: list[str] = field(default_factory=list)
    private: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    linked_folders: list[str] = field(default_factory=list)
    """Folders with too many files to link one by one."""
    output_links: dict[str, str] = field(default_factory=dict)
    """Links to folders that hold other runs' outputs, each with its target."""


def add_inputs(code: Snapshot, named: Mapping[str, str], reach: Reach) -> Missing:
    """Add them to `code`. `named` has the paths that the command names, each with the option before it."""
    inputs = _Inputs(code, named, reach)
    inputs.link_large_files()
    inputs.link_crowded_folders()
    # What the command names comes first, in case there is not room for all.
    for name in sorted(code.ignored, key=lambda name: (name not in named, name)):
        inputs.add(name)
    code.left_out = [name for name in code.left_out if name.rstrip("/") not in code.ignored] + inputs.left_out
    return inputs.missing


class _Inputs:
    def __init__(self, code: Snapshot, named: Mapping[str, str], reach: Reach) -> None:
        self._code, self._named, self._reach = code, named, reach
        self._spare_bytes, self._spare_files = reach.spare_bytes, _MOST_FILES
        self._folders = set(code.folders)
        self._named_folders = {str(parent) for name in named for parent in PurePosixPath(name).parents}
        self.missing = Missing()
        self.left_out: list[str] = []

    def link_large_files(self) -> None:
        """Link large inputs that are not ignored, as in a folder that has no .gitignore."""
        for name in [name for name, size in self._code.files.items() if size > _LARGEST_UNIGNORED]:
            paths = [(parent, True) for parent in _parents(name)] + [(name, False)]
            if self._reach.can_link and all(self._role(*path) is Role.INPUT for path in paths):
                del self._code.files[name]
                self._link(name)

    def link_crowded_folders(self) -> None:
        """Link a folder whole if it holds only ignored files, and many, as with `*.jpg` in .gitignore."""
        code = self._code
        if len(code.ignored) <= _MOST_IN_A_FOLDER or not self._reach.can_link:
            return
        with_code = {parent for name in code.files if "/." not in name for parent in _parents(name)}
        tops = (next((each for each in _parents(name) if each not in with_code), None) for name in code.ignored)
        for folder, count in Counter(filter(None, tops)).items():
            if count > _MOST_IN_A_FOLDER and self._role(folder, True) is Role.INPUT:
                code.drop_folder(folder)
                self._link_folder(folder)

    def add(self, name: str) -> None:
        path = self._code.root / name
        if name in self._code.files:  # The job's script is frozen in any case.
            return
        is_folder = os.path.isdir(path)
        role = self._role(name, is_folder)
        if role is Role.PRIVATE and path.is_symlink() and self._reach.sees_this_machine:
            self._code.symlinks[name] = os.path.realpath(path)
        elif role is Role.PRIVATE:
            self._link_or_miss(name, self.missing.private)
        elif path.is_symlink():
            self._add_symlink(name, is_folder, role)
        elif role is not Role.INPUT:
            self._leave(name, is_folder, role)
        elif is_folder:
            self._add_folder(name)
        elif path.is_file():
            self._add_file(name, path.stat().st_size)

    def _role(self, name: str, is_folder: bool) -> Role:
        role = roles.role_of(name, is_folder)
        if role is not Role.PRIVATE and is_folder and os.path.exists(self._code.root / name / "__init__.py"):
            return Role.INPUT
        if role is Role.INPUT and roles.is_given_as_output(self._named.get(name, "")):
            return Role.OUTPUT
        is_given = role in (Role.OUTPUT, Role.CLUTTER) and any(
            roles.is_given_as_input(name, self._named[each]) for each in (*_parents(name), name) if each in self._named
        )
        return Role.INPUT if is_given else role

    def _add_symlink(self, name: str, is_folder: bool, role: Role) -> None:
        code = self._code
        target = Path(os.path.realpath(code.root / name))
        if target.is_relative_to(code.root):
            code.symlinks[name] = os.path.relpath(target, (code.root / name).parent)
        elif role is not Role.INPUT and not (is_folder and (role is Role.OUTPUT or roles.holds_outputs(name, True))):
            self._leave(name, False, role)
        elif not self._reach.sees_this_machine:
            self._miss(name, self.missing.inputs)
        elif role is Role.INPUT:
            code.symlinks[name] = str(target)
        else:
            self.missing.output_links[name] = str(target)

    def _leave(self, name: str, is_folder: bool, role: Role) -> None:
        path = self._code.root / name
        if is_folder and (role is Role.OUTPUT or roles.holds_outputs(name, True)):
            is_empty = os.access(path, os.R_OK) and not os.listdir(path)
            if is_empty or self._counts_on_its_folders:
                self._make_folder(name)
            if is_empty:
                return
        self.left_out.append(f"{name}/" if is_folder else name)
        if role is Role.OUTPUT or name in self._named_folders:
            self.missing.outputs.append(self.left_out[-1])

    @functools.cached_property
    def _counts_on_its_folders(self) -> bool:
        """Code that makes no folder writes to those that are there. Other code may take one for a sign to resume."""
        return not any(re.search(r"makedirs|mkdir", text) for _, text in self._code.sources())

    def _add_folder(self, name: str) -> None:
        found = scan_folder(self._code, name, _MOST_IN_A_FOLDER)
        is_whole = len(found.files) + len(found.folders) <= _MOST_IN_A_FOLDER
        # Beside weights lie their settings and step counts, so the folder is an output as a whole.
        has_weights = any(self._role(each, False) is Role.OUTPUT for each in found.files if roles.is_weights(each))
        is_a_library = any(each.endswith(("__init__.py", "setup.py")) for each in found.files)
        if has_weights and not is_a_library and name not in self._named_folders:
            self._leave(name, True, Role.OUTPUT)
        elif not is_whole and name not in self._folders:
            self._link_folder(name)
        elif is_whole and not self._reach.can_link and found.size > self._spare_bytes:
            self._miss(name, self.missing.inputs)
        else:
            self._make_folder(name)
            self.left_out += [each for each in found.left_out if str(PurePosixPath(each).parent) == name]
            for each in found.children(name):
                self.add(each)

    def _add_file(self, name: str, size: int) -> None:
        self._spare_files -= 1
        is_small = size <= min(self._spare_bytes, _LARGEST_FROZEN if self._reach.can_link else self._spare_bytes)
        if self._spare_files < 0:
            self._miss(name, self.missing.inputs)
        elif is_small and os.access(self._code.root / name, os.R_OK):
            self._code.files[name] = size
            self._code.ignored_inputs.append(name)
            self._spare_bytes -= size
        else:
            self._link_or_miss(name, self.missing.inputs)

    def _make_folder(self, name: str) -> None:
        if name not in self._folders:
            self._folders.add(name)
            self._code.folders.append(name)

    def _link_folder(self, name: str) -> None:
        self._link_or_miss(name, self.missing.inputs)
        if self._reach.can_link:
            self.missing.linked_folders.append(f"{name}/")

    def _link_or_miss(self, name: str, missing: list[str]) -> None:
        if self._reach.can_link:
            self._link(name)
        else:
            self._miss(name, missing)

    def _link(self, name: str) -> None:
        self._code.symlinks[name] = str(self._code.root / name)

    def _miss(self, name: str, missing: list[str]) -> None:
        missing.append(f"{name}/" if os.path.isdir(self._code.root / name) else name)
        self.left_out.append(missing[-1])


def _parents(name: str) -> list[str]:
    """List a path's folders, the outermost first."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
