"""The options of a job that belong to no backend. To add one, declare it here, with its help below it.

Its flag, its key in a job file, its field in `JobSpec` and its executors' parameter follow from that.
`python tests/reference.py` then gives it a row in docs/reference/options.md, under its class's docstring.
"""

from typing import Literal

from phalanx.backends.kubernetes.options import KubernetesOptions, KubernetesSettings
from phalanx.backends.lepton.options import LeptonOptions
from phalanx.backends.ray.options import RaySettings
from phalanx.backends.slurm.options import SlurmOptions, SlurmSettings
from phalanx.backends.ssh.options import SshSettings
from phalanx.job import checks
from phalanx.job.checks import between, one_line
from phalanx.job.declaration import (
    RESUME,
    SHAPE,
    TARGET,
    OptionGroup,
    decided_for_resume,
    declared,
    option,
    time_option,
)

_MOST_PER_NODE = 1024


class Basics(OptionGroup):
    """What to run, and where"""

    command: str | list[str] = option(
        default=..., commands=(), label="Command", read=checks.command, fixed="its outputs are that program's"
    )
    """What to run, as a shell line or a list of words."""
    name: str | None = option(
        "NAME", label="Name", check=checks.run_name, fixed="other commands find the run by its name"
    )
    """A name for the run. Default: the script's name."""
    on: str = option("TARGET", default="local", label="Target", fixed="its work folder lies on its target")
    """Where to run: local, slurm, allocation (inside salloc), or a saved target. Default: local."""
    code: str | None = option(
        "SOURCE", label="Code", check=checks.code_source, fixed="--update-code fetches only the source that it has"
    )
    """Take the code from GIT_URL[#REF], storage:/FOLDER, run:ID or none, instead of this folder."""
    in_place: bool = option(fixed="its ranks would start in another folder, without their outputs")
    """Start the ranks in this folder itself, with no frozen copy."""
    nodes: str | int = option("N|MIN:MAX", RESUME, default=1, alias="--nnodes", label="Workers", read=checks.node_count)
    """Number of nodes. With a range, the run continues on fewer nodes when it loses some. Default: 1."""
    spares: int = option("N", RESUME, default=0, label="Spares", check=between(0, checks.MOST_NODES))
    """Hold this many extra nodes, to replace lost nodes at once."""
    procs_per_node: int | None = option(
        "P",
        (*RESUME, "target shape"),
        alias="--nproc-per-node",
        label="Ranks on each",
        check=between(1, _MOST_PER_NODE),
    )
    """Ranks on each node. Default: one per GPU, or 1 without GPUs."""
    gpus_per_node: int | None = option("G", SHAPE, label="GPUs on each", check=between(0, _MOST_PER_NODE))
    """GPUs for each node. Default: none on a cluster, and an equal share of this machine's on local."""
    cpu: bool = option(commands=RESUME, alias=" /--no-cpu")
    """Hide all GPUs, and keep the numbers of nodes and ranks."""
    rehearse: bool = option(commands=RESUME, alias=" /--no-rehearse", label="Rehearsal")
    """Run a CUDA script on CPUs and gloo. Implies --cpu."""
    launcher: Literal["torch", "node", "torchrun", "ray", "mpi", "tensorflow"] = option(
        "NAME", default="torch", label="Launcher", fixed="its command was written for the launcher that it has"
    )
    """One of torch (a process per rank; the default), node (one per node), torchrun, ray, mpi or tensorflow."""


class Software(OptionGroup):
    """Software, files and secrets"""

    setup: str | None = option("COMMAND", TARGET, label="Set-up", read=checks.lines)
    """Run this on each node before the ranks, node 0 first. The ranks get the variables that it exports."""
    on_success: str | None = option("COMMAND", RESUME, read=checks.lines)
    """Run this once, on node 0, after all ranks succeed. If it fails, the run fails."""
    modules: list[str] = option("NAME", TARGET, check=checks.modules, joins_defaults=True)
    """Run `module load NAME` on each node first. Repeatable."""
    environment: str | None = option(
        "NAME|PREFIX", TARGET, label="Environment", cancels=("requirements",), cancels_defaults=("image",)
    )
    """A conda, micromamba or virtual environment to run in."""
    requirements: str | None = option("FILE", RESUME, cancels=("environment",), cancels_defaults=("image",))
    """Build the environment from requirements.txt or a conda file."""
    slurm_variables: bool = option(commands=RESUME, alias=" /--no-slurm-variables")
    """Set the SLURM_ variables that srun would set, on any target."""
    lepton_env: bool = option(commands=RESUME, alias=" /--no-lepton-env")
    """Set Lepton's LEPTON_ variables and host names, on any target."""
    as_is: bool = option(fixed="a batch script that goes to sbatch untouched cannot be resumed")
    """Hand a batch script to sbatch untouched."""
    preload: list[str] = option("MODULE", RESUME)
    """Also import this module before the ranks are forked. Repeatable."""
    no_preload: bool = option(commands=RESUME, alias=" /--warm-start", cancels=("preload",))
    """Start each rank as a new Python process. The default, --warm-start, forks it after the imports."""
    no_hooks: bool = option(commands=RESUME, alias=" /--hooks", for_nodes=True, cancels=("checkpoint_every",))
    """Turn off the hooks in Lightning, Trainer, TensorBoard, wandb and Hydra."""
    env: dict[str, str] = option("K=V", SHAPE, alias="-e", label="Variables", check=checks.variables, adds=True)
    """Set an environment variable. Repeatable."""
    links: list[str] = option("PATH[=SOURCE]", RESUME, label="Links", check=checks.links, adds=True)
    """Let the job use this path where it is, instead of a copy. Repeatable."""
    datasets: dict[str, str] = option("NAME=LOCATION", RESUME, adds=True)
    """Name Parquet files for phalanx.train.get_dataset_shard. Repeatable."""
    secrets: list[str] = option(
        "[VARIABLE=]NAME", TARGET, label="Secrets", read=checks.entries, check=checks.secrets, adds=True
    )
    """Give the job a saved secret as an environment variable. Repeatable."""
    mounts: list[str] = option(
        "SOURCE:PATH[:ro]",
        TARGET,
        label="Mounts",
        check=checks.mounts,
        adds=True,
        joins_defaults=True,
        entry_name=checks.mount_path,
    )
    """Mount a storage folder, host:FOLDER or pvc:CLAIM at PATH. Repeatable."""
    image: str | None = option(
        "IMAGE", TARGET, label="Image", check=checks.image, cancels_defaults=("environment", "requirements")
    )
    """Run in this container image. Phalanx needs only Python in it."""
    image_pull_secret: str | None = option("NAME", TARGET)
    """A saved secret with the registry's USER:PASSWORD, or the name of a Kubernetes pull secret."""
    shm_size: str | None = option("SIZE", SHAPE, check=checks.memory)
    """The limit of a container's /dev/shm. Default: 64G."""


class Limits(OptionGroup):
    """Restarts and timeouts"""

    max_restarts: int = option("N", RESUME, default=0, label="Restarts after a failure", check=between(0))
    """How often to restart after an exception, a kill or a hang. Default: 0."""
    max_preemptions: int = option("N", RESUME, default=10, check=between(0))
    """How often to restart after a preemption or a lost node. Default: 10."""
    grace: float = time_option(TARGET, default=60, check=between(0))
    """How long ranks have to save and exit, between SIGTERM and SIGKILL. Default: 60s."""
    stop_signal: str | None = option("NAME", RESUME, for_nodes=True, check=checks.stop_signal)
    """The signal that ranks get at a preemption or a time limit, such as USR1. Default: TERM."""
    checkpoint_every: float | None = time_option(RESUME, for_nodes=True, label="Checkpoint every")
    """Save a Lightning or Trainer script this often, such as 10m, and resume it after a restart."""
    time: float | None = time_option(RESUME, label="Time limit", read=checks.time_limit)
    """Limit on the run's total time, as in 3d or 2:00:00."""
    hang_timeout: float | None = time_option(RESUME, label="Hang timeout")
    """Fail after this long with no progress."""
    hang_warning: float = time_option(RESUME, default=300)
    """Warn, and record all ranks' stacks, after this long with no progress. Default: 5m."""
    startup_timeout: float | None = time_option(RESUME)
    """The hang timeout until the first step. Default: 3 times --hang-timeout, and at least 30s."""
    join_timeout: float = time_option(RESUME, default=300)
    """How long to wait for all nodes to join. Default: 5m."""
    heartbeat_timeout: float | None = time_option(RESUME, check=between(1))
    """Count a node as lost after it is silent this long. Default: 60s, or 15s on local."""


class Notices(OptionGroup):
    """Notices"""

    notify: str | None = option("URL|secret:NAME", TARGET, label="Notify", for_nodes=True, check=checks.notice_url)
    """Post starts, restarts, hangs and the end to this URL, such as a Slack or Mattermost webhook."""
    notify_command: str | None = option("COMMAND", TARGET, for_nodes=True, read=checks.lines)
    """Run this on a node for each notice, with the notice's JSON on stdin."""


class Hardware(OptionGroup):
    """Hardware"""

    cpus_per_proc: int | None = option("N", SHAPE, check=between(1, _MOST_PER_NODE * 16))
    """CPUs for each rank. Default: 1, or up to 8 for each GPU."""
    gpu_type: str | None = option("TYPE", SHAPE, read=one_line, check=checks.gpu_type)
    """The kind of GPU, as the cluster spells it."""
    memory: str | None = option("SIZE", SHAPE, alias="--mem", check=checks.memory)
    """Memory for each node, as in 64G, or all."""
    shape: str | None = option("NAME", TARGET, label="Shape", read=one_line)
    """A kind of node that `target shape` has saved, or a resource shape of Lepton."""


class AllOptions(LeptonOptions, KubernetesOptions, SlurmOptions, Hardware, Notices, Limits, Software, Basics):
    """`JobSpec` inherits its fields from this class. They are listed from the last base to the first."""


GROUPS = AllOptions.__bases__[::-1]
OPTIONS = decided_for_resume(declared(*GROUPS))
OF_BACKEND = {
    "slurm": declared(SlurmOptions),
    "kubernetes": declared(KubernetesOptions),
    "lepton": declared(LeptonOptions),
}
"""The options that belong to a backend. Other backends warn that they have no use for them."""
COMMON = declared(Basics, Software, Limits, Notices, Hardware)
SETTINGS = {
    "slurm": declared(SlurmSettings),
    "ssh": declared(SshSettings),
    "kubernetes": declared(KubernetesSettings),
    "ray": declared(RaySettings),
}
"""What `target add` takes to find a backend's cluster. They are no keys of a job."""


def pool_key(backend: str) -> str:
    """Name the job's key that chooses one of a backend's pools."""
    own = OF_BACKEND.get(backend, {}).values()
    return next((each.key for each in own if each.names_a_pool), "node_group")
