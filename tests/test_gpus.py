"""Dividing this machine's GPUs. The ids are made up: nothing here touches a device."""

import uuid

import pytest
from harness import until

SHOW = "import os; print('sees', repr(os.environ['CUDA_VISIBLE_DEVICES'])); import gated"


@pytest.fixture
def gpus(user):
    names = [f"GPU-{uuid.uuid4()}" for _ in range(4)]
    user.env["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    user.copy("gated.py")
    user.write("t.py", SHOW)
    return names


def test_gpus_are_divided_among_nodes_and_later_runs_queue_for_them(user, gpus):
    holder = user.start("--nodes", 2, "t.py")
    assert holder.await_output("sees '(.*)'", 4) == [",".join(gpus[:2])] * 2 + [",".join(gpus[2:])] * 2
    waiting, withdrawn = user.start("--gpus-per-node", 1, "t.py"), user.start("t.py")
    until(lambda: withdrawn.status()["reason"] == "waiting for 4 GPUs; 1 run ahead", "the queue to form")
    assert waiting.status()["state"] == "queued"
    withdrawn.cancel()
    assert withdrawn.status()["state"] == "cancelled"
    holder.release()
    assert waiting.await_output("sees '(.*)'") == gpus[:1]
    waiting.release()
    assert waiting.wait()["seconds"]["queue"] > 0


def test_a_rehearsal_keeps_the_shape_and_hides_the_gpus(user, gpus):
    job = user.start("--gpus-per-node", 6, "--cpu", "t.py")
    job.release()
    job.wait()
    assert job.printed("sees (.*)") == ["''"] * 6


def test_asking_for_more_gpus_than_there_are_is_refused(user, gpus):
    message = user.refused("run", "--nodes", 2, "--gpus-per-node", 8, "t.py")
    assert "needs 16 GPUs" in message
    assert "has 4" in message
    assert "--cpu" in message


def test_gpu_use_is_recorded_from_nvidia_smi(user, gpus):
    user.write("bin/nvidia-smi", f"#!/bin/sh\necho '0, {gpus[0]}, 80, 1024'; echo '1, {gpus[1]}, 5, 9999'")
    (user.project / "bin/nvidia-smi").chmod(0o755)
    user.env["PATH"] = f"{user.project}/bin:{user.env['PATH']}"
    job = user.start("--gpus-per-node", 1, "t.py")
    usage = until(lambda: job.status()["usage"], "a sample")[0]
    assert (usage["mean_gpu_percent"], usage["peak_gpu_memory_bytes"]) == (80, 2**30)
    job.cancel()
