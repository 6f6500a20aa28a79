"""Which paths stay behind: those named by .gitignore and .phalanxignore files."""

import contextlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from phalanx.storage.git import top_of

_Layers = tuple[tuple[str, GitIgnoreSpec], ...]
"""Each ignore file's folder and patterns. Paths are plain text, since a Path for each file would double the time."""


@dataclass(frozen=True)
class Rules:
    """The rules in force in one folder. Inner files win over outer ones, and .phalanxignore over git."""

    git: _Layers = ()
    ours: _Layers = ()
    tracked: frozenset[str] = frozenset()
    """Files that git tracks although a pattern names them, with their folders. Git does not ignore these."""
    only_tracked: bool = False

    @classmethod
    def above(cls, root: Path) -> "Rules":
        """Collect the rules that `root` inherits from the repository that it lies in, if any."""
        top = top_of(root)
        if top is None:
            return cls()
        rules = cls(git=_layer(top, top / ".git/info/exclude"), tracked=_tracked_despite_patterns(root))
        for folder in reversed(root.parents):
            if folder.is_relative_to(top):
                rules = rules.inside(folder)
        # A scratch folder that the repository ignores as a whole is still the user's job.
        return cls() if any(map(rules._named_by_git, [root, *root.parents])) else rules

    def inside(self, folder: Path) -> "Rules":
        return Rules(
            self.git + _layer(folder, folder / ".gitignore"),
            self.ours + _layer(folder, folder / ".phalanxignore"),
            self.tracked,
            str(folder) in self.tracked and self._named_by_git(folder) and _match(self.ours, str(folder), True) is None,
        )

    def ignores(self, path: str, is_folder: bool) -> bool:
        if (ours := _match(self.ours, path, is_folder)) is not None:
            return ours
        return path not in self.tracked and (self.only_tracked or bool(_match(self.git, path, is_folder)))

    def excludes(self, path: str, is_folder: bool) -> bool:
        """Whether a .phalanxignore names it, so that it stays behind whatever it is for."""
        return bool(_match(self.ours, path, is_folder))

    def _named_by_git(self, folder: Path) -> bool:
        return self.only_tracked or bool(_match(self.git, str(folder), True))


def _match(layers: _Layers, path: str, is_folder: bool) -> bool | None:
    """Say whether the innermost pattern that names the path ignores it. Return None if no pattern names it."""
    for prefix, spec in reversed(layers):
        if path.startswith(prefix):
            found = spec.check_file(path[len(prefix) :] + ("/" if is_folder else "")).include
            if found is not None:
                return found
    return None


def _layer(base: Path, file: Path) -> _Layers:
    if not file.is_file():
        return ()
    lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return ((os.path.join(base, ""), GitIgnoreSpec.from_lines(filter(_is_valid, lines))),)


def _is_valid(line: str) -> bool:
    # Git passes over a malformed pattern, where pathspec raises.
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _tracked_despite_patterns(root: Path) -> frozenset[str]:
    listing = b""
    with contextlib.suppress(OSError):
        command = ["git", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]
        listing = subprocess.run(command, cwd=root, capture_output=True, stdin=subprocess.DEVNULL).stdout
    files = [root / os.fsdecode(name) for name in listing.split(b"\0") if name]
    return frozenset(str(each) for file in files for each in (file, *file.parents))
