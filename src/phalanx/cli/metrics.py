import json
import math
import shutil
import sys
from array import array
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from phalanx.cli import options
from phalanx.console import terminal
from phalanx.console.escaping import visible
from phalanx.console.plot import line_plot
from phalanx.errors import PhalanxError
from phalanx.record.folder import RunFolder
from phalanx.record.words import counted, numbered
from phalanx.remote.mirror import Part
from phalanx.runs.find import find
from phalanx.runs.metrics import Report, csv_lines, read, reporting_ranks


def metrics(
    run: options.RunName = "last",
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="Only this rank. Default: the lowest; in exports, all.")
    ] = None,
    plot: Annotated[list[str] | None, typer.Option(metavar="NAME", help="What to plot. Repeatable.")] = None,
    tail: Annotated[int, typer.Option("--tail", "-n", metavar="N", min=0, help="Rows in the table.")] = 10,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every report as CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every report as JSON.")] = False,
) -> None:
    """Show what the job logged or reported. RUN may also be a folder under phalanx_runs."""
    if as_csv and as_json:
        raise PhalanxError("Give --csv or --json, not both.")
    if Path(run, "attempts").is_dir():
        _print_metrics(RunFolder(Path(run)), rank, plot or [], tail, as_csv, as_json)
        return
    with find(run).reporting_removal() as found:
        if outage := found.refresh(Part.METRICS, Part.HISTORY):
            terminal.warning(f"{outage} Only what was fetched before is shown.")
        _print_metrics(found.record, rank, plot or [], tail, as_csv, as_json)
        found.require_present()


def _print_metrics(
    record: RunFolder, rank: int | None, plot: list[str], tail: int, as_csv: bool, as_json: bool
) -> None:
    ranks = reporting_ranks(record)
    if rank is not None and ranks and rank not in ranks:
        raise PhalanxError(f"Rank {rank} has reported nothing; {numbered('rank', ranks)} did.")
    if as_json:
        _print_json(record, rank)
    elif as_csv:
        lines = csv_lines(record, rank)
        sys.stdout.writelines(map(visible, lines) if sys.stdout.isatty() else lines)
    elif not ranks:
        ways = "TensorBoard, wandb, Lightning's self.log, Trainer's log or phalanx.train.report"
        terminal.notice(f"run {record.id} has reported nothing; a script does so with {ways}")
    else:
        _print_overview(record, ranks[0] if rank is None else rank, ranks, plot, tail)


def _print_overview(record: RunFolder, rank: int, ranks: list[int], plotted: list[str], tail: int) -> None:
    last: deque[tuple[int, Report]] = deque(maxlen=tail)
    series: dict[str, tuple[array[float], array[float]]] = {}
    latest: dict[str, Any] = {}
    count, by_step = 0, False
    for report in (each for each in read(record, rank) if not each.redone):
        by_step = report.step is not None
        x = count if report.step is None else report.step
        count += 1
        last.append((x, report))
        latest |= report.metrics
        for name, value in report.metrics.items():
            if type(value) in (int, float) and (not plotted or name in plotted):
                xs, ys = series.setdefault(name, (array("d"), array("d")))
                xs.append(x)
                ys.append(value if abs(value) < 1e308 or isinstance(value, float) else math.inf)
    for name in plotted:
        if name not in series:
            raise PhalanxError(f"Rank {rank} reported no number named {name}. It reported {', '.join(latest)}.")
    others = f"; {numbered('rank', set(ranks) - {rank})} reported too (--rank)" if len(ranks) > 1 else ""
    terminal.echo(f"Rank {rank} of run {record.id}: {counted(count, 'report')}{others}")
    axis = "step" if by_step else "report"
    names = [name for name in latest if any(name in report.metrics for _, report in last)]
    rows = [
        [f"{x:,}", f"{datetime.fromtimestamp(each.time):%H:%M:%S}", *(_shown(each.metrics.get(n, "")) for n in names)]
        for x, each in last
    ]
    if rows:
        print()
        terminal.print_table([axis.upper(), "TIME", *map(_shown, names)], rows, indent="  ")
    if earlier := [f"{_shown(name)} {_shown(value)}" for name, value in latest.items() if name not in names]:
        print(f"\n  Last seen earlier: {', '.join(earlier)}")
    counters = ("epoch", "step")
    for name in plotted or sorted(series, key=lambda name: ("loss" not in name, name in counters))[:1]:
        print(f"\n  {terminal.paint(_shown(name), 'bold')} by {axis}")
        for line in line_plot(*series[name], columns=max(20, min(100, shutil.get_terminal_size().columns) - 16)):
            print(f"  {line}")


def _shown(value: Any) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return terminal.shortened(text if text.isprintable() else repr(text), 40)


def _print_json(record: RunFolder, rank: int | None) -> None:
    print("[", end="")
    for position, report in enumerate(read(record, rank)):
        # JSON has no NaN or infinity. As strings, both Python's float and JavaScript's Number read them back.
        strict = json.loads(json.dumps(report._asdict()), parse_constant=str)
        print("," if position else "", json.dumps(strict), sep="\n", end="")
    print("\n]")
