"""The manual's examples that need a cluster. All labs must be up. Their GPUs are only numbers, so none is used."""

import json
import shlex
import sys

import pandas
import pytest
import yaml
from clusters.kube import IMAGE, WITH_TORCH, KubeUser
from clusters.lab import LabUser
from clusters.lepton import LeptonUser
from clusters.ray_lab import ADDRESS, RayUser
from manual import TRAIN, blocks, commands, follow, states

NO_GPUS = {"--gpus-per-node 8": "--cpu", "gpus_per_node=8": "gpus_per_node=0", "use_gpu=True": "use_gpu=False"}
LOOP = """
def loop(config):
    return sum(len(batch["x"]) for batch in px.train.get_dataset_shard("train").iter_torch_batches())
"""


@pytest.fixture
def reader(tmp_path):
    users = []

    def make(kind, **options):
        users.append(user := kind(tmp_path / str(len(users)), **options))
        user.write("train.py", TRAIN)
        pandas.DataFrame({"x": range(8)}).to_parquet(user.folder / "rows.parquet")
        return user

    yield make
    for user in users:
        user.finish()


def test_the_readme_and_the_launchers(reader):
    user = reader(LabUser, over_ssh=False)
    user.write("ray_bert.py", "import ray; ray.init(); assert len(ray.nodes()) == 2")
    user.set_secret("AWS_S3_KEY", "dummy-value")
    follow(user, commands("README", NO_GPUS) + commands("launchers", NO_GPUS))
    assert states(user) == ["succeeded"] * 6


def test_slurm(reader):
    login, laptop = reader(LabUser, over_ssh=False), reader(LabUser, over_ssh=True)
    site = {"eos-login": laptop.host, "/scratch/me/runs": shlex.quote(str(laptop.run_root)), "torch-env": sys.prefix}
    lines = commands("slurm", NO_GPUS | site | {"--partition gpu": "--partition batch", "bond0": "eth0"})
    login.write("train.sbatch", "#!/bin/bash\n#SBATCH --nodes=2\nsrun python -c 'print(1)'\n")
    follow(login, [lines[0], *lines[6:], *commands("environments", NO_GPUS | site), *commands("batch-scripts")])
    follow(laptop, lines[1:6])
    assert (states(login), (laptop.project / "results/model.pt").exists()) == (["succeeded"] * 5, True)


def test_the_tutorial_on_slurm(reader):
    user = reader(LabUser, over_ssh=True)
    site = {
        "LOGIN": user.host,
        "/SHARED/runs": shlex.quote(str(user.run_root)),
        "PARTITION": "batch",
        "ENV": sys.prefix,
    }
    *_, add, run, _, _, resume, pull = commands("tutorial", site | {"--time 10m": "--time 10m --rehearse"})
    user.write("train.py", blocks("tutorial", "python", {"export/": ""})[0])
    assert "rank 5 of 6" in follow(user, [add, run, resume, pull])
    assert (user.project / "results/model.pt").exists()


def test_the_python_api(reader):
    user = reader(LabUser, over_ssh=False)
    user.add_target("eos")
    user.write("prepare.py", "")
    swaps = NO_GPUS | {"s3://bucket/train/": user.folder / "rows.parquet", "num_workers=16": "num_workers=2"}
    (experiment,), (trainer,) = (blocks(page, "python", swaps) for page in ("python", "torchtrainer"))
    assert user.driver(f"def fit(lr):\n    return lr\n{experiment}print(value)").endswith("0.0003\n")
    assert user.driver(f"{LOOP}{trainer}print(result.return_value)").endswith("4\n")
    follow(user, commands("python"))
    assert states(user) == ["succeeded"] * 7


def test_kubernetes(reader):
    user = reader(KubeUser)
    (patch,) = map(yaml.safe_load, blocks("kubernetes", "yaml"))
    lab = ["--helper-image", IMAGE, "--image-pull-secret", "registry", "--env", f"PATH={sys.prefix}/bin:/usr/bin:/bin"]
    lab += [f"--pod-patch={json.dumps(each)}" for each in (WITH_TORCH, patch["pod_patch"])]
    site = {"training-home": f"home {shlex.join(lab)}", "nvcr.io/nvidia/pytorch:25.10-py3": IMAGE}
    site["--gpus-per-node 8 --memory 1T --resource rdma/hca=1 --node-group h100"] = "--memory 1G"
    follow(user, commands("kubernetes", site))
    assert set(states(user)) == {"succeeded"}


def test_ray(reader):
    user = reader(RayUser)
    site = {"http://head:8265": ADDRESS, "/shared/rows": user.folder / "rows.parquet"}
    site |= {"/shared/runs": user.folder / "runs", "num_workers=4": "num_workers=2"}
    follow(user, commands("ray", NO_GPUS | site))
    start = "import ray\nray.init('local', num_cpus=2, include_dashboard=False, object_store_memory=10**8)\n"
    user.driver(f"{start}tokenize = lambda row: row\n{LOOP}{blocks('ray', 'python', site)[0]}")
    assert states(user) == ["succeeded"] * 2


def test_lepton(reader):
    """The user's workspace is the page's own `phalanx ui --lepton-api`."""
    user = reader(LeptonUser)
    user.write("train.py", "print('trained')")
    site = {"h100 ": "lab ", "nvcr.io/nvidia/pytorch:25.10-py3": IMAGE, "gpu.8xh100-80gb": "cpu.small"}
    site |= {"/team:/team": "/:/team", "IMAGE": IMAGE, "/demo:": "/:", "--command ...": "--command true"}
    add, run, _, create = commands("lepton", site)
    follow(user, [add, run])
    user.tool("lep", *shlex.split(create))
    user.provider.phalanx("wait", "last")
    assert states(user.provider) == ["succeeded"] * 2
