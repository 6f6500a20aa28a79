"""Driving the real command line, as a user does."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from phalanx.record.folder import RunFolder

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests/jobs"
PHALANX = [sys.executable, "-m", "phalanx"]
TWO_BY_TWO = ("--nodes", "2", "--procs-per-node", "2")


def until(condition, what, timeout=120, pause=0.02):
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.cache
def why_not_privileged():
    if os.geteuid() != 0:
        return "needs root, for namespaces and mounts"
    if not shutil.which("ip"):
        return "needs the ip command (iproute2)"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "this container may not create namespaces"
    return None


class User:
    cannot = ()
    """What the backend declares that it lacks."""

    def __init__(self, folder):
        self.folder = folder
        self.project = folder / "my project"
        self.home = folder / "phalanx home"
        self.project.mkdir(parents=True)
        self.run_root = self.home / "runs"
        """Where the nodes keep runs."""
        self.storage = self.home / "storage"
        self.on = []
        """The options that choose this user's target."""
        self.enter = []
        """A prefix that moves the user's commands to another host or network."""
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("PHALANX_", "PYTEST_"))},
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PHALANX_HOME": str(self.home),
            "CUDA_VISIBLE_DEVICES": "",
            "STARTED_BY_TEST": str(folder),
        }

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    def copy(self, name, folder=JOBS):
        shutil.copy(folder / name, self.project)
        return name

    def phalanx(self, *args, code=0, **options):
        """Run a command to its end. `code` is the exit code it must have; None accepts any."""
        options = {"cwd": self.project, "env": self.env, "stdin": subprocess.DEVNULL, **options}
        done = subprocess.run([*self.enter, *PHALANX, *map(str, args)], capture_output=True, text=True, **options)
        assert code in (None, done.returncode), f"exit code {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr}"
        return done

    def spawn(self, *args, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*self.enter, *PHALANX, *map(str, args)]
        return subprocess.Popen(command, cwd=self.project, env=self.env, text=True, **options)

    def python(self, code):
        command = [*self.enter, sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.check_output(command, cwd=self.project, env=self.env, text=True)

    def driver(self, code):
        """Run a program that uses the Python API. `px` is imported, and `here(...)` is an executor for this user."""
        start = (
            f"import phalanx as px; here = lambda **more: px.Executor(on={[*self.on, 'local', 'local'][1]!r}, **more)\n"
        )
        self.write("driver.py", start + textwrap.dedent(code))
        command = [*self.enter, sys.executable, "driver.py"]
        done = subprocess.run(command, cwd=self.project, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr}"
        return done.stdout

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *words], cwd=self.project, text=True).strip()

    def commit(self, message):
        """Returns the repository's URL."""
        for words in (["-c", "init.defaultBranch=main", "init", "-q"], ["add", "."], ["commit", "-qm", message]):
            self.git(*words)
        return self.project.as_uri()

    def set_secret(self, name, value):
        self.phalanx("secret", "set", name, stdin=None, input=value)

    def run(self, *args, code=0):
        """Run a job in the foreground."""
        done = self.phalanx("run", *self.on, *args, code=code)
        return Job(self, re.search(r"^Run (\w+) ", done.stderr, re.MULTILINE)[1], done)

    def start(self, *args):
        return Job(self, self.phalanx("run", *self.on, "--detach", *args).stdout.removesuffix("\n"))

    def only_job(self):
        """The run that a client in the background has started."""
        return Job(self, until(lambda: next(self.home.glob("runs/[!.]*"), None), "a run folder").name)

    def refused(self, *args):
        """The one message that bad input gets, before anything starts."""
        before = set(self.home.glob("runs/*"))
        done = self.phalanx(*args, code=2)
        assert done.stdout == ""
        assert "Traceback" not in done.stderr
        assert set(self.home.glob("runs/*")) == before
        return done.stderr

    def processes(self):
        """Live processes that descend from this user's commands, known by a variable that they inherit."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == str(self.folder):
                    found.append(process)
        return found

    def finish(self):
        try:
            until(lambda: not self.processes(), "all processes to end", timeout=10)
        except AssertionError:
            left = [process.as_dict(["pid", "cmdline"]) for process in self.processes()]
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise AssertionError(f"processes were left behind: {left}") from None
        for log in self.run_root.glob("*/launches/*/agents.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


class Job:
    def __init__(self, user, run_id, done=None):
        self.user = user
        self.id = run_id
        self.stdout, self.stderr = (done.stdout, done.stderr) if done else ("", "")
        self.folder = RunFolder(user.run_root / run_id)
        self.work_dir = self.folder.work_dir

    def status(self):
        return json.loads(self.user.phalanx("status", self.id, "--json").stdout)

    def wait(self, code=0):
        self.stderr = self.user.phalanx("wait", self.id, code=code).stderr
        return self.status()

    def why(self):
        return self.user.phalanx("why", self.id).stdout

    def logs(self, *args):
        return self.user.phalanx("logs", self.id, *args).stdout

    def cancel(self, *args):
        return self.user.phalanx("cancel", self.id, *args)

    def printed(self, pattern, attempt="*"):
        """The matches in the log files. Cheap enough to poll."""
        logs = sorted(self.folder.path.glob(f"attempts/{attempt}/*.log"))
        # A line that was logged before its newline came is logged again when it ends.
        texts = (re.sub(r"(?m)^\S+ > (.*)\n(?=\S+ [|>] \1)", "", log.read_text()) for log in logs)
        return [found for text in texts for found in re.findall(pattern, text, re.MULTILINE)]

    def await_output(self, pattern, count=1, attempt="*"):
        def enough():
            over = any(launch.result_file.exists() for launch in self.folder.launches()[-1:])
            found = self.printed(pattern, attempt)
            assert len(found) >= count or not over, f"it ended without printing {pattern}\n{self.logs()}\n{self.why()}"
            return found if len(found) >= count else None

        return until(enough, f"{count} of {pattern}")

    def await_event(self, name, attempt=1):
        def find():
            return next((event for event in self.folder.attempt(attempt).events() if event["event"] == name), None)

        return until(find, f"the event {name} in attempt {attempt}")

    def await_idle(self, count=1, attempt=1):
        """Wait until this many nodes beyond the attempt's have run their imports."""

        def are_ready():
            idle = [event["nodes"] for event in self.folder.attempt(attempt).events() if event["event"] == "idle"]
            return idle and sum(each["is_ready"] for each in idle[-1]) == count

        until(are_ready, f"{count} idle nodes to be ready")

    def ranks(self, attempt=1):
        return self.await_event("running", attempt)["pids"]

    def agents(self, attempt=1):
        return [agent["pid"] for agent in self.await_event("joined", attempt)["agents"]]

    def controller(self):
        return json.loads(self.folder.launches()[-1].handle_file.read_text())["pid"]

    def release(self, gate="go"):
        (self.work_dir / gate).touch()


def curve(job, name, rank=0):
    """The steps and values of one metric, less those that were redone."""
    reports = json.loads(job.user.phalanx("metrics", job.id, "--json", "--rank", rank).stdout)
    return [(each["step"], each["metrics"][name]) for each in reports if name in each["metrics"] and not each["redone"]]
