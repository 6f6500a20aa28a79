"""The Git state of a job's folder: a record of it, and a small repository that answers for it in the work folder.

That repository has the commits, the newest one's trees, and the old content of changed files. Git needs no more for
`rev-parse`, `log`, `describe`, `status` and `diff`. Nothing here writes to the user's own repository.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from phalanx.memory import remembered
from phalanx.record.files import Json
from phalanx.storage.roles import Role, role_of

_TIMEOUT = 30.0
_MOST_COMMITS = 10_000
_BYTES_A_COMMIT = 1000
_LONGEST_DIFF = 1024 * 1024
_MOST_NAMED = 100
# With these, reading changes no index and starts no daemon.
_SETTINGS = ("diff.autoRefreshIndex=false", "core.fsmonitor=false", "core.splitIndex=false", "pack.threads=1")
_PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--no-relative")
_SUBMODULE = b"160000"


class GitError(Exception):
    pass


@dataclass(frozen=True)
class Checkout:
    folder: Path
    top: Path
    """The repository's own top folder, which is `folder` or lies above it."""
    git_dir: Path
    commit: str
    branch: str | None
    changed: list[str]
    """The tracked files that differ from the commit, from the top folder."""
    untracked: list[str]
    diff: bytes = field(repr=False)

    def to_json(self) -> Json:
        listed = {"changed": self.changed, "untracked": self.untracked}
        counts = {f"{kind}_count": len(names) for kind, names in listed.items()}
        return {"branch": self.branch, **{kind: names[:_MOST_NAMED] for kind, names in listed.items()}, **counts}


def top_of(folder: Path) -> Path | None:
    """Find the top folder of the repository that `folder` lies in."""
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


@remembered
def read(folder: Path) -> Checkout | None:
    """Return None outside a repository, or in one that has no commit yet."""
    top = top_of(folder)
    if top is None or not run(top, "rev-parse", "--verify", "--quiet", "HEAD", may_fail=True):
        return None
    git_dir, commit, head = _lines(run(top, "rev-parse", "--git-common-dir", "HEAD", "--symbolic-full-name", "HEAD"))
    changed = _changed(top)
    untracked = _names(run(folder, "ls-files", "-z", "--others", "--exclude-standard", "--directory", "--full-name"))
    options = ["--src-prefix=a/", "--dst-prefix=b/", *_PLAIN_DIFF]
    private = [f":(exclude,literal){name}" for name in changed if not _is_public(name)]
    diff = run(top, "diff", "HEAD", *options, "--", *private) if changed else b""
    if len(diff) > _LONGEST_DIFF:
        diff = diff[:_LONGEST_DIFF] + b"\n[The diff is cut short here, at 1 MiB.]\n"
    branch = None if head == "HEAD" else head.removeprefix("refs/heads/")
    return Checkout(folder, top, (top / git_dir).resolve(), commit, branch, changed, untracked, diff)


def _changed(top: Path) -> list[str]:
    """List the files whose content differs from the commit's, and not those that only have a newer time."""
    counted = [each.split("\t", 2) for each in _names(run(top, "diff", "HEAD", "--numstat", "-z", *_PLAIN_DIFF, "--"))]
    # --numstat compares text, but takes a binary file's time for a change.
    touched = {name for added, _, name in counted if added == "-"}
    if touched:
        status = _names(run(top, "status", "--porcelain", "-z", "--untracked-files=no", "--no-renames"))
        touched -= {each[3:] for each in status}
    return [name for _, _, name in counted if name not in touched]


def small_repository(checkout: Checkout, copied: Collection[str], most_bytes: int) -> dict[str, bytes]:
    """Make the files of a `.git` for a copy of the folder that holds only the paths `copied`."""
    with tempfile.TemporaryDirectory(prefix="phalanx-git-") as temporary:
        scratch = Path(temporary)
        (scratch / "objects/pack").mkdir(parents=True)
        env = {
            "GIT_INDEX_FILE": str(scratch / "index"),
            "GIT_OBJECT_DIRECTORY": str(scratch / "objects"),
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{checkout.git_dir}/objects"',
        }
        blobs = _write_index(checkout, copied, env)
        files = {"index": (scratch / "index").read_bytes(), "config": _config(checkout)}
        files |= _history(checkout, blobs, min(_MOST_COMMITS, most_bytes // _BYTES_A_COMMIT), env)
    files["HEAD"] = os.fsencode(f"ref: refs/heads/{checkout.branch}\n" if checkout.branch else f"{checkout.commit}\n")
    if sum(map(len, files.values())) > most_bytes:
        raise GitError("its history and list of files are too large to send")
    return files


def _write_index(checkout: Checkout, copied: Collection[str], env: Mapping[str, str]) -> list[bytes]:
    """Write an index with no times in it, so that equal code gives equal bytes. Return the blobs that diffs need."""
    top, is_whole = checkout.top, checkout.folder == checkout.top
    staged = run(top, "ls-files", "--stage", "-z")
    run(top, "update-index", "-z", "--index-info", env=env, feed=staged)
    tracked = [each.partition("\t")[2] for each in _names(staged)]
    deleted = {name for name in checkout.changed if not os.path.lexists(top / name)}
    shown = {name for name in checkout.changed if is_whole and (name in copied or name in deleted)}
    # The edits that the copy cannot show are staged instead.
    if hidden := set(filter(_is_public, checkout.changed)).intersection(tracked) - shown:
        run(top, "update-index", "--remove", "-z", "--stdin", env=env, feed=_joined(hidden))
    # For all other files Git must take the index's word, as it lacks the old content to compare them with.
    settled = set(tracked) - shown - (hidden & deleted)
    run(top, "update-index", "--skip-worktree", "-z", "--stdin", env=env, feed=_joined(settled))
    if not checkout.changed:
        return []
    raw = run(top, "diff-index", "--cached", "-z", "HEAD", "--", env=env).split(b"\0")
    pairs = [each[1:].split() for each in raw[:-1:2]]
    blobs = [blob for pair in pairs for mode, blob in zip(pair[:2], pair[2:4], strict=True) if mode != _SUBMODULE]
    changed = set(map(os.fsencode, checkout.changed))
    entries = (each.split(maxsplit=3) for each in staged.split(b"\0") if each)
    blobs += [blob for mode, blob, _, name in entries if name in changed and mode != _SUBMODULE]
    return [blob for blob in blobs if blob.strip(b"0")]


def _history(checkout: Checkout, blobs: list[bytes], most_commits: int, env: Mapping[str, str]) -> dict[str, bytes]:
    top, limit = checkout.top, f"--max-count={most_commits}"
    listing = run(top, "rev-list", "--parents", limit, "HEAD", "--").splitlines()
    parents = {line.split()[0]: line.split()[1:] for line in listing}
    # Git must be told where the history is cut, by us or by a shallow clone.
    cut = [commit for commit, its in parents.items() if any(each not in parents for each in its)]
    if (shallow := checkout.git_dir / "shallow").exists():
        cut += [commit for commit in shallow.read_bytes().split() if commit in parents]
    trees = run(top, "rev-list", "--objects", "--no-object-names", "--filter=blob:none", "HEAD^{tree}", "--").split()
    described = run(top, "for-each-ref", "--format=%(objectname) %(refname) %(*objectname)").splitlines()
    refs = [ref for ref in map(bytes.split, described) if ref[2 if len(ref) > 2 else 0] in parents]
    objects = dict.fromkeys([*parents, *trees, *blobs, *(ref[0] for ref in refs)])
    packs = Path(env["GIT_OBJECT_DIRECTORY"], "pack")
    run(top, "pack-objects", "--quiet", "--window=0", str(packs / "pack"), env=env, feed=b"\n".join([*objects, b""]))
    files = {f"objects/pack/{each.name}": each.read_bytes() for each in sorted(packs.iterdir())}
    files["packed-refs"] = b"".join(b"%s %s\n" % (ref[0], ref[1]) for ref in refs)
    # It is written even when it is empty, as new code must replace an earlier one.
    files["shallow"] = b"".join(commit + b"\n" for commit in cut)
    return files


def _config(checkout: Checkout) -> bytes:
    lines = ["[core]", "repositoryformatversion = 1"]
    if len(checkout.commit) > 40:
        lines += ["[extensions]", "objectformat = sha256"]
    wanted = r"^(remote\..*\.(url|fetch)|branch\..*\.(remote|merge)|core\.(autocrlf|filemode))$"
    for entry in _names(run(checkout.top, "config", "-z", "--get-regexp", wanted, may_fail=True)):
        key, _, value = entry.partition("\n")
        section, *middle, name = key.split(".")
        value = re.sub(r"(?<=://)[^/]*@", "", value)  # A URL may hold a token.
        subsection = f" {_quoted('.'.join(middle))}" if middle else ""
        lines += [f"[{section}{subsection}]", f"{name} = {_quoted(value)}"]
    return os.fsencode("\n".join([*lines, ""]))


def _is_public(name: str) -> bool:
    return role_of(name, is_folder=False) is not Role.PRIVATE


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def run(
    folder: Path, *words: str, env: Mapping[str, str] | None = None, feed: bytes = b"", may_fail: bool = False
) -> bytes:
    command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *words]
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", **(env or {})}
    try:
        done = subprocess.run(command, cwd=folder, env=env, input=feed, capture_output=True, timeout=_TIMEOUT)
    except FileNotFoundError:
        raise GitError("git is not on your PATH") from None
    except subprocess.TimeoutExpired:
        raise GitError(f"`git {words[0]}` took over {_TIMEOUT:.0f} s") from None
    # A question to which the answer is no gives 1.
    if done.returncode not in ((0, 1) if may_fail else (0,)):
        raise GitError(os.fsdecode(done.stderr).strip().partition("\n")[0] or f"`git {words[0]}` failed")
    return done.stdout


def _lines(output: bytes) -> list[str]:
    return os.fsdecode(output).splitlines()


def _names(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _joined(names: Collection[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in sorted(names))
