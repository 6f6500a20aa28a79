"""Naming the rank that failed first, and why."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import TWO_BY_TWO


def test_a_killed_rank_is_the_cause_and_its_peers_errors_are_folded_away(user):
    job = user.run(*TWO_BY_TWO, user.copy("faulty.py"), "kill", 2, code=137)
    cause = job.status()["cause"]
    assert (cause["kind"], cause["rank"], cause["node"], cause["also_failed"]) == ("signal", 2, 1, [])
    why = job.why()
    assert "rank 2 was killed by SIGKILL" in why
    assert "possibly for lack of memory" in why
    assert "Connection" not in why
    assert "Traceback" not in job.stdout
    assert why.splitlines()[2] in job.stderr
    assert len(why.splitlines()) <= 24


@pytest.mark.slow
def test_only_the_traceback_of_a_lost_peer_is_folded_and_only_in_the_followed_log(user):
    job = user.run("--procs-per-node", 2, user.copy("faulty.py"), "raise-last", 1, code=1)
    lines = job.stdout.splitlines()
    assert [line for line in lines if line.startswith("[rank 0]")] == [
        "[rank 0] lost a peer; `phalanx logs` shows its error"
    ]
    assert [line for line in lines if line.startswith("[rank 1]")] == [
        f"[rank 1] {line}" for line in job.logs("--rank", 1).splitlines()
    ]
    assert "in train_step" in job.logs("--rank", 0)


@pytest.mark.slow
def test_a_rank_that_is_slow_to_die_is_still_the_cause(user):
    job = user.run(*TWO_BY_TWO, user.copy("faulty.py"), "raise-slowly", 3, code=1)
    cause = job.status()["cause"]
    assert (cause["kind"], cause["rank"], cause["message"]) == ("exception", 3, "rank 3 raised ValueError: bad batch")
    assert "in die_slowly" in job.why()


def test_a_rank_that_leaves_early_with_code_0_fails_the_run(user):
    cause = user.run(*TWO_BY_TWO, user.copy("faulty.py"), "leave", 1, code=1).status()["cause"]
    assert cause["message"] == "rank 1 exited with code 0 while its peers were still waiting for it"


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("kill", 137), ("raise", 1)])
def test_the_rank_is_named_under_torchrun_too(user, fault, code):
    job = user.run("--launcher", "torchrun", *TWO_BY_TWO, user.copy("faulty.py"), fault, 3, code=code)
    assert job.status()["cause"]["rank"] == 3


@pytest.fixture
def small_memory_group():
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, limit = ("memory" + own["memory"], "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    root = next(each for each in (Path("/sys/fs/cgroup", parent), Path("/sys/fs/cgroup/memory")) if each.exists())
    group = root / f"phalanx-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / limit).write_text(str(300 * 2**20))
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"no memory control group can be made here: {error}")
    yield group
    group.rmdir()


def test_out_of_memory_is_said_when_the_kernel_did_it(small_memory_group, user):
    script = "import os, time; os.environ['RANK'] == '1' and [b'x' * 2**20 for _ in range(2000)]; time.sleep(600)"
    join = lambda: (small_memory_group / "cgroup.procs").write_text("0")  # noqa: E731
    done = user.phalanx("run", "--procs-per-node", 2, user.write("t.py", script), code=137, preexec_fn=join)
    assert "rank 1 ran out of host memory and was killed by the kernel" in done.stderr
    assert "possibly" not in done.stderr


@pytest.mark.slow
def test_a_store_that_cannot_start_ends_the_attempt_with_its_own_error(user):
    user.write("broken.py", "import torch\ndel torch.distributed.TCPStore")
    job = user.run("--nodes", 2, "--preload", "broken", user.copy("all_reduce.py"), code=1)
    assert "rendezvous store raised AttributeError" in job.status()["cause"]["message"]
    assert "--no-preload" in job.why()


@pytest.mark.slow
def test_a_store_that_is_killed_ends_the_attempt_and_is_started_anew(user):
    script = "import os, signal, torch\nos.environ['PHALANX_ATTEMPT'] == '1' and signal.pause()\nimport all_reduce"
    user.copy("all_reduce.py")
    job = user.start("--max-restarts", 1, user.write("t.py", script))
    (rank,) = map(psutil.Process, job.ranks())
    (store,) = set(rank.parent().children()) - {rank}
    store.kill()
    assert job.wait()["history"][0]["cause"]["message"].endswith("rendezvous store was killed by SIGKILL")


@pytest.mark.slow
def test_a_rank_exits_although_destroying_its_process_group_never_returns(user):
    """That is what NCCL may do once a peer has failed."""
    script = """
        import sys, threading, torch
        from phalanx import train

        train.prepare_model(torch.nn.Linear(1, 1))
        torch.distributed.destroy_process_group = threading.Event().wait
        sys.exit(7)
    """
    assert user.run("--time", "2m", user.write("t.py", script), code=7).status()["cause"]["kind"] == "exit"


@pytest.mark.slow
@pytest.mark.root
def test_a_full_shared_memory_gets_its_hint(user):
    script = """
        import torch
        next(iter(torch.utils.data.DataLoader(torch.ones(8, 2**20), batch_size=8, num_workers=1, timeout=20)))
    """
    line = 'mount -t tmpfs -o size=1m none /dev/shm && exec python -m phalanx run "$0"'
    command = ["unshare", "--mount", "sh", "-c", line, user.write("t.py", script)]
    done = subprocess.run(command, cwd=user.project, env=user.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Shared memory (/dev/shm) is probably too small" in done.stderr


CATCHES = """
    import sys
    try:
        {}["width"]
    except KeyError:
        try:
            sys.exit(3)
        except SystemExit:
            LAST_WORDS
"""


def test_an_exception_that_is_caught_and_turned_into_an_exit_is_the_cause(user):
    job = user.run(user.write("t.py", CATCHES.replace("LAST_WORDS", "sys.exit(4)")), code=4)
    cause = job.status()["cause"]
    assert (cause["kind"], cause["message"]) == ("exception", "rank 0 raised KeyError: 'width'")
    assert 't.py", line 3' in cause["detail"]
    assert "next" not in job.stderr.partition("KeyError")[2].partition("outputs")[0]


@pytest.mark.slow
def test_an_exit_that_was_called_off_does_not_explain_a_later_one(user):
    job = user.run(user.write("t.py", CATCHES.replace("LAST_WORDS", "pass") + "    sys.exit(3)"), code=3)
    assert job.status()["cause"]["message"] == "rank 0 exited with code 3"


def test_an_exception_that_was_dealt_with_does_not_explain_an_exit(user):
    script = """
        import os, pickle, sys
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        class Run:
            stop = sys.exit
        def main():
            Run().stop(3)
        try:
            import absent
        except ImportError:
            main()
    """
    assert user.run(user.write("t.py", script), code=3).status()["cause"]["message"] == "rank 0 exited with code 3"
