"""Breakpoints in ranks. The conformance suite has the plain case, through pipes."""

import contextlib
import fcntl
import os
import pty
import select
import stat
import termios
from pathlib import Path

import psutil
import pytest
from harness import until

from phalanx.record.files import read_json

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


class Terminal:
    """A command on a terminal of its own."""

    def __init__(self, user, *args):
        self._ours, theirs = pty.openpty()
        user.env |= {"NO_COLOR": "1", "TERM": "xterm"}
        self.process = user.spawn(
            *args,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        self._unread = ""

    def expect(self, *texts):
        for text in texts:
            while text not in self._unread:
                assert select.select([self._ours], [], [], 120)[0], f"no {text!r} in {self._unread!r}"
                piece = b""
                with contextlib.suppress(OSError):
                    piece = os.read(self._ours, 65536)
                assert piece, f"it ended with no {text!r} in {self._unread!r}"
                self._unread += piece.decode(errors="replace")
            self._unread = self._unread.partition(text)[2]

    def type(self, keys, *expected):
        os.write(self._ours, keys.encode())
        self.expect(*expected)

    def wait(self):
        code = self.process.wait(120)
        os.close(self._ours)
        return code


def await_waiting(job, who):
    until(lambda: f"{who} at a breakpoint" in (job.status()["reason"] or ""), f"{who} at a breakpoint")


def test_run_gives_its_terminal_to_each_waiting_rank_in_turn(user):
    script = """
        import os, pdb, signal
        rank = int(os.environ["RANK"])
        pdb.set_trace()
        print("stepped", "over")
        print("rank", rank, "ends")
    """
    terminal = Terminal(user, "run", "--nodes", 2, user.write("t.py", script))
    terminal.expect("attached to rank", "(Pdb) ")
    terminal.type("p 40 + 2\n", "42", "(Pdb) ")
    terminal.type(UP + "0\n", "60", "(Pdb) ")
    terminal.type("print('is', 'busy'); signal.pause()\n", "is busy")
    terminal.type(CTRL_C, "KeyboardInterrupt", "(Pdb) ")
    terminal.type("until 5\n", "stepped over", "(Pdb) ")
    terminal.type("c\n", "runs on", "attached to rank", "(Pdb) ")
    terminal.type("rank += 10; print('is', 'set')\n", "is set", "(Pdb) ")
    terminal.type("c\n", "succeeded")
    assert terminal.wait() == 0
    assert sorted(user.only_job().printed(r"rank (\d+) ends")) in (["0", "11"], ["1", "10"])


def test_a_rank_outlasts_its_clients_and_is_not_restarted_after_quit(user):
    job = user.start("--launcher", "node", "--max-restarts", 1, user.write("t.py", "x = 1\nbreakpoint()\nx = 2"))
    await_waiting(job, "node 0 waits")
    private = Path(read_json(job.folder.launch(1).node_file(0))["socket"]).parent
    assert stat.S_IMODE(private.stat().st_mode) == 0o700

    killed = Terminal(user, "debug")
    killed.expect("(Pdb) ")
    killed.type("x = 7; print('is', 'set')\n", "is set")
    psutil.Process(killed.process.pid).children()[0].kill()
    assert killed.wait() != 0

    first = Terminal(user, "debug")
    first.expect("(Pdb) ")
    second = Terminal(user, "debug")
    first.expect("taken over")
    second.expect("(Pdb) ")
    second.type("p x * 6\n", "42", "(Pdb) ")
    second.type(CTRL_D, "waits on")
    assert (first.wait(), second.wait()) == (0, 0)

    user.phalanx("debug", stdin=None, input="q\ny\n")
    status = job.wait(code=1)
    assert (status["attempts"], status["reason"]) == (1, "it was quit in the debugger")


def test_cancel_lets_a_rank_at_a_prompt_save(user):
    script = """
        import signal
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(1))
        while not told:
            breakpoint()
        breakpoint()
        print("saved")
    """
    job = user.start("--grace", "10m", user.write("t.py", script))
    await_waiting(job, "rank 0 waits")
    terminal = Terminal(user, "debug", job.id)
    terminal.expect("(Pdb) ")
    job.cancel()
    terminal.expect("is being stopped", "was cancelled")
    assert (terminal.wait(), job.printed("saved")) == (0, ["saved"])


@pytest.mark.slow
def test_ctrl_c_detaches_from_a_step_and_the_next_stop_attaches_again(user):
    user.copy("gated.py")
    terminal = Terminal(user, "run", user.write("t.py", "breakpoint()\nimport gated\nprint('end')"))
    terminal.expect("(Pdb) ")
    terminal.type("until 3\n", "is up")
    terminal.type(CTRL_C, "is still busy")
    user.only_job().release()
    terminal.expect("attached to rank 0 at t.py:3", "(Pdb) ")
    terminal.type(CTRL_D, "waits on")
    terminal.process.terminate()
    terminal.expect("was cancelled")
    assert terminal.wait() == 130


@pytest.mark.slow
def test_nothing_waits_where_the_debugger_is_off_or_has_input_of_its_own(user):
    line = "PYTHONBREAKPOINT=0 python t.py && printf 'p 6 * 7\\nc\\n' | python t.py"
    user.write("t.py", "breakpoint()\nprint('went on')")
    job = user.run("--time", "2m", "--", "sh", "-c", line)
    assert job.printed("(42|went on)$") == ["went on", "42", "went on"]


@pytest.mark.slow
def test_forked_ranks_stop_at_torchs_breakpoint_and_a_peers_timeout_leaves_the_prompt_open(user):
    script = """
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.breakpoint(1)
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=5))
        if dist.get_rank() == 1:
            breakpoint()
        dist.all_reduce(torch.ones(1), group=hasty)
    """
    job = user.start("--nodes", 2, "--hang-timeout", "2s", user.write("t.py", script))
    assert job.await_event("breakpoint")["place"] == "t.py:3"
    assert "rank 1 runs on" in user.phalanx("debug", stdin=None, input="c\n").stderr
    assert "The prompt stays open" in job.await_event("warning")["text"]
    assert "(Pdb) 42" in user.phalanx("debug", stdin=None, input="p 6 * 7\nc\n").stdout
    status = job.wait(code=1)
    assert "own timeout ran out while rank 1 was at a breakpoint" in status["cause"]["message"]
    assert status["history"][0]["forked"]
