"""The launchers for Ray, MPI and TensorFlow, on whichever target is under test."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import TWO_BY_TWO, until

RAY = ("--nodes", 2, "--launcher", "ray", "--cpus-per-proc", 1)
BOTH = r"\[\('0', True\), \('1', True\)\]"


@pytest.fixture
def client(client, pytestconfig):
    """Ray calls outside hosts, so a local user moves to a network with no route out. The labs have none."""
    if pytestconfig.getoption("target") != "local":
        yield client
        return
    command = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        client.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        yield client


def hosts(job):
    return [agent["host"] for agent in job.await_event("joined")["agents"]]


def test_mpi_forms_one_world_with_a_log_for_each_rank(client):
    job = client.run(*TWO_BY_TWO, "--launcher", "mpi", client.copy("mpi_sum.py"))
    for rank in range(4):
        assert f"rank {rank} of 4 has the sum 10 among 2 on {hosts(job)[rank // 2]}\n" in job.logs("--rank", rank)


@pytest.mark.parametrize("how", ["--exit", "--abort"])
def test_an_mpi_rank_that_dies_is_named_and_restarted(client, how):
    options = (*TWO_BY_TWO, "--launcher", "mpi", "--max-restarts", 1)
    job = client.run(*options, client.copy("mpi_sum.py"), "3@1", how)
    cause = job.status()["history"][0]["cause"]
    assert (cause["rank"], cause["node"], cause["exit_code"]) == (3, 1, 7)
    assert len(job.printed("has the sum 10", attempt=2)) == 4


def test_mpi_without_open_mpi_says_so(client):
    client.write("bin/mpirun", "#!/bin/sh\necho HYDRA build details")
    job = client.run("--launcher", "mpi", "--setup", "chmod +x bin/*; PATH=$PWD/bin:$PATH", "--", "true", code=1)
    assert "needs Open MPI, and this mpirun is not that" in job.why()


def test_tensorflow_trains_one_model_on_two_nodes(client):
    job = client.run("--nodes", 2, "--launcher", "tensorflow", client.copy("tf_fit.py"))
    for rank in range(2):
        assert f"worker {rank} of 2 has 3.00 on {hosts(job)[rank]}\n" in job.logs("--rank", rank)


def test_a_failing_tensorflow_worker_ends_the_one_that_waits_for_it(client):
    script = "import os\nassert os.environ['RANK'] == '0', 'no data'\nimport tf_fit"
    client.copy("tf_fit.py")
    job = client.run("--nodes", 2, "--launcher", "tensorflow", client.write("t.py", script), code=1)
    assert (job.status()["cause"]["rank"], "AssertionError: no data" in job.why()) == (1, True)


def test_ray_is_sized_from_the_allocation_and_kept_to_the_run(client):
    job = client.start(*RAY, "--cpu", client.copy("ray_driver.py"), "auto")
    (address,) = job.await_output(f"before {BOTH} at (.*)")
    resources = json.loads(job.printed("resources (.*)")[0])
    assert (resources["CPU"], resources.get("GPU", 0)) == (2, 0)
    raylets = [each for each in client.processes() if each.name() == "raylet"]
    assert [each.environ()["RAY_USAGE_STATS_ENABLED"] for each in raylets] == ["0", "0"]

    stranger = f"import ray; ray.init({address!r})"
    wrong = ("env", "RAY_AUTH_MODE=token", "RAY_AUTH_TOKEN=dummy", "python", "-c", stranger)
    assert "uthenticat" in client.phalanx("shell", job.id, "--", *wrong, code=1).stderr
    job.release()
    job.wait()
    assert job.printed(f"after {BOTH}")
    assert not list(Path("/tmp").glob(f"ray-{job.id}*"))


@pytest.mark.alone
def test_two_ray_clusters_share_a_machine_and_one_outlives_the_other(client):
    client.copy("ray_driver.py")
    client.project = client.project.rename(client.project.with_name("long " * 40 + "name"))
    first = client.start("--launcher", "ray", "--cpus-per-proc", 1, "ray_driver.py", "localhost:6379")
    first.await_event("joined")
    until(lambda: list(Path("/tmp").glob(f"ray-{first.id}*")), "the first to have chosen its port")
    second = client.start(*RAY, "ray_driver.py")
    first.await_output("before")
    second.await_output(f"before {BOTH}")
    first.cancel()
    second.release()
    second.wait()
    assert second.printed(f"after {BOTH}")


def test_a_failing_ray_driver_fails_the_job_with_its_code(client):
    script = "import ray; ray.init(); print('it ran'); raise SystemExit(5)"
    job = client.run(*RAY, client.write("t.py", script), code=5)
    assert (job.status()["state"], job.printed("it ran")) == ("failed", ["it ran"])


def test_ray_workers_that_cannot_fit_fail_with_what_was_asked_and_what_there_is(client):
    script = """
        from ray.train import ScalingConfig
        from ray.train.torch import TorchTrainer
        TorchTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=2, use_gpu=True)).fit()
    """
    job = client.run(*RAY, "--cpu", client.write("t.py", script), code=1)
    message = job.status()["cause"]["message"]
    assert "asks for 2 workers with 1 GPU, and the cluster has 2 machines with 0 GPU" in message


def test_a_ray_node_that_dies_restarts_the_cluster(client):
    job = client.start(*RAY, "--max-restarts", 1, client.copy("ray_driver.py"))
    job.await_output("before")
    for process in client.processes():
        with contextlib.suppress(psutil.Error):
            if process.name() == "raylet" and process.environ()["NODE_RANK"] == "1":
                os.kill(process.pid, 9)
    job.await_output(f"before {BOTH}", attempt=2)
    job.release()
    assert job.wait()["history"][0]["cause"]["node"] == 1
