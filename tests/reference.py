"""Writes the reference of the commands and of a job's options, from their declarations.

python tests/reference.py
"""

import re
from pathlib import Path

import typer

from phalanx.cli.main import create_app
from phalanx.job.declaration import declared
from phalanx.job.options import GROUPS, OPTIONS

FOLDER = Path(__file__).parents[1] / "docs/reference"
_GENERATED = re.compile(r"(?<=<!-- Written by tests/reference.py -->\n).*(?=<!-- End -->)", re.DOTALL)


def current_pages():
    generated = {
        FOLDER / "options.md": [_options(group) for group in GROUPS],
        FOLDER / "commands.md": list(_commands("phalanx", typer.main.get_command(create_app()))),
    }
    return {page: _filled(page, sections) for page, sections in generated.items()}


def _filled(page, sections):
    return _GENERATED.sub(lambda _: "\n" + "\n".join(sections) + "\n", page.read_text())


def _options(group):
    rows = []
    for key, option in declared(group).items():
        flags = _flags([flag.lstrip(" /") for flag in option.flags], option.metavar)
        rows.append([f"`{key}`{'+' if option.adds else ''}", flags if option.commands else "", option.help])
    return f"## {group.__doc__}\n\n{_table(['Key', 'Flag', 'Meaning'], rows)}"


def _commands(name, command):
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            yield from _commands(f"{name} {word}", inner)
        return
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = [each for each in command.params if each not in arguments and not each.hidden]
    of_job = [each for each in flags if each.name in OPTIONS and each.help == OPTIONS[each.name].help]
    rows = [[f"`{each.metavar or each.name.upper()}`", each.help or ""] for each in arguments]
    rows += [[_flags(each.opts, each.metavar), each.help] for each in flags if each not in of_job]
    if of_job:
        shown = ", ".join(f"`{each.opts[0]}`" for each in of_job)
        rows.append(["[A job's options](options.md)", "All of them." if name == "phalanx run" else shown])
    summary = command.help.partition("\b")[0].strip()
    yield f"## {name}\n\n{summary}\n\n{_table(['Argument or option', 'Meaning'], rows)}"


def _flags(flags, metavar):
    return f"`{', '.join(flags)}{f' {metavar}' if metavar else ''}`"


def _table(headings, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [headings, ["---"] * len(headings), *rows]]
    return "".join(f"| {line} |\n" for line in lines)


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text)
