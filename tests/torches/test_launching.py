"""Ordinary scripts, on whichever torch this Python has."""

import pytest
import torch
from harness import TWO_BY_TWO

from phalanx import torch_versions

pytestmark = pytest.mark.skipif(bool(torch_versions.too_old_to_launch(torch.__version__)), reason="torch is too old")


def test_forked_ranks_meet_restart_after_a_kill_and_exit_without_a_word(user):
    user.write("t.py", "import torch\ntorch.optim.Adam(torch.nn.Linear(1, 1).parameters())\nimport faulty")
    user.copy("faulty.py")
    job = user.run(*TWO_BY_TWO, "--max-restarts", 1, "--time", "2m", "t.py", "kill", 2, 1)
    first, second = job.status()["history"]
    assert (first["forked"], first["cause"]["kind"], first["cause"]["rank"]) == (True, "signal", 2)
    assert (second["forked"], job.status()["warnings"]) == (True, [])
    # Some releases have gloo announce each connection, under any launcher.
    assert [line for line in job.printed(r"Z \| (.+)", attempt=2) if "[Gloo]" not in line] == ["finished"] * 4
    assert "Traceback" not in job.stdout


@pytest.mark.parametrize("backend", ["'gloo'", "'cpu:gloo'", None])
def test_the_rank_that_hangs_is_named_by_its_collectives_with_any_backend(user, backend):
    if backend is None and torch.version.cuda and torch_versions.release(torch.__version__) < (2, 3):
        pytest.skip("this build of torch itself fails to form that group without a GPU")
    script = f"""
        import time, torch, torch.distributed as dist
        dist.init_process_group({backend})
        for step in range(5):
            time.sleep(600 if (step, dist.get_rank()) == (3, 1) else 0)
            dist.all_reduce(torch.ones(1))
    """
    job = user.run("--procs-per-node", 3, "--hang-timeout", "3s", user.write("t.py", script), code=124)
    assert "rank 1 is behind the others in collectives" in job.status()["cause"]["message"]


def test_a_timeout_names_the_collective_and_the_ranks_that_never_arrived(user):
    script = """
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=5))
        dist.all_reduce(torch.ones(1), group=hasty)
        time.sleep(600 if dist.get_rank() == 2 else 0)
        dist.all_reduce(torch.ones(1), group=hasty)
    """
    cause = user.run(*TWO_BY_TWO, user.write("t.py", script), code=1).status()["cause"]
    assert (cause["kind"], cause["rank"], cause["node"]) == ("hang", 2, 1)
    assert cause["message"].startswith("rank 2 never arrived at all_reduce")


def test_the_real_torchrun_is_started_and_its_failed_rank_is_named(user):
    job = user.run("--launcher", "torchrun", "--procs-per-node", 2, user.copy("faulty.py"), "raise", 1, code=1)
    assert job.status()["cause"]["message"] == "rank 1 raised ZeroDivisionError: division by zero"


def test_loader_workers_start_and_end(user):
    script = """
        import torch
        if __name__ == "__main__":
            print("sum", sum(batch.sum().item() for batch in torch.utils.data.DataLoader(range(10), num_workers=2)))
    """
    assert user.run(user.write("t.py", script)).printed(r"Z \| (sum.*|.*Error.*)") == ["sum 45"]


def test_the_target_check_passes(user):
    report = user.phalanx("target", "check", "local").stdout.partition("Check of the target local")[2]
    assert "ranks are forked" in report
    too_old = torch_versions.too_old_for_train(torch.__version__)
    assert (too_old or "to the same weights as without the kill") in report


def test_a_script_for_gpus_is_rehearsed(user):
    job = user.run("--rehearse", "--procs-per-node", 2, user.copy("cuda_checks.py"), "basic", "heavy")
    assert len(job.printed("passed (?:ddp_with_mixed_precision|compiled)$")) == 4


@pytest.mark.parametrize(
    "command",
    [["regroup.py", 0, 6, 5], ["--", "sh", "-c", "python regroup.py 0 4 5 && python regroup.py 4 6 5"]],
    ids=["forked", "cold, in two programs"],
)
def test_ranks_that_are_out_of_step_destroy_their_group_and_form_another(user, command):
    user.copy("regroup.py")
    job = user.run("--procs-per-node", 3, "--time", "3m", *command)
    assert job.printed(r"sums to (\d+)") == [str(3 * number) for number in range(6)] * 3
    assert job.status()["warnings"] == []
