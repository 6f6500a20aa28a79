"""Lengths of time and command lines, as people write them."""

import subprocess

import pytest

from phalanx.job.commands import default_name, to_arguments
from phalanx.job.units import to_seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("3d", 259200), ("1.5 hours", 5400), ("0:30:00", 1800), ("1-4", 100800)],
)
def test_lengths_of_time(text, seconds):
    assert to_seconds(text, bare_is_seconds=False) == seconds


@pytest.mark.parametrize("line", ["A=1 python t.py", "python t.py $RANK", "cd sub && python t.py", "python t.py > o"])
def test_a_command_with_shell_syntax_runs_in_bash(line):
    assert to_arguments(line) == ["bash", "-e", "-o", "pipefail", "-c", line]


def test_a_command_that_only_quotes_runs_directly():
    assert to_arguments("""python t.py \\\n --tag 'a $b' "c d" """) == ["python", "t.py", "--tag", "a $b", "c d"]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("false && true\necho done", 1),
        ("for i in 1 2; do (exit 3) && true >/dev/null; done; echo", 3),
        ("[ -e none ] && rm none\ngrep -q x /dev/null && false\ntrue && true # fine\necho 'a && b'", 0),
    ],
)
def test_a_later_command_hides_no_failure_of_a_chain(script, code):
    assert subprocess.run(to_arguments(script)).returncode == code


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("train.py --lr 1", "train"),
        ("python -m pkg.train", "pkg.train"),
        ("cd src && torchrun --nnodes=$N /mnt/fit.py config/small.py", "fit"),
        ("make | tee log", "bash"),
    ],
)
def test_a_run_is_named_after_its_script_also_in_a_shell_line(line, name):
    assert default_name(to_arguments(line)) == name
