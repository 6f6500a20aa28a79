"""Writes the tables of a job's options into docs/reference/commands.md, from their declarations.

python tests/reference.py
"""

import re
from pathlib import Path

from phalanx.job.declaration import declared
from phalanx.job.options import GROUPS

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
_TABLES = re.compile(r"(?<=<!-- Written by tests/reference.py -->\n).*(?=<!-- End -->)", re.DOTALL)


def current_page():
    tables = "".join(f"\n{_table(group)}" for group in GROUPS)
    return _TABLES.sub(lambda _: f"{tables}\n", PAGE.read_text())


def _table(group):
    rows = [f"| {group.__doc__} | Flag | |\n|---|---|---|\n"]
    for key, option in declared(group).items():
        flags = " ".join(filter(None, [", ".join(flag.lstrip(" /") for flag in option.flags), option.metavar]))
        cells = [f"`{key}`{'+' if option.adds else ''}", f"`{flags}`" if option.commands else "", option.help]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n")
    return "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page())
