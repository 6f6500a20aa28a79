"""What comes before the training: lifted into the job's keys where that is safe, and otherwise kept as its set-up."""

import os
import re
from dataclasses import dataclass, field

from phalanx.agent.environment import PER_RANK, RESERVED
from phalanx.job.sbatch import body, shell
from phalanx.job.sbatch.body import Step
from phalanx.job.sbatch.launch_line import LAUNCHER, as_environment
from phalanx.job.sbatch.notes import Notes

_DIFFERS_BY_NODE = re.compile(r"(\$\(|`)\s*(date|mktemp|uuidgen|shuf)\b|\$\{?(RANDOM|\$)")
_TO_SUBMIT_DIR = re.compile(r'cd "?\$\{?SLURM_SUBMIT_DIR(:-[^}]*)?\}?"?/?( *\|\|.*)?')
_SEARCH = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "MODULEPATH"}
_FOLDER = "PHALANX_START_IN"


@dataclass
class Preamble:
    modules: list[str] = field(default_factory=list)
    environment: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    in_each_rank: list[str] = field(default_factory=list)
    """Commands whose effect is no variable, and so does not outlast the set-up's shell."""
    lines: dict[str, int] = field(default_factory=dict)
    """Where each of `env` was set."""


def is_plain(steps: list[Step]) -> bool:
    """Whether nothing in it could change where an environment is found."""
    texts = (shell.text_of(step.node) for step in steps if step.words[:2] != ["module", "load"])
    return not any(re.search(r"conda|mamba|\bPATH=|\bsource\b|bashrc|\bmodule\b", text, re.I) for text in texts)


def translate(
    steps: list[Step], command: str, command_line: int, start_in: str | None, expander: shell.Expander, notes: Notes
) -> Preamble:
    result = Preamble(setup=[f"cd {expander.source([start_in])}"] if start_in else [])
    changes_folder, may_lift = bool(start_in), not start_in
    _check_sameness(command, command_line, notes)
    if re.search(r"\$\{\w+\[", command):
        notes.untranslated(command_line, "this uses an array that is not known before it runs")
    for step in _needed(steps, shell.variables_in(command), notes):
        text, line = shell.text_of(step.node), shell.line_of(step.node)
        if may_lift and _lift(step, result, expander):
            continue
        _check_sameness(text, line, notes)
        programs = set(body.programs(step.node))
        if programs == {"ulimit"} or programs == {"umask"}:
            result.in_each_rank.append(f"{text} || true")
            continue
        if programs & {"srun", "sbatch", "shift", "getopts"} or re.search(r"\bexit( 0)?\s*($|[;}\n])", text):
            notes.untranslated(line, f"`{text.partition(chr(10))[0]}` cannot run as set-up, once on every node")
        if re.search(r"\$\{?[\d@*]", text) and step.node.type != "function_definition" and "awk" not in text:
            text = f"set -- {expander.source(expander.known['@'])}\n{text}"
        if used := shell.variables_in(text) & PER_RANK:
            notes.untranslated(line, f"{min(used)} is not known yet during set-up")
        if programs & {"cd", "pushd"}:
            changes_folder = True
            notes.suspect(line, "the ranks start where this leads; code outside the current folder is not frozen")
        if "rm" in programs:
            notes.suspect(line, "set-up runs on every node and again after a requeue, and so does this rm")
        if "scontrol" in programs:
            notes.suspect(line, "scontrol is kept in the set-up, which so works only on Slurm")
        if any(program.startswith("python") for program in programs) and not step.values:
            notes.suspect(line, "this is kept in the set-up, which runs on every node and again after a requeue")
        in_background = step.node.next_sibling is not None and step.node.next_sibling.type == "&"
        result.setup.append(text + " &" * in_background)
        may_lift = may_lift and programs == {"mkdir"} and "$" not in text
    if changes_folder:
        result.setup.append(f"export {_FOLDER}=$PWD")
        result.in_each_rank.append(f'cd "${_FOLDER}"')
    if result.setup and shell.variables_in(command) - RESERVED:
        result.setup.insert(0, "set -a")
    return result


def _check_sameness(text: str, line: int, notes: Notes) -> None:
    if found := _DIFFERS_BY_NODE.search(text):
        what = found[2] or f"${found[3]}"
        notes.untranslated(line, f"{what} would give each node and each restart its own value. Use $PHALANX_RUN_ID")


def _needed(steps: list[Step], used: set[str], notes: Notes) -> list[Step]:
    """From the end backwards, so that what fed only a dropped rendezvous is dropped with it."""
    kept = []
    called: set[str] = set()
    is_unseen = False
    exports_all = any(re.fullmatch(r"set -\w*a\w*|set -o allexport", " ".join(step.words)) for step in steps)
    for step in reversed(steps):
        node, text, line = step.node, shell.text_of(step.node), shell.line_of(step.node)
        names = {name.partition("[")[0] for name in step.values}
        exports = text.startswith(("export", "declare -x")) or exports_all
        exported_later = {shell.text_of(each) for each in node.named_children if each.type == "variable_name"}
        if node.type == "function_definition":
            is_needed = shell.text_of(node.named_children[0]) in called
        elif (names or exported_later) and (names or exported_later) <= RESERVED:
            is_needed = False
            notes.replaced(line, f"{', '.join(sorted(names or exported_later))}: Phalanx sets that for each rank")
        elif names:
            is_rendezvous = {"srun", "scontrol"} & set(body.programs(node)) or LAUNCHER.search(text.replace('"', " "))
            # A search path is exported already, and a sourced file may read anything.
            is_read = names & (used | _SEARCH) or is_unseen
            is_needed = bool(names & used) or (not is_rendezvous and bool(exports or is_read))
        elif step.words[:1] == ["trap"]:
            is_needed = False
            notes.replaced(line, "trap: Phalanx passes signals to the ranks, and requeues")
        else:
            is_needed = not (
                body.only_prints(node) or _TO_SUBMIT_DIR.fullmatch(text) or re.match(r"set [-+][a-z]", text)
            )
        if is_needed:
            kept.append(step)
            used = used | shell.variables_in(text) | (exported_later if node.type == "declaration_command" else set())
            called.update(body.programs(node))
            is_unseen |= body.runs_unseen_code(node)
    return kept[::-1]


def _lift(step: Step, result: Preamble, expander: shell.Expander) -> bool:
    """Keys take effect in the order: variables, modules, environment."""
    words = step.words if step.node.type == "command" else []
    if step.values and shell.text_of(step.node).startswith("export"):
        values = {name: value for name, value in step.values.items() if name not in RESERVED}
        is_plain_text = all(len(value) == 1 and shell.is_literal(value[0]) for value in values.values())
        if not is_plain_text or len(step.values) != len(step.node.named_children) or values.keys() & _SEARCH:
            return False
        result.env |= {name: value[0] for name, value in values.items()}
        result.lines |= dict.fromkeys(values, shell.line_of(step.node))
        return True
    if result.environment:
        return False
    modules = words[2:] if words[:2] in (["module", "load"], ["module", "add"], ["ml", "load"]) else []
    if modules and all(shell.is_literal(name) and not name.startswith("-") for name in modules):
        result.modules += modules
        return True
    name = None
    if len(words) == 3 and words[0] in ("conda", "mamba", "micromamba", "source") and words[1] == "activate":
        name = words[2]
    elif len(words) == 2 and words[0] in ("source", ".") and words[1].endswith("/bin/activate"):
        prefix = words[1].removesuffix("/bin/activate")
        is_installation = re.search(r"conda\d?$|forge\d?$", prefix)
        name = None if is_installation else prefix if "/" in prefix else os.path.join(".", prefix)
    result.environment = as_environment(expander, name) if name else None
    return result.environment is not None
