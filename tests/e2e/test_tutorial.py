"""The tutorial and the README's demo, step by step, against the output that they show."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from harness import ROOT
from manual import blocks, commands, follow, missing_output

pytestmark = pytest.mark.slow


def output_of(user, line, code=0):
    done = user.phalanx(*shlex.split(line)[1:], code=code)
    return done.stdout + done.stderr


def output_with_a_kill(user, line):
    process = user.spawn(*shlex.split(line)[1:], stderr=subprocess.STDOUT)
    lines = []

    def read_until(text):
        while not lines or text not in lines[-1]:
            lines.append(process.stdout.readline())
            assert lines[-1], "".join(lines)

    read_until("epoch 1:")
    pid = next(int(each.split()[-1]) for each in lines if "rank 3 of 4" in each)
    assert json.loads(user.phalanx("status", "--json").stdout)["history"][-1]["pids"][3] == pid
    os.kill(pid, signal.SIGKILL)
    read_until("resuming after epoch")
    read_until(": loss")
    process.send_signal(signal.SIGINT)
    lines.append(process.communicate()[0])
    assert process.returncode == 130
    return "".join(lines)


def test_the_tutorial(user):
    (script,), (fix,) = blocks("tutorial", "python"), blocks("tutorial", "diff")
    plain, rehearse, why, resume, long_run, _, _, *without_a_cluster = commands("tutorial")
    user.write("train.py", script)
    printed = output_of(user, plain, code=1) + output_of(user, rehearse, code=1) + output_of(user, why)
    user.write("train.py", script.replace(*(line[1:] for line in fix.splitlines())))
    printed += output_of(user, resume) + output_with_a_kill(user, long_run) + follow(user, without_a_cluster)
    assert missing_output("tutorial", printed) == []
    assert "resuming after epoch 5" in printed
    assert (user.project / "results/model.pt").exists()


def test_the_demo(user):
    user.copy("digits.py", ROOT / "examples")
    make = subprocess.check_output(["make", "--dry-run", "demo"], cwd=ROOT, text=True)
    printed = output_of(user, make.partition("cd examples && ")[2].splitlines()[0])
    assert missing_output("README", printed) == []
    assert "resuming at step 250" in printed
