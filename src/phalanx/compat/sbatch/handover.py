"""Joins the set-up, the command and what follows it, which were one shell and now are three."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from phalanx.agent.node.environment import RESERVED
from phalanx.compat.sbatch.epilogue import Epilogue
from phalanx.compat.sbatch.expansion import HEAD
from phalanx.compat.sbatch.launch_line import LaunchLine
from phalanx.compat.sbatch.preamble import Preamble
from phalanx.compat.sbatch.resources import Layout
from phalanx.job import shell

_NOT_SET_BY_PHALANX = ("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")


class Texts(NamedTuple):
    setup: str
    command: str
    on_success: str


def join(before: Preamble, command: str, after: Epilogue, line: LaunchLine, arguments: Sequence[str]) -> Texts:
    """Only exported variables outlast the set-up, so it ends by putting all else that is needed into some."""
    setup, in_rank = list(before.setup), list(before.in_each_rank)
    at_end: list[str] = []
    read = shell.variables_in(" ".join([*in_rank, command]))
    may_be_set = before.changes - HEAD - {"PWD"} | {"@"}
    if line.expander.ran_unseen_code:
        may_be_set |= {name for name in read | after.variables if not name.startswith("SLURM")} - RESERVED - {"PWD"}
    arrays = {*re.findall(r"\$\{(\w+)\[", command), *re.findall(r"(\w+)\+?=\(", "\n".join(setup)), "@"}
    arrays &= read & may_be_set
    if plain := sorted(read & may_be_set - arrays - RESERVED):
        setup.append(f"export {' '.join(plain)}")
    if declarations := _declarations(arrays, set()):
        setup.append(f"export PHALANX_ARRAYS=$({declarations})")
        in_rank.append('eval "$PHALANX_ARRAYS"')
    if declarations := _declarations(after.variables & may_be_set, after.functions):
        setup.append(f"export PHALANX_STATE=$({declarations})")
        at_end.append('eval "$PHALANX_STATE"')
    if "@" in shell.variables_in("\n".join(setup)):
        setup.insert(0, shlex.join(["set", "--", *arguments]))
    container = line.container
    move = f"cd {shlex.quote(container.folder)}" if container and container.folder else None
    if move and container and container.holds_script:
        setup.insert(0, move)
    if "PWD" in before.changes or (move and move in setup):
        setup.append("export PHALANX_START_IN=$PWD")
        in_rank.append('cd "$PHALANX_START_IN"')
        at_end.append('cd "$PHALANX_START_IN"')
    if move and move not in setup:
        in_rank.append(move)
        command = command.replace("${PWD}", "${SLURM_SUBMIT_DIR}")  # The script read it before that move.
    on_success = [*at_end, *(step.text for step in after.steps)] if after.steps else []
    return Texts("\n".join(setup), "; ".join([*in_rank, command]), "\n".join(on_success))


def with_scripts_counts(texts: Texts, line: LaunchLine, of_header: Layout) -> tuple[Texts, dict[str, str]]:
    """Slurm's variables describe our ranks, which need not be the script's tasks. Have it read its own counts.

    Return the new texts, and the variables that they need.
    """
    counts, instead = of_header.variables(), {}
    if (line.procs_per_node or 1) != of_header.tasks_per_node:
        names = ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "CPUS_PER_TASK")
        instead = {f"SLURM_{name}": f"PHALANX_SCRIPT_{name}" for name in names if f"SLURM_{name}" in counts}
        if of_header.tasks_per_node == 1:
            instead |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), "SLURM_NNODES")
    if line.replaces_launcher:
        instead |= {"SLURM_PROCID": "SLURM_NODEID", "SLURM_LOCALID": "PHALANX_SCRIPT_LOCALID"}
        counts["SLURM_LOCALID"] = "0"
    read = set(re.findall(r"\bSLURM_\w+", " ".join(texts)))
    env = {new: counts[old] for old, new in instead.items() if old in read and new.startswith("PHALANX_")}
    env |= {name: counts[name] for name in _NOT_SET_BY_PHALANX if name in read and name in counts}
    return Texts(*(re.sub(r"\bSLURM_\w+", lambda found: instead.get(found[0], found[0]), text) for text in texts)), env


def _declarations(variables: set[str], functions: set[str]) -> str:
    """Write commands that print these as shell text."""
    parts = [f"declare -p {name} 2>/dev/null || true" for name in sorted(variables - {"@"})]
    parts += [f"declare -f {name}" for name in sorted(functions)]
    if "@" in variables:
        parts.append('echo set -- "${@@Q}"')
    return "; ".join(parts)
