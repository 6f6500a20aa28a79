"""An unmodified Ray Train script on the Slurm lab, with its checkpoints on a real S3 server."""

import subprocess
import sys

import huggingface_hub
import pytest
from clusters.lab import LAB, on_login
from harness import ROOT, until

KEYS = {"AWS_S3_KEY": "dummy-key-id", "AWS_S3_SECRET": "dummy-key-value", "AWS_S3_ENDPOINT": "http://login:8333"}
FILES = "import s3fs; files = s3fs.S3FileSystem(key={!r}, secret={!r}, endpoint_url={!r})".format(*KEYS.values())
# SeaweedFS puts sockets with fixed names in /tmp, so it gets its own. It dies with its process namespace.
SERVE = """
exec 3< "$(command -v weed)"; mount -t tmpfs tmp /tmp
/proc/self/fd/3 server -dir /tmp -ip 127.0.0.1 -master.peers none -master.telemetry=false \
    -master.volumeSizeLimitMB 512 -s3 -s3.ip.bind 0.0.0.0 -s3.port.iceberg 0 &
cat
"""


@pytest.fixture
def s3(client):
    keys = {"AWS_ACCESS_KEY_ID": KEYS["AWS_S3_KEY"], "AWS_SECRET_ACCESS_KEY": KEYS["AWS_S3_SECRET"]}
    command = [LAB, "exec", "unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", SERVE]
    log = client.folder / "s3.log"
    with (
        log.open("w") as out,
        subprocess.Popen(command, env=client.env | keys, stdin=subprocess.PIPE, stdout=out, stderr=out, cwd="/"),
    ):
        until(lambda: "S3 API Server" in log.read_text(), "the S3 server")
        on_login(sys.executable, "-c", f"{FILES}; files.mkdir('data')")
        yield


@pytest.mark.alone
@pytest.mark.timeout(600)
def test_ray_train_fine_tunes_bert_on_two_nodes_and_the_saved_model_loads(client, s3):
    # The lab has no way out, so the model is fetched from here.
    wanted = ["*.json", "*.txt", "model.safetensors"]
    huggingface_hub.snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
    env = [f"HF_HUB_CACHE={huggingface_hub.constants.HF_HUB_CACHE}", "HF_HUB_OFFLINE=1"]
    env += ["AWS_EC2_METADATA_DISABLED=true", "AWS_DEFAULT_REGION=us-east-1"]
    for name, value in KEYS.items():
        client.set_secret(name, value)
    options = [*(f"--env={each}" for each in env), *(f"--secret={name}" for name in KEYS)]
    script = client.copy("ray_bert.py", ROOT / "examples")
    job = client.run("--nodes", 2, "--launcher", "ray", "--cpus-per-proc", 1, *options, script)
    hosts = {agent["host"] for agent in job.await_event("joined")["agents"]}
    assert set(job.printed(r"worker \d is on (\w+)")) == hosts
    ((path, right),) = job.printed(r"the model saved at (\S+) gets (\d+)%")
    assert int(right) > 50, "by chance, it would get a quarter right"
    assert "model.safetensors" in on_login(sys.executable, "-c", f"{FILES}; print(files.find({path!r}))")
    assert "dummy-key" not in job.logs()
