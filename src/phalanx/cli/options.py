"""Arguments and options that several commands share."""

import re
from typing import Annotated

import typer


def complete_run(incomplete: str) -> list[str]:
    from phalanx.runs.find import names

    known = dict.fromkeys(word for run in names().items() for word in run)
    return [word for word in known if word.startswith(incomplete) and re.fullmatch(r"[\w.-]+", word)][:50]


RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help='An id, a unique prefix of one, a name, or "last".', autocompletion=complete_run
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the run's id and leave it running.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be submitted, and stop.")]
Metric = Annotated[str | None, typer.Option(metavar="NAME", help="Rank a sweep's runs by this metric's last value.")]
Mode = Annotated[str | None, typer.Option(metavar="min|max", help="Whether low or high ranks first. Default: min.")]

# The filters of `ls` and `rm`.
States = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="STATE", help="In a state, as in failed,cancelled, active or ended."),
]
Targets = Annotated[list[str] | None, typer.Option("--on", metavar="TARGET", help="On this target. Repeatable.")]
Names = Annotated[
    list[str] | None, typer.Option("--name", metavar="PATTERN", help="With this name. * and ? are wildcards.")
]
OlderThan = Annotated[str | None, typer.Option(metavar="TIME", help="Ended longer ago than this, as in 30d.")]
NewerThan = Annotated[str | None, typer.Option(metavar="TIME", help="Live, or ended within this time.")]
