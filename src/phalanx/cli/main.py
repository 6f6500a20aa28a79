import os
import sys
from typing import Annotated

import typer

from phalanx import __version__
from phalanx.cli import (
    cancel,
    experiment,
    importing,
    logs,
    ls,
    metrics,
    pull,
    resume,
    rm,
    run,
    secret,
    shell,
    stacks,
    status,
    storage,
    target,
    ui,
    wait,
    why,
)
from phalanx.errors import PhalanxError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=run.RunCommand, context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(run.run)
for command in (
    ls.ls,
    status.status,
    wait.wait,
    logs.logs,
    metrics.metrics,
    why.why,
    stacks.stacks,
    cancel.cancel,
    resume.resume,
    shell.shell,
    pull.pull,
    rm.rm,
    ui.ui,
):
    app.command()(command)
app.command("import")(importing.import_script)
for group in (target, storage, secret, experiment):
    app.add_typer(group.app, name=group.__name__.rpartition(".")[2])


def _print_version(asked: bool) -> None:
    if asked:
        print(f"phalanx {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run one PyTorch training job on many nodes, and keep it running."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Typer would build every command's options first, which takes longer than most commands' own work.
    if asked := [
        each for each in app.registered_commands if each.callback and [each.callback.__name__] == sys.argv[1:2]
    ]:
        app.registered_commands, app.registered_groups = asked, []
    try:
        app(prog_name="phalanx")
    except PhalanxError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{os.fsdecode(error.filename) + ': ' if error.filename else ''}{error.strerror or error}.")


def _fail(message: str) -> None:
    from phalanx.console.terminal import paint

    print(f"{paint('error:', 'red', sys.stderr)} {message}", file=sys.stderr)
    sys.exit(2)
