"""Checkpoints and datasets on a real S3 server (SeaweedFS), in a network with no route out."""

import shutil
import subprocess

import pytest
import torch
from harness import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.root,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS: see .ci/run"),
]

# SeaweedFS puts sockets with fixed names in /tmp, so it gets its own.
SERVE = """
ip link set lo up; exec 3< "$(command -v weed)"; mount -t tmpfs tmp /tmp
exec /proc/self/fd/3 server -dir /tmp -ip 127.0.0.1 -master.peers none -master.telemetry=false \
    -master.volumeSizeLimitMB 256 -s3 -s3.port.iceberg 0
"""


@pytest.fixture
def on_s3(user):
    """The user, moved into the server's network. The bucket `lab` exists."""
    keys = {"AWS_ACCESS_KEY_ID": "lab", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
    user.env |= {**keys, "AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "AWS_EC2_METADATA_DISABLED": "true"}
    command = ["unshare", "--net", "--mount", "sh", "-ec", SERVE]
    with (user.folder / "s3.log").open("w") as log:
        server = subprocess.Popen(command, env=user.env, stdout=log, stderr=log)
    try:
        until(lambda: "S3 API Server" in (user.folder / "s3.log").read_text(), "the S3 server")
        user.enter = ["nsenter", f"--net=/proc/{server.pid}/ns/net"]
        user.python("import s3fs; s3fs.S3FileSystem().mkdir('lab')")
        yield user
    finally:
        server.kill()
        server.wait()


def test_a_run_resumes_bit_for_bit_from_checkpoints_on_s3(on_s3):
    args = ("--procs-per-node", 2, "--max-restarts", 1, on_s3.copy("resumable.py"))
    clean, job = on_s3.run(*args), on_s3.run(*args, "--path", "s3://lab/saved", "--faults", "kill@12")
    assert job.printed(r"resuming at step (\d+) from s3://lab/saved/step-") == ["10"]
    torch.testing.assert_close(*(torch.load(each.work_dir / "weights.pt") for each in (job, clean)), rtol=0, atol=0)
    kept = on_s3.python("import s3fs; print(*s3fs.S3FileSystem().glob('lab/saved/*.json'))").split()
    assert [name.split("-")[1] for name in kept] == ["000000020", "000000021"]
    assert not list(job.folder.checkpoint_dir.glob("step-*"))


def test_parquet_streams_from_s3_in_far_less_memory_than_it_takes(on_s3):
    on_s3.python("""
        import numpy, pyarrow, pyarrow.parquet, s3fs
        with s3fs.S3FileSystem().open("lab/rows/all.parquet", "wb") as file:
            writer = None
            for start in range(0, 128_000, 4000):
                wide = pyarrow.FixedSizeListArray.from_arrays(numpy.zeros(4000 * 4096, "float32"), 4096)
                table = pyarrow.table({"id": numpy.arange(start, start + 4000), "x": wide})
                writer = writer or pyarrow.parquet.ParquetWriter(file, table.schema)
                writer.write_table(table)
            writer.close()
    """)
    script = """
        import resource
        from phalanx import train

        shard, ids = train.get_dataset_shard("rows"), []
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for batch in shard.iter_torch_batches(batch_size=100):
            assert batch["x"].shape == (100, 4096)
            ids += batch["id"].tolist()
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print("read", len(set(ids)), "from", min(ids), "to", max(ids), "and grew", grown // 1024)
    """
    job = on_s3.run("--nodes", 2, "--dataset", "rows=s3://lab/rows", on_s3.write("t.py", script))
    assert job.printed(r"read (.*) and") == ["64000 from 0 to 63999", "64000 from 64000 to 127999"]
    assert max(map(int, job.printed(r"grew (\d+)"))) < 250, "MiB, of the 1,000 that each rank read"
