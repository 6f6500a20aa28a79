"""Jobs that stop making progress, and jobs that only look healthy."""

import pytest
from harness import TWO_BY_TWO


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ("idle", "rank 2 is behind the others in collectives at faulty.py:"),
        pytest.param(
            "native", "rank 2 is in C code that holds the interpreter lock at faulty.py:", marks=pytest.mark.slow
        ),
        pytest.param("stop", "rank 2 is stopped by a signal such as SIGSTOP", marks=pytest.mark.slow),
    ],
)
def test_the_rank_that_hangs_is_named(user, fault, evidence):
    job = user.run(*TWO_BY_TWO, "--hang-timeout", "3s", user.copy("faulty.py"), fault, 2, code=124)
    cause = job.status()["cause"]
    assert (cause["kind"], cause["rank"], cause["node"]) == ("hang", 2, 1)
    assert evidence in cause["message"]
    assert "ranks 0-1, 3 on nodes 0-1: after 4 collectives" in job.why()
    assert "in train_step" in job.why()


def test_by_default_a_stall_is_recorded_and_the_job_is_left_alone(user):
    job = user.start("--procs-per-node", 2, "--hang-warning", "1s", user.copy("faulty.py"), "idle", 0)
    stall = job.await_event("stalled")
    assert [(stack["rank"], stack["collectives"]) for stack in stall["stacks"]] == [(0, 3), (1, 4)]
    assert "rank 0 is behind the others" in job.why()
    first, second = user.phalanx("stacks", job.id).stdout.split("\n\n")
    assert first.startswith("rank 0 on node 0: after 3 collectives")
    assert "in idle" in first
    assert "in train_step" in second
    assert job.status()["state"] == "running"
    job.cancel()
    assert "no rank has a stack" in user.refused("stacks", job.id)


def test_output_is_progress_and_start_up_gets_longer(user):
    script = "import time; time.sleep(2.5)\nfor _ in range(25):\n    print('.', end=''); time.sleep(0.1)"
    assert user.run("--hang-timeout", "2s", user.write("t.py", script)).status()["state"] == "succeeded"


@pytest.mark.slow
def test_a_slow_exit_gets_as_long_as_start_up(user):
    script = """
        import ctypes
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.sleep, 6, None)
    """
    assert user.run("--hang-timeout", "2s", user.write("t.py", script)).status()["state"] == "succeeded"


def test_a_hang_is_restarted_like_any_failure(user):
    script = "import os, time; os.environ['PHALANX_ATTEMPT'] == '1' and time.sleep(600)"
    job = user.run("--hang-timeout", "1s", "--startup-timeout", "1s", "--max-restarts", 1, user.write("t.py", script))
    assert job.status()["history"][0]["cause"]["message"].endswith("rank 0 is stuck at t.py:1")


def test_a_set_up_that_hangs_names_its_node(user):
    limits = ("--hang-timeout", "2s", "--startup-timeout", "2s")
    setup = "[ $NODE_RANK = 0 ] || sleep 600"
    job = user.run("--nodes", 2, *limits, "--setup", setup, user.write("t.py", ""), code=124)
    assert "node 1 not yet through set-up" in job.status()["cause"]["message"]


@pytest.mark.slow
def test_ranks_that_train_apart_under_a_second_launcher_are_warned_about(user):
    script = """
        import torch.distributed as dist
        import torch.multiprocessing as mp

        def train(rank):
            dist.init_process_group("gloo", rank=rank, world_size=1)
            dist.barrier()

        if __name__ == "__main__":
            mp.spawn(train, nprocs=1)
    """
    job = user.run("--nodes", 2, user.write("t.py", script))
    assert "ranks 0-1 never formed one group of 2 (the largest process group had 1)" in job.stderr
    assert "a second launcher" in job.stderr
    assert len(job.status()["warnings"]) == 2


def test_ranks_that_use_torch_and_form_no_group_are_warned_about(user):
    user.write("torch.py", "")  # Its name is all that counts here.
    job = user.run("--nodes", 2, "--", "sh", "-c", "python -c 'import torch'")
    assert "(no process group was formed), and no optimizer step was seen. If the script ended early" in job.stderr


def test_a_warning_from_before_a_resume_names_its_attempt_unless_it_is_given_again(user):
    user.write("torch.py", "")
    job = user.run("--nodes", 2, user.write("t.py", "import torch"))
    [warning] = job.status()["warnings"]
    user.phalanx("resume", job.id, "--max-restarts", 1)
    assert job.status()["warnings"] == [warning]
    user.phalanx("resume", job.id, "--nodes", 1)
    assert job.status()["warnings"] == [f"attempt 2: {warning}"]
