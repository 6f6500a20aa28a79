import sys
from typing import Annotated, Any

import typer

from phalanx.cli import job_flags, options
from phalanx.errors import PhalanxError


# The options that cannot change have hidden flags, so that each is refused with its reason.
@job_flags.add(job_flags.of_command("run"), hides_fixed=True)
def resume(
    run: options.RunName,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="-- ARGS", help="These replace all of the script's arguments.")
    ] = None,
    unset: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Drop an option, such as time, env=DEBUG, mount=/data or arguments."),
    ] = None,
    update_code: Annotated[
        bool, typer.Option("--update-code", help="Copy your edits since the run began into its work folder.")
    ] = False,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Start a stopped run again, with the same id, work folder and code.

    The counts of restarts and --time start from zero. With a different --nodes, you can also resume a run that has
    trained before and is now waiting for nodes.
    """
    from phalanx.cli.launching import launch
    from phalanx.runs.find import find
    from phalanx.runs.resume import plan

    # The parser drops the dashes. Without them, a second run's name would take the place of the script's arguments.
    if arguments and "--" not in sys.argv[: -len(arguments)]:
        raise PhalanxError(f"`resume` takes one run. If {arguments[0]} is for the script, put -- before it.")
    with find(run).reporting_removal() as found:
        prepared = plan(found, flags, arguments or None, unset or (), update_code, dry_run)
    launch(prepared, detach, dry_run, as_json)
