"""Reads a script's commands in order, and finds the one that trains."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tree_sitter import Node

from phalanx.backends.slurm import sbatch_options
from phalanx.compat.sbatch import statements
from phalanx.compat.sbatch.expansion import Expander, is_literal
from phalanx.compat.sbatch.notes import Notes
from phalanx.job import shell

_TRAINS = re.compile(r"train|fit|tune", re.IGNORECASE)
_SERVES_TRAINING = re.compile(r"eval|test|plot|infer|predict|prep|download|convert|export|upload|^make", re.IGNORECASE)
_MANAGES_PACKAGES = re.compile(r"(conda|mamba|micromamba|pip3?|uv) (?!run)")
_HOUSEKEEPING = statements.HANDLES_FILES | {
    *("module", "ml", "cd", "set", "source", ".", "mail", "trap", "wait", "exit", "deactivate", "sleep", "kill"),
}


@dataclass(eq=False)
class Step:
    """One statement, with the words of its first command as far as they are known there."""

    node: Node
    in_background: bool = False
    words: list[str] = field(default_factory=list)
    changes: set[str] = field(default_factory=set)
    """The variables that it may change."""
    value: list[str] | None = None
    """What a plain assignment gives its one variable."""
    is_capture: bool = False
    """It is not in the script, but takes the value of an expansion in the step that follows."""

    @property
    def text(self) -> str:
        return shell.text_of(self.node)

    @property
    def line(self) -> int:
        return shell.line_of(self.node)

    @property
    def command(self) -> list[str]:
        return statements.without_prefixes(self.words)

    @property
    def program(self) -> str:
        return os.path.basename("".join(self.command[:1]))


class Body(NamedTuple):
    before: list[Step]
    training: Step
    after: list[Step]
    expander: Expander
    """It knows the variables as they are when the training starts."""

    def sets(self, letter: str, name: str) -> bool:
        """Whether `set` has turned a shell option on by the time of the training."""
        lines = " ".join(" ".join(step.words) for step in self.before if step.program == "set")
        short = f"[a-z]*{letter}[a-z]*\\b|" if letter else ""
        signs = re.findall(rf" ([-+])(?:{short}[a-z]*o {name})", lines)
        return signs[-1:] == ["-"]


def read(script: str, new_expander: Callable[[], Expander], notes: Notes) -> Body:
    root = shell.parse(script)
    if root.has_error:
        fault = next((node for node in shell.walk(root) if node.is_error or node.is_missing), root)
        text = "this could not be read as shell; look for an unclosed quote or block"
        raise notes.refusal(shell.line_of(fault), text)
    nodes = [node for each in _unchained(root).named_children for node in _in_sequence(each)]
    # Nothing runs after an exit or an exec, and people park old commands there.
    ends = (index for index, node in enumerate(nodes) if re.match(r"exit\b|exec [^\d<>&]", shell.text_of(node)))
    nodes = nodes[: next(ends, len(nodes)) + 1]
    steps = [each[-1] for each in _steps(nodes, new_expander())]
    index = _training_step(steps, notes)
    expander = new_expander()
    *before, training = (step for each in _steps(nodes[: index + 1], expander) for step in each)
    if any("redirect" in child.type for child in (statements.first_command(training.node) or root).children):
        raise notes.refusal(
            training.line, "ranks have no standard input, and their output is logged. Remove the redirection"
        )
    splitting = [step for step in before if "IFS" in step.changes]
    if splitting and splitting[-1].value is not None and any(each[0] in "$`" for each in shell.pieces(training.text)):
        raise notes.refusal(training.line, "with the script's own IFS, its words are not known. Quote its variables")
    return Body(before, training, steps[index + 1 :], expander)


def statement(text: str, line: int) -> Node:
    """Parse text that stands in for a part of this line."""
    return shell.parse("\n" * (line - 1) + text).named_children[0]


def captures(expander: Expander, line: int) -> list[Step]:
    """Make steps of the expansions that have been captured since the last call."""
    texts, expander.captures = expander.captures, []
    return [Step(statement(text, line), changes={text.partition("=")[0]}, value=[], is_capture=True) for text in texts]


def functions(steps: list[Step]) -> dict[str, Node]:
    definitions = (step.node for step in steps if step.node.type == "function_definition")
    return {shell.text_of(each.named_children[0]): each for each in definitions}


def with_called(node: Node, defined: dict[str, Node]) -> list[Node]:
    """List a statement and the functions that it calls, directly or not."""
    found = [node]
    for each in found:
        found += [body for name, body in defined.items() if name in statements.programs(each) and body not in found]
    return found


def may_train(step: Step) -> bool:
    return statements.runs_script(" ".join(step.command)) or statements.has_launcher(step.words)


def handles_files(step: Step) -> bool:
    """Whether it is an srun that only puts files or packages in place, as is done to stage them on each node."""
    words = _under_srun(step)[1]
    if len(words) == 3 and words[:2] in (["bash", "-c"], ["sh", "-c"]):
        return set(statements.programs(shell.parse(words[2]))) <= statements.HANDLES_FILES | {"echo"}
    return bool(words) and (words[0] in statements.HANDLES_FILES or words[0] in ("pip", "pip3"))


def runs_one_task(step: Step) -> bool:
    return _under_srun(step)[0].get("ntasks") == "1"


def without_srun(step: Step) -> Step:
    """Take srun off a statement, if its options only place its tasks."""
    options, words = _under_srun(step)
    start = re.match(r"srun(\s+(\\\n\s*)?-\S+(\s+[\"$\d]\S*)?)*(\s|\\\n)+", step.text)
    is_plain = all(re.fullmatch(r"nodes|ntasks.*|cpus.*|gpus.*|gres|label|unbuffered|exact", name) for name in options)
    if not (words and start and is_plain and step.text[start.end() :].startswith(words[0])):
        return step
    return replace(step, node=statement(step.text[start.end() :], step.line), words=words)


def _under_srun(step: Step) -> tuple[dict[str, str | None], list[str]]:
    """Split an srun into its options and its command. Both are empty for any other statement."""
    words = step.command[1:] if step.program == "srun" else []
    try:
        return dict(sbatch_options.leading(words, srun=True)), words
    except ValueError:
        return {}, []


def _in_sequence(node: Node) -> Iterator[Node]:
    """Split `a && b` into two statements, since set-up stops at a failure anyway. Split `export A=1 B=2` too."""
    text, parts = shell.text_of(node), node.named_children
    is_many = len(parts) > 1 and node.type in ("variable_assignments", "declaration_command")
    if node.type == "list" and shell.is_chain(node):
        for part in parts:
            yield from _in_sequence(part)
    elif is_many and not text.startswith(("export", "declare", "local", "readonly", "typeset")):
        yield from parts
    elif (
        is_many and re.match(r"export [^-]", text) and not shell.variables_in(text) & statements.changed_variables(node)
    ):
        yield from (statement(f"export {shell.text_of(part)}", shell.line_of(part)) for part in parts)
    elif node.type != "comment":
        yield node


def _unchained(root: Node) -> Node:
    """Rewrite `a && b > f` as `a ; b > f`, since the parser, unlike bash, redirects both. Lines keep their numbers."""
    text = root.text or b""
    for statement in reversed(root.named_children):
        start = statement.named_children[0] if statement.type == "pipeline" else statement
        if start.type == "redirected_statement" and shell.is_chain(start):
            link = start.named_children[0].children[1]
            text = text[: link.start_byte - root.start_byte] + b" ;" + text[link.end_byte - root.start_byte :]
    return shell.parse_as_typed(b"\n" * root.start_point[0] + text)


def _steps(nodes: list[Node], expander: Expander) -> Iterator[list[Step]]:
    """Yield each statement's step, after those that capture its expansions."""
    defined: dict[str, Node] = {}
    exports_all = False
    for node in nodes:
        step = Step(node, in_background=node.next_sibling is not None and node.next_sibling.type == "&")
        if node.type == "function_definition":
            defined |= functions([step])
        elif not _assign(step, expander):
            _run(step, expander, defined)
        if found := re.match(r"set .*([-+])([a-z]*a[a-z]*\b|o allexport)", step.text):
            exports_all = found[1] == "-"
        if exports_all:
            expander.exported |= step.changes
        for each in (each for each in shell.walk(node) if each.type == "variable_assignment"):
            value = shell.text_of(each).partition("=")[2]
            if statements.quotes_shell_syntax(value) or shell.variables_in(value) & expander.hold_syntax:
                expander.hold_syntax |= statements.changed_variables(each)
        yield [*captures(expander, step.line), step]


def _assign(step: Step, expander: Expander) -> bool:
    """Take in a plain assignment to one variable. Return False for any other statement."""
    found = re.fullmatch(r"(?:(export|readonly|declare(?: -[axr]+)*)\s+)?(\w+)(\+?)=(.*)", step.text, re.DOTALL)
    if not found or step.node.type not in ("variable_assignment", "declaration_command"):
        return False
    keyword, name, adds, value = found.groups()
    if len(words := shell.words_in(value)) > 1 or (keyword and any(map(shell.has_braces, words))):
        return False
    step.value = expander.assign(name, value.removesuffix("\\\n"), bool(adds))
    step.changes = statements.changed_variables(step.node)
    if keyword and "x" in keyword:
        expander.exported.add(name)
    return True


def _run(step: Step, expander: Expander, defined: dict[str, Node]) -> None:
    command = statements.first_command(step.node)
    step.words = expander.words(shell.text_of(command)) if command else []
    if step.words[:1] == ["eval"] and (inner := shell.parse(" ".join(step.words[1:])).named_children):
        is_one_command = [each.type for each in inner] == ["command"] and is_literal(step.words[1][:1])
        is_one_command = is_one_command and expander.can_read_again(" ".join(step.words))
        step.words = expander.words(shell.text_of(inner[0])) if is_one_command else step.words
    nodes = with_called(step.node, defined)
    step.changes = {name for node in nodes for name in statements.changed_variables(node)}
    for each in (each for node in nodes for each in shell.walk(node) if each.type == "declaration_command"):
        if re.match(r"export [^-]|declare -\w*x", shell.text_of(each)):
            expander.exported |= statements.changed_variables(each)
            expander.assigned |= statements.changed_variables(each)
    arguments = expander.known.get("@")
    if arguments is not None and (shift := re.fullmatch(r"shift( [0-9]{1,3})?", step.text)):
        count = int(shift[1] or 1)
        expander.known["@"] = arguments[count:] if count <= len(arguments) else arguments
    elif not re.fullmatch(r'export \w+|: "?\$\{\w+:?[=?][^\n]*', step.text):
        expander.forget(step.changes)
    if any(map(statements.runs_unseen_code, nodes)) and not may_train(step) and step.program != "srun":
        expander.forget_all()


def _training_step(steps: list[Step], notes: Notes) -> int:
    active = [step for step in steps if not statements.only_prints(step.node)]
    commands = [step for step in active if step.command and step.program not in _HOUSEKEEPING]
    commands = [step for step in commands if not _MANAGES_PACKAGES.match(" ".join(step.command))]
    sruns = [step for step in commands if step.program == "srun" and not handles_files(step)]
    launchers = [step for step in commands if statements.has_launcher(step.words)]
    scripts = [step for step in commands if may_train(step)]
    found = sruns or launchers or scripts or commands[-1:]
    likely = [step for step in commands if not _SERVES_TRAINING.search(_script_name(step))]
    named = [step for step in likely if _TRAINS.search(_script_name(step)) and (step in found or step in scripts)]
    for step in active:
        asked = statements.commands_for_values(step.node)
        inner = list(statements.commands(step.node))[1 if step.words else 0 :]
        for each in (each for each in inner if each not in asked and not statements.prints(each)):
            could_train = statements.runs_script(each) and not (sruns or launchers or named)
            if could_train or each.startswith("srun ") or statements.has_launcher(each.split()):
                text = "a run has one training command, and this one is in a loop, a condition, a function or a pipe"
                raise notes.refusal(step.line, f"{text}. Put it on a line of its own")
    if not found:
        raise notes.mistake(0, "it has no command that could be the training")
    if likely_found := [step for step in found if step in likely]:
        found = [step for step in likely_found if step in named] or likely_found
    else:
        found = named or found
    if len(found) > 1:
        text = f"a run has one training command, and it could be this or line {found[0].line}"
        advice = "Use --setup for what prepares" if sruns else "Put srun before the one that trains"
        raise notes.refusal(found[1].line, f"{text}. {advice}, or make two runs")
    return steps.index(found[0])


def _script_name(step: Step) -> str:
    found = re.search(r"[^\s/]+\.(py|sh)\b|(?<=-m )(?!torch\.)\S+", " ".join(step.command))
    return found[0] if found else ""
