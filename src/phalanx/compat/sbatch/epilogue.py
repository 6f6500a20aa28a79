"""Reads what follows the training: its redirections and pipes, and the commands that become `on_success`."""

import re
from typing import NamedTuple

from tree_sitter import Node

from phalanx.compat.sbatch import body, statements
from phalanx.compat.sbatch.body import Body, Step
from phalanx.compat.sbatch.expansion import HEAD
from phalanx.compat.sbatch.notes import Notes
from phalanx.job import shell

_ENDS_PROCESSES = re.compile(r"(wait|kill|pkill|trap)\b.*")
_CLEANS_UP = re.compile(r"(exit|deactivate|(conda|mamba|micromamba) deactivate|module (purge|unload)|sleep|set)\b.*")
_CHECKS_OUTPUT = re.compile(r"(\[|\btest) +(! +)?-[efsd] |\b(grep|ls) ")
_CANNOT_FOLLOW = re.compile(r"(srun|sbatch|mpirun|scontrol requeue|(conda|mamba|micromamba) activate)\b")
_HIDDEN = "so under sbatch a failed training can end as COMPLETED; here it fails the run"


class Epilogue(NamedTuple):
    steps: list[Step]
    """They run once the training has succeeded. There are none if they would only print."""
    variables: set[str]
    functions: set[str]
    """These two are what they need of the script's earlier part."""


def translate(script: Body, is_one_task: bool, notes: Notes) -> Epilogue:
    training = script.training
    joined, logs = _read_rest_of_line(script, notes)
    chained = [Step(each) for each in joined if each.prev_sibling and each.prev_sibling.type == "&&"]
    handlers = [each for each in joined if not any(step.node == each for step in chained)]
    script = script._replace(after=[*chained, *script.after])
    for handler in (each for each in handlers if _does_work(each)):
        notes.untranslated(training.line, f"`{statements.first_line(handler)}` would not run after a failure")
    waits = [index for index, step in enumerate(script.after) if "wait" in statements.programs(step.node)]
    if training.in_background and not waits:
        notes.suspect(training.line, "nothing waits for this background command, so under sbatch it is killed at once")
    followers = [*handlers, *(step.node for step in script.after)]
    is_chain = len(script.after) == 1 and getattr(script.after[0].node.prev_sibling, "type", "") == "&&"
    stops_at_failure = script.sets("e", "errexit") or (is_chain and not handlers)
    keeps_code = stops_at_failure or any(re.search(r'\bexit +"?\$', shell.text_of(each)) for each in followers)
    if followers and not keeps_code and statements.programs(followers[-1])[:1] not in (["wait"], ["exit"]):
        notes.suspect(shell.line_of(followers[-1]), f"the script's exit code is this command's, {_HIDDEN}")
    if not (work := [step for step in script.after if _does_work(step.node)]):
        return Epilogue([], set(), set())
    if not stops_at_failure:
        text = "from here on it runs only if the training succeeds, and stops at a command that fails"
        notes.suspect(work[0].line, f"{text}; under sbatch, in any case")
    if training.in_background and (not waits or script.after.index(work[0]) <= waits[0]):
        notes.untranslated(work[0].line, "this runs beside the training. Start it before the training, with &")
    # Phalanx has waited for the ranks by then, and it ends what the set-up left running.
    kept = [
        step for step in script.after if not _only(step.node, _ENDS_PROCESSES) or not statements.programs(step.node)
    ]
    kept = [body.without_srun(step) if is_one_task or body.runs_one_task(step) else step for step in kept]
    for step in (each for each in kept if not statements.only_prints(each.node) or each in work):
        _check(step, logs, body.functions([*script.before, *script.after]), notes)
    defined = body.functions(script.before)
    nodes = [node for step in kept for node in body.with_called(step.node, defined)]
    variables = {name for node in nodes for name in shell.variables_in(shell.text_of(node))}
    return Epilogue(kept, variables, {name for name, node in defined.items() if node in nodes})


def _check(step: Step, logs: list[str], defined: dict[str, Node], notes: Notes) -> None:
    nodes, start = body.with_called(step.node, defined), f"`{statements.first_line(step.node)}`"
    commands = (command for node in nodes for command in statements.commands(node) if not statements.prints(command))
    if found := next(filter(None, map(_CANNOT_FOLLOW.match, commands)), None):
        notes.untranslated(
            step.line, f"{start} follows the training, where {found[0]} cannot run. Make it a second job"
        )
    elif step.text.startswith("-"):
        notes.untranslated(step.line, f"{start} is cut off from its command. End the line above with a backslash alone")
    elif step.in_background or shell.variables_in(step.text) & HEAD:
        notes.untranslated(step.line, f"{start} follows the training, and would not run as it is. Make it a second job")
    for log in (each for each in logs if each in step.text):
        notes.untranslated(step.line, f"{start} uses {log}, which is not written: `phalanx logs` has the output")


def _read_rest_of_line(script: Body, notes: Notes) -> tuple[list[Node], list[str]]:
    """Return the commands after `&&` or `||` on the training's line, and the files that its output would go to."""
    node, line = script.training.node, script.training.line
    joined: list[Node] = []
    logs = []
    while node.type != "command":
        node, *rest = [child for child in node.named_children if child.type != "comment"]
        for each in rest:
            text, is_piped = shell.text_of(each), each.parent is not None and each.parent.type == "pipeline"
            if each.type.endswith("redirect") and "<" in text.partition(" ")[0]:
                raise notes.refusal(line, "ranks have no standard input. Put that text in a file, and name the file")
            if len(each.children_by_field_name("destination")) > 1:
                raise notes.refusal(line, f"arguments follow the redirection in `{text}`. Put it last")
            is_tee = is_piped and statements.programs(each)[:1] == ["tee"]
            if each.type == "file_redirect":
                notes.replaced(line, f"`{text}`: `phalanx logs` has the output")
            elif is_tee and script.sets("", "pipefail"):
                notes.replaced(line, "the pipe to tee: `phalanx logs` has the output")
            elif is_tee:
                notes.suspect(line, f"the pipe to tee hides the exit code, {_HIDDEN}")
            elif is_piped:
                notes.untranslated(line, f"the pipe into `{text}` hides failure, and has no counterpart")
            else:
                joined.insert(0, each)
            if is_tee or (each.type == "file_redirect" and statements.writes_files(each)):
                logs.append(re.split(r"[\s>]", text)[-1].strip("\"'"))
    return joined, logs


def _does_work(node: Node) -> bool:
    text = shell.text_of(node)
    decides = _CHECKS_OUTPUT.search(text) and re.search(r"\bexit\b|^(\[|test |grep -q)", text)
    is_idle = _only(node, _ENDS_PROCESSES, _CLEANS_UP, or_prints=True) and not statements.writes_files(node)
    return bool(decides) or not (is_idle or node.type == "function_definition")


def _only(node: Node, *kinds: re.Pattern[str], or_prints: bool = False) -> bool:
    return all(
        any(kind.fullmatch(command) for kind in kinds) or (or_prints and statements.prints(command))
        for command in statements.commands(node)
    )
