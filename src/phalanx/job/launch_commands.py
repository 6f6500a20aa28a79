"""Finds the `torchrun` and `accelerate launch` commands in a shell script, and rewrites them."""

import os
import re
import shlex
from typing import NamedTuple

from tree_sitter import Node

from phalanx.job import launch_lines, shell
from phalanx.job.launch_lines import RENDEZVOUS, TORCHRUN, LauncherWords
from phalanx.record.files import Json

# The job's own CUDA_VISIBLE_DEVICES would be refused, so that one stays on the line.
_PLAIN_ASSIGNMENT = re.compile(r"(?:env +)?\b(?!CUDA_VISIBLE)(\w+)=([\w@%+=:,./-]*|'[^']*') +")
_WRAPPERS = re.compile(r"exec|time|env|nohup|timeout|nice|stdbuf|uv|poetry|pixi|conda|mamba|micromamba")
IS_NOT_KNOWN = re.compile(r"[$`]")


class LaunchCommand(NamedTuple):
    """A launcher's command within a shell script."""

    script: bytes
    command: Node
    nodes: list[Node]
    """The launcher's words as they were typed."""
    launcher: LauncherWords

    def typed(self, start: int, end: int | None = None) -> list[str]:
        return [shell.text_of(node) for node in self.nodes[start:end]]

    def replaced_by(self, words: list[str]) -> str:
        before, after = self.script[: self.nodes[0].start_byte], self.script[self.nodes[-1].end_byte :]
        return os.fsdecode(before) + " ".join(words) + os.fsdecode(after)


def find(script: str) -> list[LaunchCommand]:
    text, found = os.fsencode(script), []
    for command in (node for node in shell.walk(shell.parse_as_typed(text)) if node.type == "command"):
        nodes = [each for each in command.named_children if each.type not in ("variable_assignment", "comment")]
        words = [_unquoted(node) for node in nodes]
        for start in range(len(words) if words and _WRAPPERS.fullmatch(words[0]) else min(1, len(words))):
            if (launcher := launch_lines.split(words[start:])) and launcher.script_at < len(launcher.words):
                found.append(LaunchCommand(text, command, nodes[start:], launcher))
                break
    return found


def _unquoted(node: Node) -> str:
    try:
        return " ".join(shlex.split(shell.text_of(node)))
    except ValueError:  # Quotes within $(...), which is not known anyway.
        return shell.text_of(node)


def hides_options(launcher: LauncherWords) -> bool:
    """Whether a variable stands where the script should, as in `torchrun $ARGS train.py`."""
    script = launcher.words[launcher.script_at]
    return bool(IS_NOT_KNOWN.search(script) and not script.endswith(".py"))


def without_launcher(line: LaunchCommand) -> tuple[str, dict[str, str]]:
    """Give the script as a rank runs it. Plain variables before a lone command are taken out, so it needs no shell."""
    launcher = line.launcher
    interpreter = launcher.interpreter
    if "/" in launcher.words[0] and interpreter:  # The folder may be spelt with a variable.
        first = re.sub(r"(torchrun|accelerate(-launch)?)(?=['\"]?$)", "python", line.typed(0, 1)[0])
        interpreter = [first, *interpreter[1:]]
    script, *arguments = line.typed(launcher.script_at)
    local_rank = ['--local-rank="$LOCAL_RANK"'] if launcher.passes_local_rank else []
    words = [*interpreter, script, *local_rank, *arguments]
    before = os.fsdecode(line.script[: line.nodes[0].start_byte])
    is_alone = not _PLAIN_ASSIGNMENT.sub("", before).strip() and not line.script[line.nodes[-1].end_byte :].strip()
    # The shell fills in the command's variables before it assigns those, so a line that has any keeps them.
    if is_alone and not any(IS_NOT_KNOWN.search(word) for word in words if not re.fullmatch(r"'[^']*'", word)):
        return " ".join(words), {name: value.strip("'") for name, value in _PLAIN_ASSIGNMENT.findall(before)}
    return line.replaced_by(words), {}


def for_all_nodes(line: LaunchCommand, config: Json | None, procs: int | None, warnings: list[str]) -> str:
    """Put the job's layout in place of the launcher's own. `procs` is the number of ranks a node, if it is known."""
    launcher = line.launcher
    options, dropped = launcher.options, set(RENDEZVOUS[launcher.program])
    if hides_options(launcher):
        warnings.append(
            f"the options of `{launcher.program}` are in a variable, so they stay as they are. To form one group, they "
            "must use $NNODES, $NODE_RANK, $MASTER_ADDR and $MASTER_PORT"
        )
        return os.fsdecode(line.script)
    # The variable follows a later `resume --procs-per-node`. Several lines may each have a number of their own.
    each = procs if procs and len(find(os.fsdecode(line.script))) > 1 else "$NPROC_PER_NODE"
    if launcher.program == TORCHRUN:
        ours = ["--nnodes=$NNODES", "--node_rank=$NODE_RANK", "--master_addr=$MASTER_ADDR"]
        ours += ["--master_port=$MASTER_PORT"]
        if procs or "nproc-per-node" not in options:
            dropped.add("nproc-per-node")
            ours.append(f"--nproc_per_node={each}")
    else:
        ours = ["--num_machines=$NNODES", "--machine_rank=$NODE_RANK", "--main_process_ip=$MASTER_ADDR"]
        ours += ["--main_process_port=$MASTER_PORT", "--rdzv_backend=static", "--same_network"]
        if procs or "num-processes" not in options:
            dropped.add("num-processes")
            ours.append(f"--num_processes=$((NNODES * {each}))")
        if config is None and "config-file" in options and "num-processes" not in options and not procs:
            warnings.append(
                f"{options['config-file']} cannot be read beforehand, so its num_processes does not count: a node gets "
                "one rank for each GPU, or one. --procs-per-node sets another number"
            )
        kind = None if config is None else config.get("distributed_type") or "NO"
        if kind == "DEEPSPEED" or "use-deepspeed" in options:  # Its default would reach the other nodes by SSH.
            ours.append("--deepspeed_multinode_launcher=standard")
        elif kind in launch_lines.PLAIN_ACCELERATE_TYPES and not any(name.startswith("use-") for name in options):
            # Only with this switch does Accelerate start several ranks, on CPUs too. It refuses it for one.
            dropped |= {"cpu", "multi-gpu"}
            ours.append(f"$([ $((NNODES * {each})) = 1 ] || echo --multi_gpu)")
    skipped = {index for name, span in launcher.spans.items() if name in dropped for index in span}
    kept = [word for index, word in enumerate(line.typed(0, launcher.script_at)) if index not in skipped]
    return line.replaced_by([*(word for word in kept if word != "--"), *ours, *line.typed(launcher.script_at)])
