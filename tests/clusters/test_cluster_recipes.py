"""The recipes that need a cluster, by their pages' own blocks. Each test needs another lab, so `run` names them.

The Lightning, Ray and NeMo-Run recipes are followed in test_slurm_environments.py, test_ray_train.py and
test_lepton_backend.py.
"""

import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
import yaml
from clusters import hosts
from clusters.kube import IMAGE
from harness import JOBS, ROOT
from manual import blocks, commands, follow, states

EXAMPLES = ROOT / "examples"


def check_the_training(printed, ranks):
    """Returns the hosts that spirals.py ran on."""
    places = re.findall(rf"rank (\d+) of {ranks} trains on (\S+)", printed)
    assert sorted(int(rank) for rank, _ in places) == list(range(ranks)), printed
    assert float(re.search(r"accuracy ([\d.]+)%", printed)[1]) > 90, "by chance, it would get a third right"
    return {host for _, host in places}


def check_the_model(file):
    assert torch.load(file)["4.weight"].shape == (3, 64)


def test_batch_script(client):
    """The laptop's steps come first. The SSH-only client has none of Slurm's commands."""
    client.copy("spirals.py", EXAMPLES)
    (script,) = blocks("batch-script", "bash")
    client.write("train.sbatch", script)
    look, rehearse, *submit = commands("batch-script", {"--on slurm": "--on lab --cpu --procs-per-node 1"})

    follow(client, [f"{look} > job.yaml"])
    job = yaml.safe_load((client.project / "job.yaml").read_text())
    assert (job["nodes"], job["gpus_per_node"], job["modules"]) == (2, 8, ["pytorch"])
    assert not re.search("srun|torchrun|scontrol", str(job))
    check_the_training(follow(client, [rehearse]), ranks=4)

    client.write("train.sbatch", script.replace("load pytorch", "load MAMBA"))
    nodes = check_the_training(follow(client, submit), ranks=2)
    assert len(nodes & {"node1", "node2", "node3"}) == 2
    check_the_model(client.project / "results/model.pt")
    assert (states(client), (client.project / "model.pt").exists()) == (["succeeded"] * 2, False)


def test_ssh_hosts(client):
    client.copy("spirals.py", EXAMPLES)
    client.shared = Path(tempfile.mkdtemp(dir=hosts.LAB_DIR / "home"))
    client.run_root = client.shared / "runs"
    site = {"/shared": client.shared, "python3 -m venv": f"{sys.executable} -m venv --without-pip"}
    create, install, *lines = commands("ssh-hosts", site)

    follow(client, [create])
    assert "pip install torch" in install, "the hosts have no way out, so they borrow it"
    (packages,) = client.shared.glob("torch-env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    printed = follow(client, lines)
    assert "was killed and named as the cause" in printed
    assert check_the_training(printed, ranks=2) == {"a", "b"}
    check_the_model(client.project / "results/model.pt")
    assert list(client.project.glob("results/phalanx-run/**/*.log"))
    assert states(client) == ["succeeded"]


def test_lepton_pytorch(client):
    """The workspace's provider has the Kubernetes target, so it stands for the reader with a cluster of their own."""
    owner = client.provider
    (job_file,) = blocks("lepton-pytorch", "yaml", {"100000": 300})
    site = {"lep storage": f"{ROOT}/.tools/nemo-run/bin/lep storage", "gpu.a10": "cpu.small", "my-group": "lab"}
    site |= {"nvcr.io/nvidia/pytorch:25.10-py3": f"{IMAGE} --env PATH={sys.prefix}/bin:/usr/bin:/bin"}
    site |= {"--on k8s": "--on lab", "--gpus-per-node 1": ""}
    *on_lepton, upload, submit, shell, logs, download = commands("lepton-pytorch", site)

    # The gate keeps the job running for the terminal.
    owner.write("spirals.py", (JOBS / "gated.py").read_text() + (EXAMPLES / "spirals.py").read_text())
    owner.write("job.yaml", job_file)
    follow(owner, [upload, submit])
    (job := owner.only_job()).await_output("is up", 2)
    assert follow(owner, [shell]).split() == ["spirals.py"]
    job.release()
    assert len(check_the_training(follow(owner, [logs, download]), ranks=2)) == 2
    check_the_model(owner.project / "model.pt")
    (owner.storage / "demo/model.pt").unlink()

    client.copy("spirals.py", EXAMPLES)
    client.write("job.yaml", job_file)
    owner.phalanx("storage", "mkdir", "/team", *owner.on)
    assert len(check_the_training(follow(client, on_lepton), ranks=2)) == 2
    check_the_model(client.project / "model.pt")
    assert (states(client), states(owner)) == (["succeeded"], ["succeeded"] * 2)
