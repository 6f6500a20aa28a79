import getpass
import sys
from typing import Annotated

import typer

from phalanx.agent.node.secrets import SHORTEST_MASKED
from phalanx.cli import options
from phalanx.console import terminal
from phalanx.errors import PhalanxError
from phalanx.storage import secrets

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Keep tokens and keys for jobs to use by name.")
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The secret's name.")]


@app.command("set", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def set_secret(ctx: typer.Context, name: _Name) -> None:
    """Save a value from a hidden prompt or standard input. `run --secret NAME` makes it a variable of the job."""
    secrets.require_name(name)
    if ctx.args:
        raise PhalanxError(
            "Nothing was saved: other users can see arguments. Type the value at the prompt, or pipe it."
        )
    try:
        typed = getpass.getpass(f"{name}: ") if sys.stdin.isatty() else None
        value = typed if typed is not None else sys.stdin.buffer.read(secrets.LARGEST + 8).decode("utf-8-sig")
    except UnicodeError:
        raise PhalanxError(f"Nothing was saved as {name}: it is not UTF-8 text. Encode it with base64.") from None
    secrets.save(name, secrets.as_meant(value))
    if len(value.strip()) < SHORTEST_MASKED:
        terminal.warning(f"a value of under {SHORTEST_MASKED} characters is not masked in logs")
    terminal.echo(f"Saved {name}")


@app.command()
def ls(as_json: options.AsJson = False) -> None:
    """List the secrets' names."""
    if as_json:
        terminal.print_json(secrets.names())
    elif secrets.names():
        terminal.echo("\n".join(secrets.names()))
    else:
        terminal.notice("no secrets yet; save one with `phalanx secret set NAME`")


@app.command()
def rm(name: _Name) -> None:
    """Delete a secret. Jobs that are queued or running keep their copy."""
    secrets.remove(name)
    terminal.echo(f"Removed {name}")
