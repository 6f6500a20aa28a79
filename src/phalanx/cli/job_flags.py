"""The flags that are made from a job's declared options."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import typer
from typer.core import TyperCommand

from phalanx.job.declaration import Option, declared
from phalanx.job.options import GROUPS, OPTIONS

_MOST_USED = (
    *("on", "nodes", "gpus_per_node", "procs_per_node", "max_restarts", "time", "checkpoint_every", "rehearse"),
    *("env", "links", "name", "update_code", "detach", "dry_run"),
)


class SectionedCommand(TyperCommand):
    """A command whose help lists the most used options first, and then the job's other options by topic."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        rows = {each.name: row for each in parameters if (row := each.get_help_record(ctx))}
        sections = {
            "Arguments": [each.name for each in parameters if each.param_type_name == "argument"],
            "Common options": _MOST_USED,
            **{str(group.__doc__): list(declared(group)) for group in GROUPS},
            "Other options": list(rows),
        }
        for title, names in sections.items():
            if listed := [rows.pop(name) for name in names if name in rows]:
                with formatter.section(title):
                    formatter.write_dl(listed)


def of_command(name: str) -> list[Option]:
    """Pick the job's options that are declared for a command."""
    return [option for option in OPTIONS.values() if name in option.commands]


def add(options: Iterable[Option], hides_fixed: bool = False) -> Callable[[Any], Any]:
    """Give a command a flag for each of these options. Their values arrive in its `**flags`."""

    def extend(command: Any) -> Any:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(
            [*own, *(_parameter(each, hides_fixed and bool(each.fixed)) for each in options)]
        )
        return command

    return extend


def _parameter(option: Option, hidden: bool) -> inspect.Parameter:
    """Only counts and switches are typed here. The spec reads all else from its text."""
    kind = option.type if option.type in (int, bool) else str
    if option.is_repeatable:
        kind = list[str]
    flag = typer.Option(
        None, *option.flags, metavar=option.metavar, help=option.help, show_default=False, hidden=hidden
    )
    return inspect.Parameter(option.key, inspect.Parameter.KEYWORD_ONLY, default=flag, annotation=kind | None)
