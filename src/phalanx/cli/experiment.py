from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli import options
from phalanx.console import terminal
from phalanx.errors import PhalanxError
from phalanx.home import runs_dir
from phalanx.record.files import Json
from phalanx.runs import index_file
from phalanx.runs.run import Run, statuses

if TYPE_CHECKING:
    from phalanx.experiment.experiment import Experiment
    from phalanx.job.spec import JobSpec

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Sweeps, and experiments made in Python.")
_Name = Annotated[str, typer.Argument(metavar="EXPERIMENT", help='An id, a title, or "last".')]


@app.command()
def ls(as_json: options.AsJson = False) -> None:
    """List experiments, newest first."""
    from phalanx.experiment import catalog

    listed: list[Json] = []
    for name in reversed(catalog.ids()):
        try:
            record = catalog.load(name)
            listed.append({"id": name, "title": record.title, "created": record.created, "tasks": len(record.tasks)})
        except PhalanxError as error:
            terminal.warning(str(error))
    if as_json:
        terminal.print_json(listed)
        return
    rows = [(each["id"], str(each["tasks"]), terminal.ago(each["created"])) for each in listed]
    terminal.print_table(("ID", "TASKS", "CREATED"), rows)


@app.command()
def status(
    name: _Name = "last", metric: options.Metric = None, mode: options.Mode = None, as_json: options.AsJson = False
) -> None:
    """Print an experiment's tasks, ranked by a metric."""
    from phalanx.experiment import catalog, ranking

    rows = _find(name).ranking(metric, mode)
    if as_json:
        terminal.print_json(rows)
    else:
        ranking.print_rows(rows, metric or catalog.find(name).metric)


@app.command()
def wait(name: _Name = "last") -> None:
    """Wait for all of an experiment's tasks. Exits with 1 unless all succeeded."""
    raise typer.Exit(0 if _find(name).wait() else 1)


@app.command()
def cancel(name: _Name) -> None:
    """Stop all of an experiment's tasks, and wait for them."""
    experiment = _find(name)
    experiment.cancel()
    experiment.wait()


@app.command()
def rm(name: _Name) -> None:
    """Delete an experiment with all its runs."""
    from phalanx.experiment import catalog

    if len(catalog.titled(name)) > 1:
        raise PhalanxError(f"Several experiments have the title {name}. Give one's id, from `phalanx experiment ls`.")
    record = catalog.find(name)
    runs = [Run.open(folder) for task in record.tasks if (folder := runs_dir() / task.run).is_dir()]
    if any(each.state.live for each in statuses(runs)):
        raise PhalanxError(f"{record.id} is still at work. Cancel it first.")
    index_file.drop({run.id for run in runs})
    for run in runs:
        run.remove()
    record.delete()
    terminal.echo(f"Removed {record.id}")


def sweep(spec: "JobSpec", axes: list[str], metric: str | None, mode: str | None) -> "Experiment":
    """Make the experiment of `phalanx run --sweep`, with a task for each point of the grid."""
    from phalanx.experiment import grids
    from phalanx.experiment.experiment import Experiment
    from phalanx.job import commands
    from phalanx.job.spec import build
    from phalanx.memory import remembering

    command = commands.to_arguments(spec.command)
    name = spec.name or commands.default_name(command)
    experiment = Experiment(name)
    experiment.rank_by(metric, mode or "min")
    values = spec.model_dump(exclude_unset=True) | {"command": command}
    with remembering():
        for point in grids.points(grids.parse(axes)):
            experiment.add_spec(build(grids.fill_in(values, point), lambda key: f"the sweep's {key}"), name, point)
    return experiment


def _find(name: str) -> "Experiment":
    from phalanx.experiment import catalog
    from phalanx.experiment.experiment import Experiment

    return Experiment.from_id(catalog.find(name).id)
