from typing import Annotated

import typer

from phalanx.cli import options


@options.also(options.SHAPE | options.SITE)
def resume(
    ctx: typer.Context,
    run: options.RunName,
    update_code: Annotated[
        bool, typer.Option("--update-code", help="Take in your edits to the folder that the run came from.")
    ] = False,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    as_json: options.AsJson = False,
    nodes: options.Nodes = None,
    procs_per_node: options.ProcsPerNode = None,
    gpus_per_node: options.GpusPerNode = None,
    cpu: options.Cpu = None,
    setup: options.Setup = None,
    env: options.Env = None,
    secrets: options.Secrets = None,
    mounts: options.Mounts = None,
    image: options.Image = None,
    image_pull_secret: options.ImagePullSecret = None,
    shm_size: options.ShmSize = None,
    links: options.Links = None,
    datasets: options.Datasets = None,
    max_restarts: options.MaxRestarts = None,
    max_preemptions: options.MaxPreemptions = None,
    hang_timeout: options.HangTimeout = None,
    grace: options.Grace = None,
    time: options.Time = None,
    modules: options.Modules = None,
    environment: options.Environment = None,
    requirements: options.Requirements = None,
) -> None:
    """Go on with a stopped run, under the same id, work folder and code. Budgets and --time start afresh."""
    from phalanx.cli.launching import launch
    from phalanx.runs.find import find
    from phalanx.runs.prepare import prepare_resume

    found = find(run)
    spec = options.spec_from(ctx.params, found.launch.request().get("spec", {}), lambda key: f"the run's {key}")
    launch(prepare_resume(found, spec, update_code, dry_run), detach, dry_run, as_json)
