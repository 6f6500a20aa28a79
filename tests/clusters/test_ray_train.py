"""An unmodified Ray Train script on the Slurm lab, with its checkpoints on a real S3 server."""

import shlex
import subprocess
import sys

import huggingface_hub
import pytest
from clusters.lab import LAB, on_login
from dashboard import add_secret, browsing, click, created_job, fill, serving, visit
from harness import ROOT, until
from manual import commands, follow
from playwright.sync_api import expect

pytestmark = [pytest.mark.alone, pytest.mark.timeout(600)]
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


@pytest.fixture
def offline():
    """The lab has no way out, so the model is fetched from here."""
    wanted = ["*.json", "*.txt", "model.safetensors"]
    huggingface_hub.snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
    env = [f"HF_HUB_CACHE={huggingface_hub.constants.HF_HUB_CACHE}", "HF_HUB_OFFLINE=1"]
    return [*env, "AWS_EC2_METADATA_DISABLED=true", "AWS_DEFAULT_REGION=us-east-1"]


def check_the_model(job):
    hosts = {agent["host"] for agent in job.await_event("joined")["agents"]}
    assert set(job.printed(r"worker \d is on (\w+)")) == hosts
    ((path, right),) = job.printed(r"the model saved at (\S+) gets (\d+)%")
    assert int(right) > 50, "by chance, it would get a quarter right"
    assert "model.safetensors" in on_login(sys.executable, "-c", f"{FILES}; print(files.find({path!r}))")
    assert "dummy-key" not in job.logs()


def test_ray_train_fine_tunes_bert_on_two_nodes_and_the_saved_model_loads(client, s3, offline):
    site = {f"secret set {name}": f"secret set {name} <<<{value}" for name, value in KEYS.items()}
    site["--on slurm"] = shlex.join([*client.on, *(f"--env={each}" for each in offline)])
    site["--gpus-per-node 1"] = "--cpus-per-proc 1"
    client.copy("ray_bert.py", ROOT / "examples")
    *steps, logs = commands("ray-job", site)
    follow(client, steps)
    assert "the model saved at" in follow(client, [logs])
    check_the_model(client.only_job())


def test_the_same_by_clicks_with_its_code_from_git(client, s3, offline):
    client.copy("ray_bert.py", ROOT / "examples")
    repository = client.commit("first")
    with serving(client) as dashboard, browsing(dashboard) as page:
        visit(page, "Secrets")
        for name, value in KEYS.items():
            click(page, "New secret")
            add_secret(page, name, value)
        visit(page, "Create job")
        for label, choice in {"Target": "lab", "Node group": "batch", "Code": "git", "Launcher": "ray"}.items():
            page.get_by_label(label, exact=True).select_option(choice)
        fill(page, Name="ray-job", Workers="2", Git_URL=repository, Command="python ray_bert.py")
        page.get_by_label("Branch, tag or commit").fill("main")
        for _ in KEYS:
            click(page, "Add secret")
        for name, _, value in (each.partition("=") for each in offline):
            click(page, "Add variable")
            fill(page, Variable=name, Value=value)
        job = created_job(page, client)
        visit(page, "Logs")
        expect(page.get_by_role("log")).to_contain_text("the model saved at", timeout=400_000)
        expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
    check_the_model(job)
