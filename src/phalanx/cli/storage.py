import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli import options
from phalanx.console import terminal
from phalanx.record.words import counted, size

if TYPE_CHECKING:
    from phalanx.storage.area import Area, Moved, Progress

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="A target's files, for jobs to --mount.")
_On = Annotated[str, typer.Option(metavar="TARGET", help="Whose storage.")]
_Path = Annotated[str, typer.Argument(metavar="PATH", help="From the storage's root, as in /demo.")]


@app.command()
def upload(
    source: Annotated[Path, typer.Argument(metavar="FILE|DIR")],
    path: Annotated[str | None, typer.Argument(metavar="[PATH]", help="With a final slash, the folder for it.")] = None,
    on: _On = "local",
) -> None:
    """Copy a file or a folder in. A file gets its name only when it is whole, and replaces one of that name."""
    with _area(on) as area, _bar() as progress:
        moved = area.upload(source, path, progress)
    _sum_up("Uploaded", moved)


@app.command()
def download(
    path: _Path,
    destination: Annotated[str | None, typer.Argument(metavar="[TO]", help="Default: its name, here.")] = None,
    on: _On = "local",
) -> None:
    """Copy a file or a folder out."""
    with _area(on) as area, _bar() as progress:
        moved = area.download(path, destination, progress)
    _sum_up("Downloaded", moved)


@app.command()
def ls(path: _Path = "/", on: _On = "local", as_json: options.AsJson = False) -> None:
    """List a folder."""
    with _area(on) as area:
        entries = area.ls(path)
    if as_json:
        return terminal.print_json([each._asdict() for each in entries])
    if not entries:
        return terminal.notice(f"{path} is empty, in {area.name}")
    rows = [
        (
            size(each.size) if each.kind == "file" else "",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.modified)) if each.modified else "",
            each.path + {"directory": "/", "link": "@"}.get(each.kind, ""),
        )
        for each in entries
    ]
    return terminal.print_table(("SIZE", "MODIFIED", "PATH"), rows)


@app.command()
def mkdir(path: _Path, on: _On = "local") -> None:
    """Make a folder, and those above it."""
    with _area(on) as area:
        area.mkdir(path)
    print(f"Made {path}")


@app.command()
def rm(
    path: _Path,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Also a folder that is not empty.")] = False,
    on: _On = "local",
) -> None:
    """Remove a file or a folder. Links are removed, never followed."""
    with _area(on) as area:
        area.rm(path, recursive)
    print(f"Removed {path}")


def _area(target: str) -> "contextlib.AbstractContextManager[Area]":
    from phalanx.backends import targets
    from phalanx.runs.areas import open_area

    return open_area(targets.find(target))


@contextlib.contextmanager
def _bar() -> "Iterator[Progress]":
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(True), progress.TransferSpeedColumn())
    hidden = not terminal.is_interactive(sys.stderr)
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True, disable=hidden
    ) as bars:
        bar = bars.add_task("")
        yield lambda done, total: bars.update(bar, completed=done, total=total)


def _sum_up(verb: str, moved: "Moved") -> None:
    if moved.skipped:
        terminal.warning(f"links and special files were left out: {', '.join(moved.skipped[:6])}")
    print(f"{verb} {counted(moved.files, 'file')}, {size(moved.size)}, to {moved.destination}")
