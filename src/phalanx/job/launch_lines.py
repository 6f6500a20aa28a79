"""Splits the words of a `torchrun` or `accelerate launch` line into the launcher's options and what each rank runs."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from phalanx.record.files import Json

TORCHRUN, ACCELERATE = "torchrun", "accelerate launch"
_PROGRAMS = {
    TORCHRUN: r"torchrun|python[\d.]* (-u )?-m torch\.distributed\.(run|launch)",
    ACCELERATE: r"accelerate[ -]launch|python[\d.]* (-u )?-m accelerate\.commands\.launch",
}
_SHORT = {"m": "module", "t": "tee", "r": "redirects", "q": "quiet"}
_SWITCHES = re.compile(
    r"module|no-python|standalone|run-path|virtual-local-rank|quiet|cpu|multi-gpu|tpu|debug|same-network"
    r"|(dynamo-)?use-.*|enable-cpu-affinity|downcast-bf16"
)
RENDEZVOUS = {
    TORCHRUN: (
        *("nnodes", "node-rank", "master-addr", "master-port", "local-addr", "standalone"),
        *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"),
    ),
    ACCELERATE: (
        *("num-machines", "machine-rank", "main-process-ip", "main-process-port", "same-network"),
        *("rdzv-backend", "rdzv-conf"),
    ),
}
"""The options by which a launcher's nodes find each other."""
_SUPERVISION = ("max-restarts", "monitor-interval", "role", "tee", "log-dir", "module", "no-python")
_REPLACEABLE = {
    TORCHRUN: (
        *RENDEZVOUS[TORCHRUN],
        *_SUPERVISION,
        *("nproc-per-node", "redirects", "local-ranks-filter", "start-method", "use-env", "run-path"),
    ),
    ACCELERATE: (
        *RENDEZVOUS[ACCELERATE],
        *_SUPERVISION,
        *("num-processes", "multi-gpu", "cpu", "quiet", "config-file", "debug", "mixed-precision"),
        *("dynamo-backend", "dynamo-mode", "num-cpu-threads-per-process"),
    ),
}
# Of `accelerate config`'s keys, these describe only the layout. Any other that is set needs the real launcher.
_CONFIG_LAYOUT = re.compile(
    r"compute_environment|distributed_type|num_(processes|machines)|machine_rank|main_(process_\w+|training_function)"
    r"|rdzv_backend|same_network|mixed_precision|use_cpu|debug"
)
PLAIN_ACCELERATE_TYPES = ("NO", "MULTI_GPU", "MULTI_CPU")


class LauncherWords(NamedTuple):
    program: str
    """TORCHRUN or ACCELERATE."""
    words: Sequence[str]
    options: dict[str, str]
    """Each option's value, by its full name with dashes. A switch has an empty one."""
    spans: dict[str, range]
    """Where in `words` each option is."""
    script_at: int

    @property
    def is_replaceable(self) -> bool:
        """Whether Phalanx does all that the options ask for when it starts the ranks itself."""
        asked = {name for name, value in self.options.items() if (name, value) != ("gpu-ids", "all")}
        return asked <= set(_REPLACEABLE[self.program]) and self.script_at < len(self.words)

    @property
    def interpreter(self) -> list[str]:
        """What comes before the script in a rank's command."""
        if "no-python" in self.options:
            return []
        first = self.words[0]
        python = first if "python" in os.path.basename(first) else os.path.join(os.path.dirname(first), "python")
        return [python, "-m"] if "module" in self.options else [python]

    @property
    def passes_local_rank(self) -> bool:
        """The older torch.distributed.launch puts --local-rank=N first among the script's arguments."""
        return "torch.distributed.launch" in self.words[: self.script_at] and "use-env" not in self.options


def split(words: Sequence[str]) -> LauncherWords | None:
    """Return None if the words start neither launcher."""
    start = " ".join([os.path.basename(words[0]), *words[1:4], ""])
    for program, pattern in _PROGRAMS.items():
        if found := re.match(f"({pattern}) ", start):
            return _with_options(program, words, len(found[1].split()))
    return None


def accelerate_variables(options: dict[str, str], config: Json) -> dict[str, str] | None:
    """Give the variables that `accelerate launch` would set, or None if its configuration file asks for more."""
    asks_more = any(
        value and value not in ("no", "all") and not _CONFIG_LAYOUT.fullmatch(key) for key, value in config.items()
    )
    if asks_more or config.get("distributed_type", "NO") not in (*PLAIN_ACCELERATE_TYPES, False):
        return None
    on_cpus = "cpu" in options or config.get("use_cpu") or config.get("distributed_type") == "MULTI_CPU"
    variables = {
        "ACCELERATE_MIXED_PRECISION": options.get("mixed-precision") or config.get("mixed_precision"),
        "ACCELERATE_DYNAMO_BACKEND": options.get("dynamo-backend"),
        "ACCELERATE_DYNAMO_MODE": options.get("dynamo-mode"),
        "ACCELERATE_USE_CPU": on_cpus and "true",
        "ACCELERATE_DEBUG_MODE": ("debug" in options or config.get("debug")) and "true",
        "OMP_NUM_THREADS": options.get("num-cpu-threads-per-process"),
    }
    return {name: str(value) for name, value in variables.items() if value}


def _with_options(program: str, words: Sequence[str], at: int) -> LauncherWords:
    options, spans = {}, {}
    while at < len(words) and words[at].startswith("-"):
        if words[at] == "--":
            at += 1
            break
        flag, equals, value = words[at].partition("=")
        name = _full_name(program, flag.lstrip("-").replace("_", "-"))
        end = at + 1
        if not equals and not _SWITCHES.fullmatch(name) and end < len(words):
            value, end = words[end], end + 1
        options[name], spans[name], at = value, range(at, end), end
    return LauncherWords(program, words, options, spans, at)


def _full_name(program: str, name: str) -> str:
    # torchrun takes any unique start of a name, and `--nproc` is common.
    longer = [each for each in _REPLACEABLE[TORCHRUN] if each.startswith(name)] if program == TORCHRUN else []
    return _SHORT.get(name) or (longer[0] if len(longer) == 1 else name)
