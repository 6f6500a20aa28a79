"""What is particular to our Lepton backend."""

import json
import os
import re
import sys

from clusters.kube import HUB, IMAGE, LOGIN, PASSWORD
from harness import ROOT, until
from manual import blocks, commands, follow

SPEAK = "import os, time; print('café é', os.environ['RANK'])\nwhile not os.path.exists('go'): time.sleep(0.05)"
VALIDATE = """
import json, sys
from leptonai.api.v2.types.job import LeptonJob
from leptonai.api.v2.types.secret import SecretItem
from leptonai.api.v2.job_validation import validate_job_create
for request in json.load(open(sys.argv[1])):
    model, sent = (LeptonJob, [request["body"]]) if request["route"] == "/jobs" else (SecretItem, request["body"])
    for each in sent:
        parsed = model(**each)
        assert parsed.model_dump(mode="json", by_alias=True, exclude_unset=True) == each
        if model is LeptonJob:
            validate_job_create(parsed)
        print("valid", model.__name__)
"""


def creations(requests):
    return [each["fault"] for each in requests() if (each["method"], each["route"]) == ("POST", "/jobs")]


def test_through_429_5xx_a_lost_reply_and_empty_pages_one_job_is_made_and_followed(client):
    requests = client.through_proxy("lost-reply", "flaky", "empty-pages")
    job = client.start("--nodes", 2, client.write("t.py", SPEAK))
    job.await_output("café", 2)
    job.release()
    job.wait()
    assert sorted(job.logs().splitlines()) == [f"[node {rank} rank {rank}] café é {rank}" for rank in range(2)]
    assert (creations(requests), len(client.lepton_jobs())) == ([429, "lose"], 1)
    assert {each["fault"] for each in requests()} == {None, 429, 502, "lose", "empty"}


def test_a_create_that_may_have_arrived_is_never_sent_again(client):
    requests = client.through_proxy("failed-create")
    assert "may or may not be queued" in client.phalanx("run", *client.on, "--", "true", code=2).stderr
    assert (client.only_job().status()["state"], creations(requests)) == ("unknown", [503])


def test_with_no_history_the_stream_is_read_and_a_character_may_span_its_chunks(client):
    client.through_proxy("no-history")
    job = client.start(client.write("t.py", SPEAK))
    until(lambda: job.status()["state"] == "running" and job.logs() == "[rank 0] café é 0\n", "the line")
    job.release()
    assert job.wait()["state"] == "succeeded"


def test_requests_lose_no_field_in_the_real_sdk_and_what_cannot_be_honoured_is_refused(client):
    requests = client.through_proxy("none")
    client.set_secret("KEY", "dummy-value")
    said = client.driver("""
        mounts = [dict(path="/", mount_path="/data", mount_options=dict(read_only=True))]
        mounts += [{"path": "/x", "mount_path": "/y", "from": "node-local"}]
        executor = px.LeptonExecutor(
            on="lab", nodes=2, mounts=mounts, secret_vars=dict(A="KEY"), node_reservation="ours", shared_memory_size=64,
            image_pull_secrets=["a", "b"], queue_priority="high-8000", can_preempt=True, can_be_preempted=True,
        )
        try:
            px.run(px.Script("true"), executor)
        except px.PhalanxError as error:
            print(error)
    """)
    assert all(name in said for name in ("cannot honour", "spec.reservation_config", "spec.queue_config.can_preempt"))
    sent = [each for each in requests() if each["method"] == "POST"]
    client.write("sent.json", json.dumps(sent))
    assert client.tool("lep", "python", "-c", VALIDATE, "sent.json") == "valid SecretItem\nvalid LeptonJob\n"
    assert "dummy-value" not in json.dumps(sent[1])
    assert client.provider.phalanx("secret", "ls").stdout == ""


def test_bad_names_are_refused_before_anything_is_sent(client):
    refusals = {
        "--node-group=x": "The workspace has lab",
        "--gpus-per-node=8": "has 0 GPUs, not 8",
        "--mount=pvc:other:/x": "volumes are storage",
        "--secret=NONE": "Neither Phalanx nor Lepton",
        "--priority=top": "mid-4000",
    }
    for option, words in refusals.items():
        assert words in client.refused("run", *client.on, option, "--", "true")
    assert "dummy-value" not in client.refused("run", *client.on, "--secret=KEY=dummy-value", "--", "true")
    client.env["LEPTON_WORKSPACE_URL"] = "http://127.0.0.1:1/elsewhere"
    assert f"not logged in to {client.url}" in client.refused("run", *client.on, "--", "true")


def test_a_shape_that_is_not_listed_is_warned_of_and_left_to_lepton(client):
    said = client.refused("run", *client.on, "--shape=gpu.9", "--", "true")
    assert "lists no shape named gpu.9 (it lists cpu.small)" in said
    assert "Lepton refused" in said


def test_large_code_needs_s3_and_goes_through_it(client):
    (client.project / "weights.bin").write_bytes(os.urandom(2_000_000))
    assert "--storage s3://BUCKET" in client.refused("run", *client.on, "--", "true")
    keys = {"AWS_ACCESS_KEY_ID": LOGIN, "AWS_SECRET_ACCESS_KEY": PASSWORD, "AWS_ENDPOINT_URL": f"http://{HUB}:8333"}
    client.env |= keys
    bucket = f"packets-{os.getpid()}"
    client.python(f"import s3fs; s3fs.S3FileSystem().mkdir({bucket!r})")
    client.use(client.url, "--storage", f"s3://{bucket}")
    assert "2000000 weights.bin" in client.run("--", "wc", "-c", "weights.bin").stdout
    assert client.python(f"import s3fs; print(s3fs.S3FileSystem().find({bucket!r}))") == "[]\n"
    assert client.provider.phalanx("secret", "ls").stdout == ""


def test_cancel_stops_the_job_and_keeps_it_and_a_worker_that_cannot_start_is_quoted(client):
    job = client.start(client.copy("gated.py"))
    job.await_output("is up")
    job.cancel()
    assert [each["state"] for each in client.lepton_jobs()] == ["cancelled"]
    (client.provider.storage / "file").touch()
    client.use(client.url, "--run-root", client.provider.storage / "file")
    assert "could not lay the run's code" in client.run("--max-preemptions", 0, "--", "true", code=1).why()


def test_nemo_runs_way_of_writing_it_works_and_a_new_process_reconnects(client):
    client.provider.phalanx("target", "shape", "lab", "cpu.large", "--memory", "2G")
    client.provider.phalanx("storage", "mkdir", "/team", *client.provider.on)
    tell = "print('the set-up said', os.environ['READY'])\n"
    client.write("spirals.py", (ROOT / "examples/spirals.py").read_text() + tell)
    site = {"gpu.8xh100-80gb": "cpu.large", "h100": "lab", "nvcr.io/nvidia/pytorch:25.10-py3": IMAGE}
    site["gpus_per_node=8"] = (
        f"gpus_per_node=0, nprocs_per_node=2, env_vars=dict(PATH='{sys.prefix}/bin:/usr/bin:/bin')"
    )
    site["nvidia-smi"] = "export READY=yes"
    for name, program in zip(("launch.py", "reconnect.py"), blocks("nemo-run", "python", site), strict=True):
        client.write(name, program)
    launch, reconnect = commands("nemo-run")
    name = re.search(r"^spirals_\d+$", follow(client, [launch]), re.MULTILINE)[0]
    said = follow(client, [reconnect.replace("EXPERIMENT_ID", name)])
    assert ("succeeded" in said, said.count("of 4 trains on"), said.count("the set-up said yes")) == (True, 4, 4)
    assert (client.provider.storage / "team/model.pt").exists()


def test_a_range_and_spares_are_refused_before_a_job_is_made(client):
    for options in (("--nodes", "1:2"), ("--spares", 1)):
        assert "cannot go on without one of its nodes" in client.refused("run", *client.on, *options, "--", "true")
    assert client.lepton_jobs() == []
