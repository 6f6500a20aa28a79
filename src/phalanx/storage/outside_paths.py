"""Finds the paths that a job names, and those that lead out of its folder, as `../tables` does."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from phalanx.storage.snapshot import Snapshot

_UPWARD = re.compile(r"""(?<![^\s"'=:,(\[])(?:\./)?((?:\.\./)+(?:[\w@+-][\w.@+-]*|\.\.(?=/?["'])))""")
_USES_PARENT = re.compile(r"""["']\.\./?["']|(parent|cwd\(\))\.parent|parents\[1\]|dirname\([\w.]*(dirname|getcwd)""")


def named_in(words: Sequence[str]) -> dict[str, str]:
    """Map each word that may be a relative path to the option that it is the value of. A word may be a shell line."""
    split = [part for word in words for part in (word, *_parts(word))]
    named = {}
    for before, word in itertools.pairwise(["", *split]):
        option, equals, value = word.rpartition("=")
        if value and not value.startswith(("-", "/")):
            flag = before if re.fullmatch(r"-[^=]*|\d?>>?", before) else ""
            named[os.path.normpath(value)] = option if equals else flag
    return named


def among(named: Iterable[str]) -> list[str]:
    """Pick the paths that lead out of the folder, each cut after its first name."""
    return [path for each in named for path in _UPWARD.findall(each)]


def in_code(code: Snapshot, script: str | None) -> list[str]:
    """Find such paths in the code and its settings. Those that do not exist count only in the script itself."""
    found = []
    for name, text in code.sources(script):
        for path in _UPWARD.findall(text):
            # Hydra's `config_path`, for one, starts at the file's own folder.
            beside = Path(os.path.normpath(code.root / Path(name).parent / path))
            is_inside = beside.is_relative_to(code.root) and os.path.exists(beside)
            if not is_inside and (name == script or os.path.exists(code.root / path)):
                found.append(path)
        if "/" not in name and _USES_PARENT.search(text):
            found += _siblings_named_in(text, code.root)
    return found


def _parts(word: str) -> list[str]:
    try:
        return [part.rstrip(";") for part in shlex.split(re.sub(r">(?=[^>&\s])", "> ", word))] if " " in word else []
    except ValueError:
        return word.split()


def _siblings_named_in(text: str, folder: Path) -> list[str]:
    """Find what lies beside the folder, and is imported or quoted by code that goes up to their parent."""
    names = sorted(os.listdir(folder.parent)) if os.access(folder.parent, os.R_OK) else []
    used = set(re.findall(r"""(?:import +|from +|["']/?)([\w.-]+)""", text))
    used |= {module for each in used for module in (each.partition(".")[0], each.partition(".")[0] + ".py")}
    return [f"../{name}" for name in names if name in used and name != folder.name]
