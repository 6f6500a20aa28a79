"""Tells from a statement's text what kind of thing it does."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile

from tree_sitter import Node

from phalanx.job import launch_lines, shell

_ONLY_PRINTS = frozenset(
    {"echo", "printf", "date", "hostname", "pwd", "printenv", "which", "nvidia-smi", "whoami", "uname", "ls", "clear"}
    | {"free", "df", "true", ":", "lscpu", "head", "tail", "grep", "sort", "wc", "seff", "sacct", "squeue", "type"}
    | {"cat", "du", "id", "nproc", "sinfo", "rocm-smi", "test", "cut", "tr", "uptime", "expr", "basename", "dirname"}
)
_ASKS = re.compile(
    r"scontrol show .*|(module|ml)( -t)? (list|avail|show|spider).*|ml|env|\S+ (--version|-V)"
    r"|pip3? (list|freeze|show.*)|git (log|status|rev-parse).*|ulimit -\w+"
    r"|srun( -\S+( \S*[\d$]\S*)?)* (hostname|nvidia-smi|echo)\b.*|(conda|mamba|micromamba) (list|info|env list).*"
)
_RUNS_SCRIPT = re.compile(r"(\S*/)?(python[\d.]* (?!(-\w+ )*(-c|-m (pip|venv)) )|mpi\w+ |(ba)?sh [^-]|\S+\.(sh|py) )")
_LAUNCHER = re.compile(
    r"(^|[\s/;&])(torchrun|accelerate[ -]launch|torch\.distributed\.(run|launch)|accelerate\.commands\.launch)(\s|$)"
)
_ASSIGNS = ("variable_assignment", "declaration_command", "unset_command")
_CHANGES = re.compile(r"\$\{(\w+):?[=?]|\bprintf -v (\w+)")
_CHANGES_ANY_NAME = re.compile(r"\(\(.*(\+\+|--|[^=!<>]=[^=]).*\)\)")
HANDLES_FILES = frozenset({"cp", "mv", "rm", "rsync", "scp", "tar", "zip", "unzip", "mkdir", "ln", "chmod", "touch"})


def commands(node: Node) -> Iterator[str]:
    """Yield the text of each command within, from its program on."""
    for each in shell.walk(node):
        if each.type == "command" and (name := each.child_by_field_name("name")):
            text = (each.text or b"")[name.start_byte - each.start_byte :].decode(errors="surrogateescape")
            yield " ".join(text.replace("\\\n", "").split())


def commands_for_values(node: Node) -> set[str]:
    """Find the commands whose output is assigned."""
    return {command for each in shell.walk(node) if each.type == "variable_assignment" for command in commands(each)}


def programs(node: Node) -> list[str]:
    return [os.path.basename(shell.text_of(each)) for each in shell.walk(node) if each.type == "command_name"]


def first_command(node: Node) -> Node | None:
    while node.type in ("list", "pipeline", "redirected_statement"):
        node = node.named_children[0]
    return node if node.type == "command" else None


def first_line(node: Node) -> str:
    return shell.text_of(node).partition("\n")[0]


def without_prefixes(words: Sequence[str]) -> list[str]:
    """Give a command's words from its program on, without the keywords and assignments before that."""
    return list(dropwhile(lambda word: re.match(r"(time|exec|env|nohup)$|\w+=", word), words))


def changed_variables(node: Node) -> set[str]:
    """Find every variable that it may change by its own text, and perhaps more."""
    names = set()
    for each in shell.walk(node):
        text = shell.text_of(each)
        if each.type == "variable_name" and (holder := each.parent):
            holder = holder.parent if holder.type == "subscript" and holder.parent else holder
            is_prefix = holder.parent is not None and holder.parent.type == "command"
            if holder.type in (*_ASSIGNS, "for_statement") and not is_prefix:
                names.add(text)
        elif each.type == "command" and re.match(r"(\w+=\S* )*(read|mapfile|readarray|let|getopts)\b", text):
            names.update(re.findall(r"(?<![-$\w])[A-Za-z_]\w*(?!=\S* read)", text), ["OPTARG", "OPTIND"])
    text = shell.text_of(node)
    names.update("".join(found) for found in _CHANGES.findall(text))
    for found in _CHANGES_ANY_NAME.finditer(text):
        names.update(re.findall(r"[A-Za-z_]\w*", found[0]))
    for command in commands(node):
        if re.match(r"shift\b|set (--|[^-+])", command):
            names.add("@")
        elif re.match(r"(cd|pushd|popd)\b", command):
            names.add("PWD")
    return names


def quotes_shell_syntax(value: str) -> bool:
    """Whether an assigned value has quotes or operators as plain text."""
    plain = []
    for piece in shell.pieces(value[1:-1] if value.startswith("(") else value):
        if piece.startswith("'"):
            plain.append(piece[1:-1])
        else:
            inner = shell.pieces(piece[1:-1], in_quotes=True) if piece.startswith('"') else [piece]
            plain += [each for each in inner if each[0] not in "$`"]
    return bool(re.search(r"""["'$`;|&<>{]""", "".join(plain)))


def writes_files(node: Node) -> bool:
    redirects = (shell.text_of(each) for each in shell.walk(node) if each.type == "file_redirect")
    return any(not re.fullmatch(r"\d?>&\d|[\d&]?>\s*/dev/(null|stderr)|<.*", text) for text in redirects)


def prints(command: str) -> bool:
    return command.partition(" ")[0] in _ONLY_PRINTS or bool(_ASKS.fullmatch(command))


def only_prints(node: Node) -> bool:
    """Whether leaving it out changes nothing but the log."""
    defines = any(each.type in (*_ASSIGNS, "function_definition") for each in shell.walk(node))
    return not (defines or writes_files(node) or changed_variables(node)) and all(map(prints, commands(node)))


def only_assigns(node: Node) -> bool:
    """Whether it can be left out when nothing reads the variables that it sets."""
    asked = commands_for_values(node)
    acts = any(runs_script(command) or command.startswith("sbatch ") for command in asked)
    is_plain = not (acts or writes_files(node) or node.type == "function_definition" or ":?" in shell.text_of(node))
    return is_plain and all(command in asked or prints(command) for command in commands(node))


def runs_unseen_code(node: Node) -> bool:
    """Whether it sources code that may read or set any variable. Activating an environment does not count."""
    sourced = (command for command in commands(node) if re.match(r"(source|\.|eval) ", command))
    known = r"\bactivate\b(?!\.sh|[-_])|bashrc|\b(conda|mamba)\.sh|conda_setup|shell.* hook|profile|/init/"
    return any(not re.search(known, command) for command in sourced)


def runs_script(command: str) -> bool:
    return bool(_RUNS_SCRIPT.match(command + " "))


def has_launcher(words: Sequence[str]) -> bool:
    """Whether the command starts ranks of its own, perhaps within a wrapper. What follows a script is its own."""
    words = without_prefixes(words)
    if not words or {"install", "show", "add"} & set(words[:4]):
        return False
    script_at = next((index for index, word in enumerate(words) if re.fullmatch(r"\S+\.py", word)), len(words))
    start = " ".join(words[:script_at])
    is_deepspeed = re.search(r"(?<![\w=-])deepspeed( |$)", re.sub(r"--?[\w-]+ deepspeed", "", start))
    return bool(launch_lines.split(words) or _LAUNCHER.search(start) or is_deepspeed)
