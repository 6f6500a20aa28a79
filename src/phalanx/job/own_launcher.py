"""Makes a command that has its own `torchrun` or `accelerate launch` form one group on the job's nodes.

Where Phalanx can do all that the line asks, it starts the ranks itself. Otherwise the line runs once on each node, and
its launcher is told of the other nodes.
"""

import os
import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

from tree_sitter import Node

from phalanx.agent.node.command import IN_SHELL
from phalanx.agent.node.environment import RESERVED
from phalanx.job import commands, launch_lines, shell
from phalanx.job.launch_lines import ACCELERATE, RENDEZVOUS, TORCHRUN, LauncherWords
from phalanx.job.spec import JobSpec, build
from phalanx.record.files import Json

ReadConfig = Callable[[str | None], Json | None]
"""Reads accelerate's configuration file, or its default one. It gives None if that cannot be known beforehand."""

_ONLY_PREPARES_THE_SHELL = re.compile(r"(cd|set|unset|ulimit|umask) |(source|\.) \S*activate\b|\w*conda activate ")
# The job's own CUDA_VISIBLE_DEVICES would be refused, so that one stays on the line.
_PLAIN_ASSIGNMENT = re.compile(r"(?:env +)?\b(?!CUDA_VISIBLE)(\w+)=([\w@%+=:,./-]*|'[^']*') +")
_WRAPPERS = re.compile(r"exec|time|env|nohup|timeout|nice|stdbuf|uv|poetry|pixi|conda|mamba|micromamba")
_IS_NOT_KNOWN = re.compile(r"[$`]")
_NODE_OPTIONS = {TORCHRUN: "nnodes", ACCELERATE: "num-machines"}


class Adapted(NamedTuple):
    spec: JobSpec
    notices: list[str]
    warnings: list[str]


class _Line(NamedTuple):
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


def adapt(spec: JobSpec, read_config: ReadConfig) -> Adapted:
    shell_words, script = commands.as_script(commands.to_arguments(spec.command))
    lines = _launch_lines(script)
    if not lines or spec.launcher not in ("torch", "torchrun", "node"):
        return Adapted(spec, [], [])
    if spec.launcher == "node" and (spec.nodes == 1 or any(_has_own_layout(each.launcher) for each in lines)):
        return Adapted(spec, [], [])
    given, warnings = spec.model_dump(exclude_unset=True), list[str]()
    configs = [_config_of(line, read_config) for line in lines]
    layouts = [_layout(spec, line.launcher, each or {}, warnings) for line, each in zip(lines, configs, strict=True)]
    layout = max(layouts, key=lambda each: each.get("procs_per_node", 0))
    options, program = lines[0].launcher.options, lines[0].launcher.program
    variables = None if configs[0] is None else launch_lines.accelerate_variables(options, configs[0])
    if spec.launcher != "node" and variables is not None and _can_be_replaced(lines[0], spec):
        if (restarts := options.get("max-restarts", "")).isdecimal():
            layout["max_restarts"] = int(restarts)
        script, assigned = _without_launcher(lines[0])
        values = layout | given | {"env": spec.env | variables | assigned}
        notice = f"Phalanx starts the ranks in place of `{program}`; --launcher node keeps it"
    else:
        values = layout | given | {"launcher": "node"}
        notice = f"the command runs once on each node, and its `{program}` is told of the others"
        # Each edit moves what follows it, so the last comes first.
        for index in reversed(range(len(lines))):
            procs = spec.procs_per_node or layouts[index].get("procs_per_node")
            script = _for_all_nodes(_launch_lines(script)[index], configs[index], procs, warnings)
    command = script if shell_words in ([], IN_SHELL) else [*shell_words, script]
    return Adapted(build(values | {"command": command}, str), [notice], warnings)


def has_launch_line(command: list[str]) -> bool:
    return bool(_launch_lines(commands.as_script(command)[1]))


def _launch_lines(script: str) -> list[_Line]:
    text, found = os.fsencode(script), []
    for command in (node for node in shell.walk(shell.parse_as_typed(text)) if node.type == "command"):
        nodes = [each for each in command.named_children if each.type not in ("variable_assignment", "comment")]
        words = [_unquoted(node) for node in nodes]
        for start in range(len(words) if words and _WRAPPERS.fullmatch(words[0]) else min(1, len(words))):
            if (launcher := launch_lines.split(words[start:])) and launcher.script_at < len(launcher.words):
                found.append(_Line(text, command, nodes[start:], launcher))
                break
    return found


def _config_of(line: _Line, read_config: ReadConfig) -> Json | None:
    file = line.launcher.options.get("config-file")
    if line.launcher.program != ACCELERATE:
        return {}
    return None if file and re.search(rb"\bcd\s", line.script) else read_config(file)


def _unquoted(node: Node) -> str:
    try:
        return " ".join(shlex.split(shell.text_of(node)))
    except ValueError:  # Quotes within $(...), which is not known anyway.
        return shell.text_of(node)


def _has_own_layout(launcher: LauncherWords) -> bool:
    return bool(launcher.options.keys() & {_NODE_OPTIONS[launcher.program], "standalone"}) or _hides_options(launcher)


def _hides_options(launcher: LauncherWords) -> bool:
    """Whether a variable stands where the script should, as in `torchrun $ARGS train.py`."""
    script = launcher.words[launcher.script_at]
    return bool(_IS_NOT_KNOWN.search(script) and not script.endswith(".py"))


def _layout(spec: JobSpec, launcher: LauncherWords, config: Json, warnings: list[str]) -> Json:
    """Read the numbers of nodes and ranks that the line spells out. The job's own options win over them."""
    options = {key.replace("_", "-"): str(value) for key, value in config.items()} | launcher.options
    nodes = _number(options.get(_NODE_OPTIONS[launcher.program], "").rpartition(":")[2])
    if launcher.program == TORCHRUN:
        has_gpus = spec.gpus_per_node or spec.shape or _hides_options(launcher)
        procs = _number(options.get("nproc-per-node", "" if has_gpus else "1"))
    else:
        procs = _share_of_processes(spec, launcher, options, warnings)
    is_spelt_out = {"nodes": True, "procs_per_node": bool(options.keys() & {"nproc-per-node", "num-processes"})}
    layout = {key: value for key, value in {"nodes": nodes, "procs_per_node": procs}.items() if value is not None}
    for key, theirs in layout.items():
        if is_spelt_out[key] and key in spec.model_fields_set and theirs != (ours := getattr(spec, key)):
            flag = key.replace("_", "-")
            warnings.append(f"`{launcher.program}` asks for {theirs} where --{flag} is {ours}; the job gets {ours}")
    return layout


def _share_of_processes(
    spec: JobSpec, launcher: LauncherWords, options: dict[str, str], warnings: list[str]
) -> int | None:
    """Accelerate counts the ranks of all nodes. `options` are the line's, over its configuration file's."""
    total, nodes = _number(options.get("num-processes", "")), _number(options.get("num-machines", "")) or spec.nodes
    # A count on the line is not for the file's number of machines, if the job has its own.
    has_only_total = "num-processes" in launcher.options and "num-machines" not in launcher.options
    if has_only_total and "nodes" in spec.model_fields_set:
        nodes = spec.nodes
    if not total:
        return total
    share = max(1, total // nodes)
    if total % nodes:
        warnings.append(f"--num_processes {total} does not divide among {nodes} nodes, so each gets {share}")
    return share


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _can_be_replaced(line: _Line, spec: JobSpec) -> bool:
    """Whether the script does no more than prepare the shell and launch, so that every rank may run it."""
    launcher = line.launcher
    count = launcher.options.get("nproc-per-node") or launcher.options.get("num-processes") or ""
    is_count_known = spec.procs_per_node or not _IS_NOT_KNOWN.search(count) or "NPROC_PER_NODE" in count
    settings = (value for name, value in launcher.options.items() if re.match("mixed|dynamo|num-cpu", name))
    if not (launcher.is_replaceable and is_count_known) or _hides_options(launcher):
        return False
    # A rank's variables are ours to set, and all ranks of a node must get the same random value.
    is_for_one_shell = re.search(rf"\b({'|'.join(RESERVED)})=|\$\{{?RANDOM|\$\$", os.fsdecode(line.script))
    if is_for_one_shell or any(map(_IS_NOT_KNOWN.search, settings)):
        return False
    for node in shell.walk(shell.parse_as_typed(line.script)):
        is_other_command = node.type == "command" and node.byte_range != line.command.byte_range
        if is_other_command and not _ONLY_PREPARES_THE_SHELL.match(shell.text_of(node)):
            return False
        if node.type in ("file_redirect", "for_statement", "while_statement", "ERROR", "&"):
            return False
    return True


def _without_launcher(line: _Line) -> tuple[str, dict[str, str]]:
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
    if is_alone and not any(_IS_NOT_KNOWN.search(word) for word in words if not re.fullmatch(r"'[^']*'", word)):
        return " ".join(words), {name: value.strip("'") for name, value in _PLAIN_ASSIGNMENT.findall(before)}
    return line.replaced_by(words), {}


def _for_all_nodes(line: _Line, config: Json | None, procs: int | None, warnings: list[str]) -> str:
    """Put the job's layout in place of the launcher's own. `procs` is the number of ranks a node, if it is known."""
    launcher = line.launcher
    options, dropped = launcher.options, set(RENDEZVOUS[launcher.program])
    if _hides_options(launcher):
        warnings.append(
            f"the options of `{launcher.program}` are in a variable, so they stay as they are. To form one group, they "
            "must use $NNODES, $NODE_RANK, $MASTER_ADDR and $MASTER_PORT"
        )
        return os.fsdecode(line.script)
    # The variable follows a later `resume --procs-per-node`. Several lines may each have a number of their own.
    each = procs if procs and len(_launch_lines(os.fsdecode(line.script))) > 1 else "$NPROC_PER_NODE"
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
