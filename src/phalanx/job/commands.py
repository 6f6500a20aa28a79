"""Turns the command that a user wrote into the arguments that a rank is started with."""

import difflib
import os
import re
import shlex
import shutil
from pathlib import Path

from phalanx.agent.node.command import IN_SHELL, is_python, parse_python, with_default_python
from phalanx.errors import PhalanxError

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\$`]|\\["\\])*\"""")
_SHELL_SYNTAX = re.compile(r"""[|&;<>()$`*?\[~{#\n"']|^\w+=""")
_SHELL_WORDS = {".", ":", "cd", "eval", "exec", "exit", "export", "set", "source", "time", "ulimit", "umask"}
_LAUNCHERS = re.compile(
    r"(?:^|[\s/;&|(])(torchrun|accelerate[ -]launch|-m (?:torch\.distributed|accelerate\.commands)\.\w+)(?=\s|$)"
    r"|(?:^|[;&|(\n])\s*(?:env\s+|\w+=\S*\s+)*\S*?\b(?:deepspeed|mpirun|mpiexec)(?=\s|$)"
)


def to_arguments(command: str | list[str]) -> list[str]:
    """Plain words run directly. Anything else runs in a bash that lets no failure pass, even in a pipe."""
    if isinstance(command, list):
        # A shell has taken the quotes off `-- X=1 python train.py`, and left the assignment to us.
        words = ["env", *command] if re.match(r"[A-Za-z_]\w*=", command[0]) else command
    else:
        line = command.replace("\\\n", "").strip()
        if _SHELL_SYNTAX.search(_QUOTED.sub("", line)) or line.endswith("\\") or line.split()[0] in _SHELL_WORDS:
            is_bare_script = re.match(r"[\w.-]+\.py\s", line)
            return [*IN_SHELL, strict(f"python {line}" if is_bare_script else command)]
        words = shlex.split(line)
    return ["python", *words] if words[0].endswith(".py") else words


def as_script(command: list[str]) -> tuple[list[str], str]:
    """Split a command into the words that start a shell, if any, and the shell text that it runs."""
    is_shell = os.path.basename(command[0]) in ("bash", "sh") and re.fullmatch(r"-\w*c", "".join(command[-2:-1]))
    return (command[:-1], command[-1]) if is_shell else ([], shlex.join(command))


def is_shell_line(word: str) -> bool:
    """Tell a whole line that was given as one word, in quotes, from a file whose name has spaces."""
    return bool(re.search(r"[\s;|&]", word.strip())) and not os.path.exists(word)


def strict(script: str) -> str:
    """Add `|| exit` to each `a && b`, because `bash -e` goes on when `a` fails. A test as `a` is left alone."""
    if "&&" not in script:
        return script
    from phalanx.job import shell

    text = script.encode(errors="surrogateescape")
    blocks = (node for node in shell.walk(shell.parse_as_typed(text)) if node.type in ("program", "do_group"))
    statements = [each for block in blocks for each in block.named_children if shell.is_chain(each)]
    for end in sorted((each.end_byte for each in statements if text[each.end_byte :].strip()), reverse=True):
        text = text[:end] + b" || exit" + text[end:]
    return text.decode(errors="surrogateescape")


def localize(command: list[str], source_dir: Path) -> list[str]:
    """Point the script at the run's copy, however its path was spelt."""
    index = _script_index(command)
    if index is None:
        return command
    path = Path(os.path.normpath(source_dir / command[index]))
    real = path.parent.resolve() / path.name
    inside = next((each.relative_to(source_dir) for each in (path, real) if each.is_relative_to(source_dir)), None)
    if inside is None:
        script = str(path)
    elif index == 0:
        script = f"./{inside}"
    else:
        script = str(inside)
    return [*command[:index], script, *command[index + 1 :]]


def script_of(command: list[str]) -> str | None:
    index = _script_index(command)
    return None if index is None else command[index]


def require_script(script: str, source_dir: Path) -> None:
    if not (source_dir / script).exists():
        raise PhalanxError(f"{script} does not exist in {source_dir}.{_suggestion(source_dir / script)}")


def require_program(command: list[str], source_dir: Path, env: dict[str, str]) -> None:
    program = with_default_python(command, env)[0]
    if "/" in program:
        if not shutil.which(source_dir / program):
            raise PhalanxError(f"{program} is not an executable file. Check its path, or run `chmod +x` on it.")
    elif not shutil.which(program, path=env.get("PATH")):
        here = f" To run the file of that name, write ./{program}." if (source_dir / program).is_file() else ""
        raise PhalanxError(f"{program} is not a program on your PATH.{here or _suggestion(source_dir / program)}")


def is_launcher(command: list[str]) -> bool:
    """Whether the command seems to start ranks of its own."""
    parsed = parse_python(command)
    return bool(
        _LAUNCHERS.search(" ".join(command[: len(parsed.interpreter) + 2]) if parsed else as_script(command)[1])
    )


def default_name(command: list[str]) -> str:
    parsed = parse_python(command)
    if parsed and parsed.is_module:
        return parsed.target
    shell, line = as_script(command)
    if shell and (script := re.search(r"([\w.-]+)\.py\b", line)):
        return script[1]
    return Path(script_of(command) or command[0]).stem or "job"


def _script_index(command: list[str]) -> int | None:
    if parsed := parse_python(command):
        return None if parsed.is_module else len(parsed.interpreter)
    if command[0] in ("bash", "sh") and len(command) > 1 and not command[1].startswith("-"):
        return 1
    return 0 if "/" in command[0] and not is_python(command) else None


def _suggestion(missing: Path) -> str:
    names = os.listdir(missing.parent) if missing.parent.is_dir() else []
    close = difflib.get_close_matches(missing.name, names, n=1)
    return f" Did you mean {close[0]}?" if close else " Run phalanx from the folder that holds your code."
