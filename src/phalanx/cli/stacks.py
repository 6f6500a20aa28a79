from phalanx.cli import options
from phalanx.console import terminal
from phalanx.record.words import numbered
from phalanx.runs.find import find


def stacks(run: options.RunName = "last", as_json: options.AsJson = False) -> None:
    """Show where every rank of a live run is, with equal stacks grouped."""
    with find(run).reporting_removal() as found:
        answer = found.stacks()
    if as_json:
        terminal.print_json(answer)
        return
    if answer["silent"]:
        terminal.warning(f"no answer from {numbered('node', answer['silent'])}")
    terminal.echo(answer["text"] or "No rank is running at this moment.")
