"""The real `lep` and NeMo-Run, against `phalanx ui --lepton-api`."""

import re

import pytest
import torch
from clusters.kube import IMAGE, until

TRAIN = """
leader=$LEPTON_JOB_WORKER_PREFIX-0.$LEPTON_SUBDOMAIN
touch go
python -m torch.distributed.run --nnodes=$LEPTON_JOB_TOTAL_WORKERS --node_rank=$LEPTON_JOB_WORKER_INDEX \
    --master_addr=$leader --master_port=29400 /mnt/ddp_by_hand.py
"""
NEMO = f"""
import nemo_run as run

executor = run.LeptonExecutor(
    resource_shape="cpu.small",
    node_group="lab",
    container_image={IMAGE!r},
    nodes=2,
    nemo_run_dir="/nemo-workspace/nemo-run",
    mounts=[{{"path": "/", "mount_path": "/nemo-workspace", "from": "node-nfs:storage"}}],
)
with run.Experiment("theirs") as exp:
    exp.add(run.Script(inline="echo $NNODES >/nemo-workspace/by-$NODE_RANK"), executor=executor, name="training")
    exp.run()
print("ended as", run.Experiment.from_id(exp._id).status(return_dict=True)["training"]["status"].name)
"""


def test_lep_logs_in_trains_lists_reads_stops_and_manages_a_secret(client):
    def lep(*args, **options):
        return client.tool("lep", "lep", *args, **options)

    def create(name, command, *options):
        said = lep(
            "job", "create", "-n", name, "--container-image", IMAGE, "-rs", "cpu.small", *options, "--command", command
        )
        return re.search(rf"{name}-\w{{8}}", said)[0]

    def await_state(job, state):
        until(lambda: f'"state": "{state}"' in lep("job", "get", "-i", job), f"{job} to be {state}")

    client.tool("nemo-run", "lep", "storage", "upload", client.copy("ddp_by_hand.py"), "/demo/ddp_by_hand.py")
    assert "ddp_by_hand.py" in client.tool("nemo-run", "lep", "storage", "ls", "/demo")
    del client.env["LEPTON_WORKSPACE_TOKEN"]
    lep("login", "-c", f"phalanx:{client.server.token}", "-u", client.url)
    assert "lab" in lep("workspace", "status")
    assert "lab" in lep("node", "list")
    assert "cpu.small" in lep("node", "resource-shape", "-ng", "lab")
    lep("secret", "create", "-n", "API_KEY", "-v", "dummy-key-value")
    assert "API_KEY" in lep("secret", "list")

    training = create("train", TRAIN, "-w", 2, "-ng", "lab", "-s", "API_KEY", "--mount", "/demo:/mnt:node-nfs:storage")
    idle = create("idle", "sleep 999")
    assert "rank 0 of 2 has the key ***" in lep("job", "log", "-i", training)
    await_state(training, "Completed")
    assert "rank 1 of 2" in lep("log", "get", "-j", training)
    client.tool("nemo-run", "lep", "storage", "download", "/demo/model.pt", "model.pt")
    assert torch.load(client.project / "model.pt")["weight"].item() == pytest.approx(3, abs=0.01)
    assert all(job in lep("job", "list") for job in (training, idle))
    assert "running" in lep("job", "events", "-i", idle)
    lep("job", "stop", "-i", idle)
    await_state(idle, "Stopped")
    lep("job", "remove", "-i", idle)
    lep("secret", "remove", "-n", "API_KEY")
    assert ("API_KEY" in lep("secret", "list"), len(client.lepton_jobs())) == (False, 1)
    refused = ("job", "create", "-n", "no", "-rs", "cpu.small", "--privileged", "--command", "true")
    assert "user_security_context.privileged" in lep(*refused, code=1)
    assert "Nothing was submitted" in (done := client.phalanx("run", *client.on, "--dry-run", "--", "true")).stdout
    assert "nothing was checked" not in done.stderr, "our backend uses the login that lep saved"


def test_nemo_run_runs_an_experiment_to_success(client):
    assert "ended as SUCCEEDED" in client.tool("nemo-run", "python", client.write("theirs.py", NEMO))
    assert [(client.provider.storage / f"by-{node}").read_text() for node in range(2)] == ["2\n"] * 2
