"""Arguments and options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from phalanx.job.spec import JobSpec


def _option(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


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

Nodes = Annotated[int | None, _option("N", "Number of nodes. Default: 1.", "--nodes", "--nnodes")]
ProcsPerNode = Annotated[
    int | None,
    _option("P", "Ranks on each node. Default: one a GPU, else 1.", "--procs-per-node", "--nproc-per-node"),
]
GpusPerNode = Annotated[int | None, _option("G", "GPUs for each node. Default: an equal share.")]
Cpu = Annotated[bool | None, _option(None, "Hide all GPUs, to rehearse a GPU job.", "--cpu/--no-cpu")]

Setup = Annotated[
    str | None,
    _option("COMMAND", "Run once a node, node 0 first. Its exports reach the ranks."),
]
Env = Annotated[list[str] | None, _option("K=V", "Set a variable. Repeatable.", "--env", "-e")]
Links = Annotated[
    list[str] | None,
    _option("PATH[=SOURCE]", "Link a path in, instead of copying it.", "--link"),
]

Datasets = Annotated[
    list[str] | None, _option("NAME=LOCATION", "Name Parquet files, for get_dataset_shard. Repeatable.", "--dataset")
]

Secrets = Annotated[
    list[str] | None, _option("[VARIABLE=]NAME", "Give the job a saved secret as a variable. Repeatable.", "--secret")
]
Mounts = Annotated[
    list[str] | None, _option("SOURCE:PATH[:ro]", "Show a storage folder, host:FOLDER or pvc:CLAIM at PATH.", "--mount")
]
Image = Annotated[str | None, _option("IMAGE", "Run in this container image. It needs only Python.", "--image")]
ImagePullSecret = Annotated[str | None, _option("NAME", "A saved USER:PASSWORD for its registry, or Kubernetes' own.")]
ShmSize = Annotated[str | None, _option("SIZE", "The limit of a container's /dev/shm. Default: 64G.")]
Metric = Annotated[str | None, _option("NAME", "Rank a sweep's runs by this metric's last value.")]
Mode = Annotated[str | None, _option("min|max", "Which is best. Default: min.")]

MaxRestarts = Annotated[int | None, _option("N", "Restarts after the job's own failures. Default: 0.")]
MaxPreemptions = Annotated[int | None, _option("N", "Restarts after preemption or a lost node. Default: 10.")]
HangTimeout = Annotated[str | None, _option("TIME", "Fail after this long with no progress.")]
Grace = Annotated[str | None, _option("TIME", "Time between SIGTERM and SIGKILL. Default: 60s.")]
Time = Annotated[str | None, _option("TIME", "Limit on the run's total time, as in 3d or 2:00:00.")]

Launcher = Annotated[
    str | None,
    _option("NAME", "torch (once a rank; the default), node (once a node), torchrun, ray, mpi or tensorflow."),
]
Preload = Annotated[list[str] | None, _option("MODULE", "Import this once a node, beside torch.")]
NoPreload = Annotated[bool | None, _option(None, "Start every rank cold.", "--no-preload")]
HangWarning = Annotated[str | None, _option("TIME", "Record stacks after this much quiet. Default: 5m.")]
StartupTimeout = Annotated[
    str | None,
    _option("TIME", "Quiet allowed at the start. Default: 3 times the limit, at least 30s."),
]
JoinTimeout = Annotated[str | None, _option("TIME", "Time for all nodes to join. Default: 5m.")]
HeartbeatTimeout = Annotated[str | None, _option("TIME", "Silence that makes a node lost. Default: 60s, locally 15s.")]


Modules = Annotated[list[str] | None, _option("NAME", "Load this module first. Repeatable.", "--modules")]
Environment = Annotated[str | None, _option("NAME|PREFIX", "A conda, micromamba or virtual environment to run in.")]
Requirements = Annotated[str | None, _option("FILE", "Build the environment from requirements.txt or a conda file.")]

Partition = Annotated[str | None, _option("NAME", "Slurm's partition.", "--partition", "-p")]
Account = Annotated[str | None, _option("NAME", "Slurm's account.", "--account", "-A")]


def _one(metavar: str, text: str, *names: str) -> Any:
    return Annotated[str | None, _option(metavar, text, *names)]


def _many(metavar: str, text: str, *names: str) -> Any:
    return Annotated[list[str] | None, _option(metavar, text, *names)]


SHAPE = {
    "cpus_per_proc": Annotated[int | None, _option("N", "CPUs for each rank. Default: 1, or up to 8 for each GPU.")],
    "memory": _one("SIZE", "Memory for each node, as in 64G, or all.", "--memory", "--mem"),
    "gpu_type": _one("TYPE", "The kind of GPU, as the cluster spells it."),
    "partition": Partition,
    "constraint": _one("FEATURES", "Slurm's constraint."),
    "sbatch": _many("OPTION", "Any other sbatch option, as in --sbatch=--exclusive."),
    "node_group": _one("NAME|LABEL=VALUE", "Kubernetes and Lepton: the nodes to run on."),
    "node_selector": _many("LABEL=VALUE", "Kubernetes: a label that the nodes must have."),
    "tolerations": _many("KEY[=VALUE][:EFFECT]", "Kubernetes: a taint to tolerate.", "--toleration"),
    "resources": _many("NAME=AMOUNT", "Kubernetes and Ray: more for each node, as in rdma/hca=1.", "--resource"),
    "pod_patch": _many("FILE|YAML", "Kubernetes: merged into the pod template."),
}
"""What a node is made of."""
SITE = {
    "shape": _one("NAME", "A kind of node that `target shape` has saved, or Lepton's."),
    "allocation_time": _one("TIME", "Ask for this much at a time, then save and queue again."),
    "account": Account,
    "qos": _one("NAME", "Slurm's QOS."),
    "reservation": _one("NAME", "Slurm's or Lepton's reservation."),
    "exclude": _one("NODES", "Slurm's nodes to stay off."),
    "priority": _one("CLASS", "Kubernetes and Lepton: a priority class."),
    "service_account": _one("NAME", "Kubernetes: the pods' service account."),
    "queue": _one("NAME", "Kubernetes: Kueue's local queue."),
    "can_preempt": Annotated[bool | None, _option(None, "Lepton: it may displace other jobs.", "--can-preempt")],
    "can_be_preempted": Annotated[bool | None, _option(None, "Lepton: it may be displaced.", "--can-be-preempted")],
}


def also(more: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command more options, which it reads from its context."""

    def extend(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def extended(**given: Any) -> None:
            command(**{name: value for name, value in given.items() if name not in more})

        own = inspect.signature(command)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in more.items()
        ]
        extended.__signature__ = own.replace(parameters=[*own.parameters.values(), *added])  # type: ignore[attr-defined]
        extended.__annotations__ = {**command.__annotations__, **more}
        return extended

    return extend


def spec_from(params: Mapping[str, Any], base: Mapping[str, Any], origin: Callable[[str], str]) -> "JobSpec":
    """The spec that `base` gives once the flags in `params` override it. Those in `ADD_UP` add to it."""
    from phalanx.job.flags import ADD_UP, flag
    from phalanx.job.spec import JobSpec, build

    flags = {key: value for key, value in params.items() if key in JobSpec.model_fields and value not in (None, (), [])}
    flags = {key: list(value) if isinstance(value, tuple) else value for key, value in flags.items()}
    values = {**base, **flags}
    if flags.get("no_preload") and "preload" not in flags:
        values.pop("preload", None)
    for one, other in (("environment", "requirements"), ("requirements", "environment")):
        if one in flags and other not in flags:
            values.pop(other, None)

    for key in base.keys() & flags.keys() & ADD_UP:
        inherited = getattr(build({key: base[key], "command": "true"}, origin), key)
        added = getattr(build({key: flags[key], "command": "true"}, flag), key)
        values[key] = inherited + added if isinstance(inherited, list) else inherited | added
    return build(values, lambda key: flag(key) if key in flags else origin(key))
