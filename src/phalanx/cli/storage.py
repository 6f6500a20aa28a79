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
    from phalanx.storage.area import Area, Entry, Progress, Transfer

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="A target's files, for jobs to --mount.")
_On = Annotated[str, typer.Option(metavar="TARGET", help="The target whose storage to use.")]
_Path = Annotated[str, typer.Argument(metavar="PATH", help="From the storage's root, as in /demo.")]


@app.command()
def upload(
    source: Annotated[Path, typer.Argument(metavar="FILE|DIR", help="What to copy from this machine.")],
    path: Annotated[str | None, typer.Argument(metavar="[PATH]", help="With a final slash, the folder for it.")] = None,
    on: _On = "local",
) -> None:
    """Copy a file or a folder in. A file gets its name only when it is whole, and replaces one of that name."""
    with _area(on) as area, _progress_bar() as progress:
        transfer = area.upload(source, path, progress)
    _print_summary("Uploaded", transfer)


@app.command()
def download(
    path: _Path,
    destination: Annotated[str | None, typer.Argument(metavar="[TO]", help="Default: its name, here.")] = None,
    on: _On = "local",
) -> None:
    """Copy a file or a folder out."""
    with _area(on) as area, _progress_bar() as progress:
        transfer = area.download(path, destination, progress)
    _print_summary("Downloaded", transfer)


@app.command()
def ls(path: _Path = "/", on: _On = "local", as_json: options.AsJson = False) -> None:
    """List a folder."""
    with _area(on) as area:
        entries = area.ls(path)
    if as_json:
        terminal.print_json([each._asdict() for each in entries])
    elif entries:
        terminal.print_table(("SIZE", "MODIFIED", "PATH"), [_row(each) for each in entries])
    else:
        terminal.notice(f"{path} is empty, in {area.name}")


@app.command()
def mkdir(path: _Path, on: _On = "local") -> None:
    """Make a folder, and those above it."""
    with _area(on) as area:
        area.mkdir(path)
    terminal.echo(f"Made {path}")


@app.command()
def rm(
    path: _Path,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Also a folder that is not empty.")] = False,
    on: _On = "local",
) -> None:
    """Remove a file or a folder. Links are removed, never followed."""
    with _area(on) as area:
        area.rm(path, recursive)
    terminal.echo(f"Removed {path}")


def _area(target: str) -> "contextlib.AbstractContextManager[Area]":
    from phalanx.backends import targets
    from phalanx.runs.areas import open_area

    return open_area(targets.find(target))


@contextlib.contextmanager
def _progress_bar() -> "Iterator[Progress]":
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(True), progress.TransferSpeedColumn())
    hidden = not terminal.is_interactive(sys.stderr)
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True, disable=hidden
    ) as bars:
        bar = bars.add_task("")
        yield lambda done, total: bars.update(bar, completed=done, total=total)


def _row(entry: "Entry") -> tuple[str, str, str]:
    modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified)) if entry.modified else ""
    suffix = {"directory": "/", "link": "@"}.get(entry.kind, "")
    return size(entry.size) if entry.kind == "file" else "", modified, entry.path + suffix


def _print_summary(verb: str, transfer: "Transfer") -> None:
    if transfer.skipped:
        terminal.warning(f"links and special files were left out: {', '.join(transfer.skipped[:6])}")
    terminal.echo(f"{verb} {counted(transfer.files, 'file')}, {size(transfer.size)}, to {transfer.destination}")
