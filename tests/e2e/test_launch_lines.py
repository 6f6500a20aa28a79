"""Commands that bring their own launcher."""

import pytest

SUM = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print("total", int(total), os.environ.get("X"))
    dist.destroy_process_group()
"""
ACCELERATED = "import accelerate; print('total', accelerate.Accelerator().num_processes)"


def test_a_torchrun_line_forms_one_group_of_forked_ranks(user):
    job = user.run("--nodes", 2, "--", f"X=1 torchrun --standalone --nproc_per_node 2 {user.write('t.py', SUM)}")
    assert job.printed(r"total (.*)") == ["4 1"] * 4
    assert job.await_event("running")["forked"]
    assert "warning" not in job.stderr


def test_one_quoted_line_runs_in_a_shell_and_a_name_with_spaces_is_a_file(user):
    assert user.run("--", "echo a && echo $RANK | tr 0 b").stdout == "[rank 0] a\n[rank 0] b\n"
    assert user.run(user.write("my script.py", "print('c')")).stdout == "[rank 0] c\n"
    assert user.run("--", "X=d e", "printenv", "X").stdout == "[rank 0] d e\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["--cpu", "a.py"],
        ["--", "accelerate", "launch", "a.py"],
        ["--launcher", "node", "--", "accelerate", "launch", "a.py"],
        ["--", "echo first && cd . && torchrun t.py"],
    ],
)
def test_two_nodes_train_together(user, words):
    user.write("a.py", ACCELERATED)
    user.write("t.py", SUM)
    user.env["HF_HOME"] = str(user.folder / "hf")
    job = user.run("--nodes", 2, *words)
    assert job.printed(r"total (\d+)") == ["2", "2"]
    assert job.status()["warnings"] == []
