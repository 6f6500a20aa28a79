"""A script's commands: which one trains, what comes after it, and what each before it does."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from phalanx.job.sbatch import shell
from phalanx.job.sbatch.launch_line import LAUNCHER, command_words
from phalanx.job.sbatch.notes import Notes

_ONLY_PRINTS = frozenset(
    {"echo", "printf", "date", "hostname", "pwd", "env", "printenv", "which", "nvidia-smi", "whoami", "uname", "ls"}
    | {"free", "df", "true", ":", "lscpu", "head", "tail", "grep", "sort", "wc", "seff", "sacct", "squeue", "type"}
)
_ASKS = re.compile(
    r"scontrol show .*|module (list|avail).*|ml|\S+ (--version|-V)|pip3? (list|freeze|show.*)"
    r"|git (log|status|rev-parse).*"
    r"|srun( -\S+( \S*[\d$]\S*)?)* (hostname|nvidia-smi|echo)\b.*|(conda|mamba|micromamba) (list|info|env list).*"
)
_WINDS_UP = re.compile(
    r"(wait|exit|deactivate|(conda|mamba|micromamba) deactivate|module (purge|unload)|sleep)\b.*|\w+=\$[?!]"
)
_HIDDEN = "so under sbatch a failed training can end as COMPLETED; here it fails the run"


class Step(NamedTuple):
    """One statement, with the words of its first command as far as they are known there."""

    node: Node
    words: list[str]
    values: dict[str, list[str]]
    """What it assigns."""


class Body(NamedTuple):
    before: list[Step]
    words: list[str]
    line: int


def read(script: str, expander: shell.Expander, notes: Notes) -> Body:
    root = shell.parse(script)
    if root.has_error:
        fault = next((node for node in shell.walk(root) if node.is_error or node.is_missing), root)
        raise notes.refusal(
            shell.line_of(fault), "this could not be read as shell; look for an unclosed quote or block"
        )
    steps = [_step(node, expander) for statement in root.named_children for node in _in_sequence(statement)]
    index = _training_step(steps, notes)
    _check_after(steps[index], steps[index + 1 :], notes)
    return Body(steps[:index], steps[index].words, shell.line_of(steps[index].node))


def only_prints(node: Node) -> bool:
    """Whether leaving it out changes nothing but the log."""
    nodes = list(shell.walk(node))
    lines = [" ".join(shell.text_of(each).split()) for each in nodes if each.type == "command"]
    writes = any(
        each.type in ("variable_assignment", "function_definition", "declaration_command", "unset_command")
        or (each.type == "file_redirect" and not re.fullmatch(r"\d?>&\d|[\d&]?>\s*/dev/null", shell.text_of(each)))
        for each in nodes
    )
    return not writes and all(line.split()[0] in _ONLY_PRINTS or _ASKS.fullmatch(line) for line in lines)


def programs(node: Node) -> list[str]:
    return [os.path.basename(shell.text_of(each)) for each in shell.walk(node) if each.type == "command_name"]


def runs_unseen_code(node: Node) -> bool:
    """Which may read or set any variable. What only activates an environment does not count."""
    activates = re.search(r"activate|bashrc|conda|mamba|profile|init", shell.text_of(node))
    return bool({"source", ".", "eval"} & set(programs(node))) and not activates


def _in_sequence(node: Node) -> Iterator[Node]:
    """`a && b` as two statements, since set-up stops at a failure anyway."""
    if node.type == "list" and node.children[1].type == "&&" and node.children[0].type != "test_command":
        first = _first_command(node)
        if first is None or programs(first)[:1] not in (["test"], ["["], ["grep"], ["command"], ["type"]):
            for part in node.named_children:
                yield from _in_sequence(part)
            return
    if node.type != "comment":
        yield node


def _first_command(node: Node) -> Node | None:
    while node.type in ("list", "pipeline", "redirected_statement"):
        node = node.named_children[0]
    return node if node.type == "command" else None


def _step(node: Node, expander: shell.Expander) -> Step:
    command = _first_command(node)
    words = command_words(expander, command) if command else []
    if words[:1] == ["eval"] and (inner := shell.parse(" ".join(words[1:])).named_children):
        is_one_command = [each.type for each in inner] == ["command"] and shell.is_literal(words[1][:1])
        words = command_words(expander, inner[0]) if is_one_command else words
    values = {}
    if node.type in ("variable_assignment", "variable_assignments", "declaration_command"):
        for each in [node] if node.type == "variable_assignment" else node.named_children:
            if each.type == "variable_assignment":
                values[shell.text_of(each.children[0])] = expander.assign(each)
        return Step(node, [], values)
    text = shell.text_of(node)
    changed = set(re.findall(r"(\w+)(?:\[[^]]*\])?\+?=", text)) if node.type != "command" else set()
    for names in re.findall(r"\b(?:for|read|unset|mapfile|readarray|let)\b([^;\n<]*)", text):
        changed.update(re.findall(r"\w+", names))
    if runs_unseen_code(node):
        changed.update(name for name in expander.known if name.isidentifier())
    for variable in changed:
        expander.forget(variable)
    return Step(node, words, {})


def _program(step: Step) -> str:
    words = (word for word in step.words if word not in ("time", "exec", "env") and not re.match(r"\w+=", word))
    return os.path.basename(next(words, ""))


def _training_step(steps: list[Step], notes: Notes) -> int:
    active = [index for index, step in enumerate(steps) if not only_prints(step.node)]
    for step in (steps[index] for index in active):
        nested = programs(step.node)[1 if step.words else 0 :]
        if not step.values and ({"srun", "torchrun"} & set(nested)):
            text = "a run has one training command, and this one is in a loop, a condition, a function or a pipe"
            raise notes.refusal(shell.line_of(step.node), f"{text}. Put it on a line of its own")
    sruns = [index for index in active if _program(steps[index]) == "srun"]
    if len(sruns) > 1:
        first, second = (shell.line_of(steps[index].node) for index in sruns[:2])
        text = f"a run has one training command, and this is a second srun after line {first}"
        raise notes.refusal(second, f"{text}. Use --setup for what prepares, or two runs")
    launchers = [index for index in active if LAUNCHER.search(" ".join(steps[index].words))]
    pythons = [index for index in active if re.match("python|mpi", _program(steps[index]))]
    others = [
        index
        for index in active
        if steps[index].words
        and not re.fullmatch(_WINDS_UP.pattern + r"|(module|cd|set|source|\.) .*", " ".join(steps[index].words))
    ]
    if not (found := sruns or launchers or pythons or others):
        raise notes.mistake(0, "it has no command that could be the training")
    return found[-1]


def _check_after(training: Step, after: list[Step], notes: Notes) -> None:
    node, line = training.node, shell.line_of(training.node)
    in_background = bool(node.next_sibling and node.next_sibling.type == "&")
    followers = [step.node for step in after]
    while node.type != "command":
        node, *rest = [child for child in node.named_children if child.type != "comment"]
        for each in rest:
            text = shell.text_of(each)
            if each.type.endswith("redirect") and "<" in text.partition(" ")[0]:
                raise notes.refusal(line, "ranks have no standard input. Put that text in a file, and name the file")
            if each.type == "file_redirect":
                notes.replaced(line, f"`{text}`: `phalanx logs` has the output")
            elif each.parent and each.parent.type == "pipeline" and programs(each) == ["tee"]:
                has_pipefail = "pipefail" in shell.text_of(_root(each))
                say = notes.replaced if has_pipefail else notes.suspect
                say(
                    line,
                    "the pipe to tee: `phalanx logs` has the output"
                    if has_pipefail
                    else f"the pipe to tee hides the exit code, {_HIDDEN}",
                )
            elif each.parent and each.parent.type == "pipeline":
                notes.untranslated(line, f"the pipe into `{text}` hides failure, and has no counterpart")
            else:
                followers.insert(0, each)
    if in_background and not any(programs(each)[:1] == ["wait"] for each in followers):
        notes.suspect(line, "nothing waits for this background command, so under sbatch it is killed at once")
    for each in followers:
        if not (only_prints(each) or _only_winds_up(each)):
            text = shell.text_of(each).partition("\n")[0]
            notes.untranslated(
                shell.line_of(each), f"`{text}` follows the training, and would not run. Make it a second job"
            )
    keeps_code = re.search(r"^\s*set -\w*e|\bexit +\"?\$", shell.text_of(_root(node)), re.MULTILINE)
    if followers and not keeps_code and programs(followers[-1])[:1] not in (["wait"], ["exit"]):
        notes.suspect(shell.line_of(followers[-1]), f"the script's exit code is this command's, {_HIDDEN}")


def _only_winds_up(node: Node) -> bool:
    parts = [each for each in shell.walk(node) if each.type in ("command", "variable_assignment")]
    has_file = any(each.type == "file_redirect" and "&" not in shell.text_of(each) for each in shell.walk(node))
    return not has_file and all(
        each.type == "variable_assignment" or only_prints(each) or _WINDS_UP.fullmatch(shell.text_of(each))
        for each in parts
    )


def _root(node: Node) -> Node:
    while node.parent:
        node = node.parent
    return node
