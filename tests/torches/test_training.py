"""The examples with phalanx.train, on whichever torch this Python has."""

import json
import os
import signal
from pathlib import Path

import torch
from harness import ROOT, until

from phalanx import torch_versions


def assert_same_weights(name, *jobs):
    torch.testing.assert_close(*(torch.load(job.work_dir / name, weights_only=True) for job in jobs), rtol=0, atol=0)


def test_fashion_mnist_with_a_kill_ends_bit_identical(user):
    assert Path("/usr/share/datasets/fashion-mnist").exists(), "apt-get install dataset-fashion-mnist"
    user.copy("fashion_mnist.py", ROOT / "examples")
    script = user.copy("fashion_mnist_resumable.py", ROOT / "examples")
    args = ("--nodes", 2, "--max-restarts", 1, script, "--epochs", 1)
    clean, job = user.run(*args), user.start(*args)
    progress = job.folder.attempt(1).progress_file
    until(lambda: progress.exists() and json.loads(progress.read_text() or "{}").get("step", 0) >= 50, "step 50")
    os.kill(job.ranks()[1], signal.SIGKILL)
    status = job.wait()
    assert status["attempts"] == 2
    assert [text for text in status["warnings"] if "unfinished checkpoint" not in text] == []
    assert int(job.printed(r"resuming at step (\d+)")[0]) >= 30
    assert float(job.printed(r"test accuracy ([\d.]+)%")[0]) > 80
    assert_same_weights("model.pt", job, clean)
    assert job.printed(r"Z \| (.*Warning.*)") == []


def test_fsdp_averages_gradients_where_it_runs(user):
    script = """
        import torch
        from phalanx import train
        model = train.prepare_model(torch.nn.Linear(2, 2), parallel_strategy="fsdp")
        model(torch.ones(2)).sum().backward()
        print("gradient", model.bias.grad.full_tensor().tolist())
    """
    is_refused = bool(torch_versions.too_old_for_fsdp(torch.__version__, "cpu"))
    job = user.run("--procs-per-node", 2, user.write("t.py", script), code=int(is_refused))
    assert job.printed(r"\| gradient (.*)") == ([] if is_refused else ["[1.0, 1.0]"] * 2)


def test_fsdp_resumes_bit_for_bit_or_says_that_this_torch_cannot_run_it_on_cpus(user):
    args = ("--procs-per-node", 2, "--max-restarts", 1, user.copy("resumable.py"), "--strategy", "fsdp")
    if sentence := torch_versions.too_old_for_fsdp(torch.__version__, "cpu"):
        job = user.run(*args, code=1)
        assert job.status()["cause"]["message"].endswith(sentence)
        assert job.printed("step 0 saw") == []
    else:
        assert_same_weights("weights.pt", user.run(*args), user.run(*args, "--faults", "kill@12"))


def test_a_sharded_tensor_is_saved_and_restored(user):
    """FSDP's state is made of these, so this is what can be tried of it on a torch whose FSDP needs GPUs."""
    script = """
        import os, sys, torch
        from torch.distributed.device_mesh import init_device_mesh
        from phalanx import torch_versions, train

        model = train.prepare_model(torch.nn.Module(), parallel_strategy=None)
        DTensor, is_first = torch_versions.dtensor_class(), os.environ["PHALANX_ATTEMPT"] == "1"
        local = torch.full([2], is_first * (1.0 + torch.distributed.get_rank()))
        shards = [sys.modules[DTensor.__module__].Shard(0)]
        model.weight = torch.nn.Parameter(DTensor.from_local(local, init_device_mesh("cpu", (2,)), shards))
        train.Checkpointer(model=model).close()
        print("has", model.weight.full_tensor().tolist())
    """
    job = user.run("--procs-per-node", 2, user.write("t.py", script))
    user.phalanx("resume", job.id, "--max-restarts", 1)
    assert job.printed(r"has (\[.*)", attempt=2) == ["[1.0, 1.0, 2.0, 2.0]"] * 2
