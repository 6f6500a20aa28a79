"""Batch scripts, for `import` and for `run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli import options
from phalanx.console import terminal
from phalanx.record.files import Json
from phalanx.record.words import counted


def import_script(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]", help="A batch script, as in train.sbatch.")],
    nodes: Annotated[str | None, typer.Option(metavar="N|MIN:MAX", help="For a script that does not say.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Print a batch script as a job file, with what could not be translated and what looks wrong."""
    from phalanx.compat.sbatch.notes import Severity
    from phalanx.compat.sbatch.translate import translate
    from phalanx.job import jobfile, spec

    values, notes = translate(Path(words[0]), words[1:], most := _most_nodes(nodes))
    if nodes and ":" in nodes and values["nodes"] == most:
        values["nodes"] = nodes
    spec.build(values, lambda key: f"{words[0]}: {key}")
    said = [note for severity in reversed(Severity) for note in notes.of(severity)]
    if as_json:
        listed = [{"line": note.line or None, "kind": note.severity.value, "text": note.text} for note in said]
        return terminal.print_json({"job": values, "notes": listed})
    sys.stdout.buffer.write(jobfile.dump(values).encode())  # A job file is UTF-8, whatever the locale.
    sys.stdout.flush()
    for note in said:
        terminal.notice(f"{note.severity.value}: {notes.where(note.line)}: {note.text}")
    return None


def translate_to_run(words: list[str], nodes: str | None, env: list[str] | None = None, on: str | None = None) -> Json:
    """Translate a script for `run`, which refuses it if a part would be lost. The last three are `run`'s options."""
    from phalanx.backends import targets
    from phalanx.compat.sbatch.notes import Severity
    from phalanx.compat.sbatch.translate import translate

    # This machine's folders say nothing of another's.
    is_remote = on and targets.find(on).place.is_remote
    unknown = dict.fromkeys(("HOME", "PWD", "HF_HOME") if is_remote else ())
    given = dict(each.partition("=")[::2] for each in env or [])
    values, notes = translate(Path(words[0]), words[1:], _most_nodes(nodes), unknown | given)
    for note in notes.of(Severity.UNTRANSLATED):
        raise notes.refusal(note.line, note.text)
    for note in notes.of(Severity.SUSPECT):
        terminal.warning(f"{notes.where(note.line)}: {note.text}")
    if left_out := len(notes.of(Severity.REPLACED)):
        terminal.notice(
            f"left out {counted(left_out, 'part')} of the script that Phalanx handles itself; "
            f"see `phalanx import {words[0]}`"
        )
    return values


def _most_nodes(flag: str | None) -> int | None:
    from phalanx.job.spec import checked_node_range

    return None if flag is None else checked_node_range(flag, "--nodes")[1]
