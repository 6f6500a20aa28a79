"""Groups that are formed apart, or again. unit/agent/control/test_apart.py has the rules for the first."""

import pytest


@pytest.mark.slow
def test_nodes_whose_launchers_form_no_group_are_told_while_they_train(user):
    script = """
        import signal, torch
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
        optimizer.step()
        signal.pause()
    """
    user.write("go.sh", 'python -c \'import subprocess; subprocess.run(["python", "t.py"])\'')
    user.write("t.py", script)
    job = user.start("--nodes", 2, "--launcher", "node", "--", "bash", "go.sh")
    warning = job.await_event("warning")["text"]
    assert "nodes 0-1 never formed one group (no process group was formed), so they trained apart" in warning
    job.cancel()
    assert len(job.wait(code=130)["warnings"]) == 1


@pytest.mark.slow
def test_ranks_that_are_out_of_step_form_one_group_after_another(user):
    job = user.run("--procs-per-node", 2, "--time", "2m", user.copy("regroup.py"), 0, 4, 3)
    assert job.printed(r"sums to (\d+)") == ["0", "2", "4", "6"] * 2
