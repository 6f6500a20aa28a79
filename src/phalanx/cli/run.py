"""`phalanx run`, whose flags for the job come from job/options.py."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx.cli import job_flags, options
from phalanx.compat.sbatch import is_batch_script
from phalanx.errors import PhalanxError

if TYPE_CHECKING:
    from phalanx.job.spec import JobSpec


class RunCommand(job_flags.SectionedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """What follows a script is the script's. But options may follow a job file or a batch script."""
        try:
            words = self.make_parser(ctx).parse_args(list(args))[0].get("words")
        except Exception as error:
            if type(error).__name__ == "NoSuchOption":  # Typer does not export this class.
                ctx.fail(f"{error.format_message()}\nThe script's own options go after the script.")  # type: ignore[attr-defined]
            raise
        first = words[0] if isinstance(words, tuple | list) and words else ""
        if _is_job_file(first) or is_batch_script(first):
            ctx.allow_interspersed_args = True
        return super().parse_args(ctx, args)


@job_flags.add(job_flags.of_command("run"))
def run(
    words: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]", help="train.py, -m MODULE, job.yaml, train.sbatch, or -- COMMAND."),
    ],
    module: Annotated[bool, typer.Option("--module", "-m", help="Run a module, as `python -m` does.")] = False,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON; logs go to stderr.")] = False,
    sweep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B", help="Start a run per value, passed as {NAME}, --NAME=A or Hydra's NAME=A. Repeatable."
        ),
    ] = None,
    metric: options.Metric = None,
    mode: options.Mode = None,
    parallel: Annotated[int | None, typer.Option(metavar="N", help="How many runs of a sweep at once.")] = None,
    **flags: Any,
) -> None:
    """Start a job, follow its logs, and exit with its code.

    Options go before the script, as with torchrun. The ranks start in a copy of the current folder.

    \b
      phalanx run --nodes 2 --procs-per-node 2 --max-restarts 3 train.py --epochs 5
      phalanx run --on slurm --nodes 2 --gpus-per-node 8 --time 12h train.py
    """
    from phalanx.cli import experiment
    from phalanx.cli.launching import launch, launch_sweep
    from phalanx.runs.prepare import prepare

    spec = _spec(flags, words, module)
    if sweep and spec.has_agents:
        return launch_sweep(experiment.sweep(spec, sweep, metric, mode), parallel, detach, dry_run, as_json)
    if sweep or metric or mode or parallel:
        raise PhalanxError("--metric, --mode and --parallel are for a --sweep, and that cannot be --as-is.")
    return launch(prepare(spec, Path.cwd(), dry_run), detach, dry_run, as_json)


def _spec(flags: dict[str, Any], words: list[str], is_module: bool) -> "JobSpec":
    from phalanx.cli.importing import translate_to_run
    from phalanx.job.commands import is_shell_line
    from phalanx.job.spec import with_flags

    if flags["as_is"]:
        spec = with_flags({"command": words, "on": "slurm"}, flags)
        if others := sorted(spec.model_fields_set - {"command", "on", "name", "links", "as_is"}):
            raise PhalanxError(f"--as-is changes nothing, so {', '.join(others)} cannot apply. Put that in the script.")
        return spec
    if is_module:
        return with_flags({"command": ["python", "-m", *words]}, flags)
    if is_batch_script(words[0]):
        values = translate_to_run(words, flags["nodes"], flags["env"], flags["on"])
        return with_flags(values, flags, lambda key: f"{words[0]}: {key}")
    if len(words) == 1 and is_shell_line(words[0]):
        return with_flags({"command": words[0]}, flags)
    if not _is_job_file(words[0]):
        return with_flags({"command": words}, flags)
    if len(words) > 1:
        raise PhalanxError(f"A job file takes no arguments, but {words[1]} follows it. Put that in its command.")
    from phalanx.job import jobfile

    found = jobfile.read(words[0])
    return with_flags(found.values, flags, found.origin)


def _is_job_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))
