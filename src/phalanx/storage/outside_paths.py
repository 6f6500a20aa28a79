"""Finds the paths that a job names, and those that lead out of its folder, as `../tables` does."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from phalanx.storage import roles
from phalanx.storage.snapshot import Snapshot

_UPWARD = re.compile(r"""(?<![^\s"'=:,(\[])(?:\./)?((?:\.\./)+[\w@+-][\w.@+-]*)""")
_USES_PARENT = re.compile(r"""["']\.\./?["']|parent\.parent|parents\[1\]|dirname\(\s*[\w.]*dirname""")
_COMMENT = re.compile(r"(^|\s)#.*")
_SOURCE = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg")
_MOST_SOURCES = 300
_LARGEST_SOURCE = 256 * 1024
_MOST_SIBLINGS = 100


def named_in(words: Sequence[str]) -> dict[str, str]:
    """Map each word that may be a relative path to the option that it is the value of. A word may be a shell line."""
    split = [part for word in words for part in (word, *_parts(word))]
    named = {}
    for before, word in itertools.pairwise(["", *split]):
        option, equals, value = word.rpartition("=")
        if value and not value.startswith(("-", "/")):
            flag = before if before.startswith("-") and "=" not in before else ""
            named[os.path.normpath(value)] = option if equals else flag
    return named


def among(named: Iterable[str]) -> list[str]:
    """Pick the paths that lead out of the folder, each cut after its first name."""
    return [path for each in named for path in _UPWARD.findall(each)]


def in_code(code: Snapshot, script: str | None) -> list[str]:
    """Find such paths in the code and its settings. Those that do not exist count only in the script itself."""
    found = []
    for name, text in _sources(code, script):
        for path in _UPWARD.findall(text):
            # Hydra's `config_path`, for one, starts at the file's own folder.
            beside = Path(os.path.normpath(code.root / Path(name).parent / path))
            is_inside = beside.is_relative_to(code.root) and os.path.exists(beside)
            if not is_inside and (name == script or os.path.exists(code.root / path)):
                found.append(path)
        if "/" not in name and _USES_PARENT.search(text):
            found += _siblings(code.root)
    return found


def _parts(word: str) -> list[str]:
    try:
        return [part.rstrip(";") for part in shlex.split(word)] if re.search(r"\s", word) else []
    except ValueError:
        return word.split()


def _sources(code: Snapshot, script: str | None) -> Iterator[tuple[str, str]]:
    """Read the script, and the code and settings that are nearest to the top of the folder."""
    names = [name for name, size in code.files.items() if name.endswith(_SOURCE) and size <= _LARGEST_SOURCE]
    for name in sorted(names, key=lambda name: (name != script, name.count("/")))[:_MOST_SOURCES]:
        if os.access(code.root / name, os.R_OK):
            yield name, _COMMENT.sub("", (code.root / name).read_text(errors="replace"))


def _siblings(folder: Path) -> list[str]:
    names = sorted(os.listdir(folder.parent)) if os.access(folder.parent, os.R_OK) else []
    inputs = [name for name in names if roles.role_of(name, os.path.isdir(folder.parent / name)) is roles.Role.INPUT]
    return [f"../{name}" for name in inputs if name != folder.name and name[0] != "."][:_MOST_SIBLINGS]
