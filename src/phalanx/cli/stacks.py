from phalanx.cli import options
from phalanx.console import terminal
from phalanx.record.words import numbered


def stacks(run: options.RunName = "last", as_json: options.AsJson = False) -> None:
    """Show where every rank of a live run is, with like stacks grouped."""
    from phalanx.runs.find import find

    answer = find(run).stacks()
    if as_json:
        return terminal.print_json(answer)
    if answer["silent"]:
        terminal.warning(f"no answer from {numbered('node', answer['silent'])}")
    return print(answer["text"] or "No rank is running at this moment.")
