"""Names the path that was left out of a run, when the job failed for lack of it."""

import os
import re
from collections.abc import Iterator

from phalanx.record.outcome import Cause
from phalanx.runs.run import Run

_LACKS_SOMETHING = re.compile(
    r"not ?found|no such|not exist|(not|n't|unable to|failed to) (find|open|load|import)|no module|missing",
    re.IGNORECASE,
)
_MODULE = re.compile(r"No module named '([\w.]+)'|cannot import name '(\w+)' from")
_PATH = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([^\s'"`:,()=]+)""")
_LAST_LINES = 5


def next_step(cause: Cause, run: Run) -> str | None:
    lines = [cause.message, *(line for line in cause.detail.splitlines()[-_LAST_LINES:] if not line.startswith(" "))]
    text, job = "\n".join(filter(_LACKS_SOMETHING.search, lines)), run.launch.job()
    if job.in_place or not text:
        return None
    frozen = next(
        (request for each in reversed(run.record.launches()) if "left_out" in (request := each.request())), {}
    )
    work_dir, host = str(run.backend.folder(run.id).work_dir), run.backend.host.alias
    wanted = list(_paths(text, work_dir))
    modules = [(whole or part).replace(".", "/") for whole, part in _MODULE.findall(text)]
    for name in (each.rstrip("/") for each in frozen.get("left_out", [])):
        is_module = any(re.search(rf"(^|/){re.escape(each)}(\.py|\.[^/]*so)?$", name) for each in modules)
        if name not in job.links and (is_module or any(_is_within(path, name) for path in wanted)):
            link = f"--link {name}=PATH` gives it a copy that is on {host}" if host else f"--link {name}` links it in"
            return (
                f"{name} is in your folder, and was left out of the run's copy. `phalanx resume {run.id} {link}. To "
                f"freeze it with the code, add the line !{name} to .phalanxignore and resume with --update-code."
            )
    for name, target in frozen.get("linked", {}).items():
        if name in wanted and name not in job.links and os.path.exists(target):
            return (
                f"{name} is a link to {target}, which {cause.host or 'the node'} does not see. Put it on a shared "
                f"disk, then `phalanx resume {run.id} --link {name}=PATH`."
            )
    for path in (each for each in wanted if each.startswith("../") and job.source_dir):
        real = os.path.normpath(f"{job.source_dir}/{path}")
        if os.path.exists(real) and path.split("/")[1] not in job.parent_links:
            return (
                f"{real} lies outside the folder that was copied. Give its full path, or start a run with --in-place."
            )
    for module in modules:
        for real in (os.path.normpath(f"{job.source_dir}/../{module}{end}") for end in (".py", "/__init__.py")):
            if os.path.exists(real):
                return (
                    f"{real} lies outside the folder that was copied. Run phalanx from the folder above, or --in-place."
                )
    return None


def _paths(text: str, work_dir: str) -> Iterator[str]:
    """Give each word or quoted text as a path from the work folder. A bare word counts only if it looks like one."""
    for single, double, bare in _PATH.findall(text):
        bare = bare.rstrip(".")
        path = single or double or (bare if re.search(r"[./]", bare) else "")
        # A full path outside the run's folder means the same to the job as it does to the user.
        if path and (not os.path.isabs(path) or path.startswith(os.path.dirname(work_dir))):
            yield os.path.relpath(os.path.join(work_dir, path), work_dir)
    # A path that starts with the work folder's may have spaces, and no quotes.
    yield from (
        os.path.normpath(each.rstrip(".")) for each in re.findall(rf"{re.escape(work_dir)}/([^\s'\":,]+)", text)
    )


def _is_within(path: str, name: str) -> bool:
    return path == name or path.startswith(f"{name}/")
