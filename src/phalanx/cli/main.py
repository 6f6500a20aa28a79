"""The `phalanx` command. Each subcommand has a module, which is imported only when it is needed."""

import gc
import importlib
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from phalanx import __version__
from phalanx.errors import PhalanxError, describe

COMMANDS = (
    *("run", "ls", "status", "wait", "logs", "metrics", "why", "stacks", "debug", "scale", "cancel", "resume", "shell"),
    *("pull", "rm", "ui", "import", "target", "storage", "secret", "experiment"),
)
"""In the order of --help. The module of that name has a function of that name, or a Typer `app` of subcommands."""


def main() -> None:
    gc.set_threshold(100_000)  # The collector would go over the imports again and again, and free nothing.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Typer would build every command's options first, which takes longer than most commands' own work.
    typed = [word for word in sys.argv[1:2] if word in COMMANDS]
    try:
        create_app(typed or COMMANDS)(prog_name="phalanx")
    except (PhalanxError, OSError) as error:
        from phalanx.console.escaping import visible
        from phalanx.console.terminal import paint

        print(f"{paint('error:', 'red', sys.stderr)} {visible(describe(error))}", file=sys.stderr)
        sys.exit(2)


def create_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        module = importlib.import_module("phalanx.cli.importing" if name == "import" else f"phalanx.cli.{name}")
        if name == "run":
            settings = {"allow_interspersed_args": False}
            app.command(cls=module.RunCommand, context_settings=settings, no_args_is_help=True)(module.run)
        elif name == "resume":
            from phalanx.cli.job_flags import SectionedCommand

            app.command(cls=SectionedCommand)(module.resume)
        elif name == "import":
            app.command(name, context_settings={"ignore_unknown_options": True})(module.import_script)
        elif hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, name))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"phalanx {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run one PyTorch training job on many nodes, and keep it running."""
