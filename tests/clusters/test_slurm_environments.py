"""Modules, and environments that are named or built."""

import re
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters.lab import CLUSTER_HOME, on_login, show
from harness import ROOT
from images import make_tree
from manual import blocks, commands, follow

MAMBA = CLUSTER_HOME / "mamba"


@pytest.mark.long
def test_a_lightning_sbatch_script_trains_across_two_nodes_in_a_micromamba_environment(client):
    for name in ("lightning.sbatch", "lightning_fashion.py", "fashion_mnist.py"):
        client.copy(name, ROOT / "examples")
    assert (client.project / "lightning.sbatch").read_text().endswith(*blocks("lightning-slurm", "bash"))
    submit, metrics, pull = commands("lightning-slurm", {"--on slurm": "--on lab --cpu --procs-per-node 1"})
    follow(client, [submit, pull])
    job = client.only_job()
    places = job.printed(r"rank (\d) of 2 is on (\w+)")
    assert ([rank for rank, _ in places], len({host for _, host in places})) == (["0", "1"], 2)
    assert float(job.printed(r"test accuracy ([\d.]+)%")[0]) > 80
    assert "accuracy" in follow(client, [metrics])
    assert (client.project / "results/checkpoints/last.ckpt").exists()
    status, spec = job.status(), job.folder.launch(1).job()
    assert (spec.modules, spec.environment, status["warnings"]) == (["MAMBA"], "lightning-env", [])
    assert [show(status["job_id"])[key] for key in ("MinMemoryNode", "TimeLimit")] == ["1T", "02:00:00"]


def test_that_scripts_whole_header_is_accepted_and_each_rank_has_its_gpus(client):
    header = (ROOT / "examples/lightning.sbatch").read_text().partition("export NCCL")[0]
    client.write("t.py", "import os, sys; print(sys.prefix, os.environ['CUDA_VISIBLE_DEVICES'])")
    script = client.write("t.sbatch", header + "srun micromamba run -n lightning-env python t.py\n")
    job = client.run("--no-preload", script)
    assert job.printed(r"\| (/.*)") == [f"{MAMBA}/envs/lightning-env 0,1,2,3,4,5,6,7"] * 16
    assert show(job.status()["job_id"])["NumCPUs"] == "256"


def test_a_warning_reaches_the_ranks_behind_an_environments_wrapper(client):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit(0)))
        import gated
    """
    client.copy("gated.py")
    wrapped = [shutil.which("micromamba"), "run", "-n", "lightning-env", "python", client.write("t.py", script)]
    job = client.start("--nodes", 2, "--modules", "MAMBA", "--max-preemptions", 0, "--", *wrapped)
    job.await_output("is up", 2)
    on_login("scancel", "--batch", "--signal=USR1", job.status()["job_id"])
    assert job.wait(code=143)["cause"]["kind"] == "preempted"
    assert job.printed("saved") == ["saved"] * 2


def test_requirements_are_built_once_for_concurrent_jobs_and_again_when_they_change(client):
    for version in (1, 2):
        with zipfile.ZipFile(client.cluster_folder / f"tiny-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("tiny.py", f"VERSION = {version}")
            about = f"tiny-{version}.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    client.write("requirements.txt", f"--no-index\n--find-links {client.cluster_folder.as_uri()}\n-r pins.txt")
    client.write("t.py", "import sys, tiny; print(tiny.VERSION, sys.prefix)")

    def run(_=None):
        return client.run("--requirements", "requirements.txt", "t.py").printed(r"\| (\d) (/.*)")[0]

    client.write("pins.txt", "tiny==1")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(run, range(2))
    assert first == second == ("1", first[1])
    client.write("pins.txt", "tiny==2")
    assert run()[0] == "2"
    client.write("pins.txt", "tiny==3")
    assert "tiny==3" in client.refused("run", *client.on, "--requirements", "requirements.txt", "t.py")
    left = [path.name for path in (client.run_root / ".environments").iterdir()]
    assert sorted(bool(re.fullmatch(r"\w+-\w+", name)) for name in left) == [False, False, True, True]


def test_a_conda_file_is_built(client):
    version = ".".join(map(str, sys.version_info[:2]))
    client.write("environment.yml", f"name: ignored\nchannels: [conda-forge]\ndependencies: [python={version}]")
    offline = ["--modules", "MAMBA", "--env", "MAMBA_OFFLINE=true"]
    script = client.write("t.py", "import os, sys; print(sys.prefix == os.environ['CONDA_PREFIX'], sys.prefix)")
    job = client.run("--requirements", "environment.yml", *offline, script)
    assert f"True {client.run_root}/.environments/" in job.stdout


def test_an_image_runs_under_the_sites_apptainer(client):
    image = make_tree(client.cluster_folder / "image")
    script = """
        import os, signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        print(open("/etc/image-name").read(), os.listdir("/mnt"), os.access("/mnt", os.W_OK), os.environ["TOKEN"])
        import gated
    """
    client.phalanx("storage", "upload", client.copy("gated.py"), "/demo/", *client.on)
    client.set_secret("TOKEN", "dummy-token")
    options = ["--image", image, "--mount", "/demo:/mnt:ro", "--secret", "TOKEN", client.write("t.py", script)]
    assert "needs pyxis or apptainer" in client.refused("run", *client.on, *options)
    job = client.start("--nodes", 2, "--modules", "apptainer", "--max-preemptions", 0, *options)
    job.await_output("is up", 2)
    assert job.printed(r"\| (tiny.*)") == ["tiny ['gated.py'] False ***"] * 2
    assert client.phalanx("shell", job.id, "--node", 1, "--", "cat", "/etc/image-name").stdout == "tiny"
    on_login("scontrol", "requeue", job.status()["job_id"])
    assert (job.wait(code=143)["cause"]["kind"], job.printed("saved")) == ("preempted", ["saved"] * 2)
