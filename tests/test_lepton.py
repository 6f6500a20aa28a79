"""What of Lepton needs no cluster."""

import os
import shutil

import pytest
from hypothesis import given, settings, strategies

from phalanx.backends.base import Place
from phalanx.backends.lepton.backend import LeptonBackend
from phalanx.record import frames
from phalanx.record.files import write_json
from phalanx.record.folder import RunFolder
from phalanx.runs.status import derive


@settings(derandomize=True, deadline=None)
@given(strategies.binary(min_size=1, max_size=40), strategies.sampled_from(["claim.json", "returned.pickle"]))
def test_any_bytes_survive_as_frames(piece, name):
    content = piece * 200
    lines = list(frames.encode(frames.Frame(f"attempts/1/{name}", 0, len(content), content)))
    assert all(line.isprintable() and len(line.encode()) < 16384 for line in lines)
    assert b"".join(frames.decode(f"2026-01-01T00:00:00Z {line}").content for line in lines) == content


@pytest.mark.parametrize("path", ["../run.json", "/etc/x", "run.json", "attempts/1/../../token", "launches/1/cancel"])
def test_a_frame_can_name_only_a_record(path):
    assert frames.decode(f'phalanx:1 ["{path}", 0, 1, "x"]') is None


@pytest.mark.parametrize(("theirs", "ours"), [("Archived", "unknown"), ("Completed", "unknown"), ("Failed", "failed")])
def test_leptons_word_alone_is_no_success(tmp_path, theirs, ours):
    """Our own server archives nothing, and loses no log."""

    class Workspace:
        def find(self, path, **query):
            return [] if path.endswith(("replicas", "events")) else {"status": {"state": theirs}}

        def history(self, *_):
            return []

    backend = LeptonBackend(Place("lepton", None, "/runs", None, (("url", "http://127.0.0.1:1"),)))
    backend._workspace = Workspace()
    (launch := RunFolder(tmp_path).launch(1)).path.mkdir(parents=True)
    write_json(launch.handle_file, {"job": "j"})
    assert "have yet to come" in backend.poll([launch])[0].reason
    os.utime(launch.ended_file, (0, 0))
    header = {"name": "n", "target": "t", "created": 0}
    assert derive(header, backend, launch, backend.poll([launch])[0]).state == ours


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_a_script_for_lepton_finds_its_variables_and_its_workers(user):
    script = """
        import os, socket
        index, name = os.environ["LEPTON_JOB_WORKER_INDEX"], os.environ["LEPTON_JOB_NAME"]
        leader = f"{os.environ['LEPTON_JOB_SERVICE_PREFIX']}-0.{os.environ['LEPTON_SUBDOMAIN']}"
        found = [socket.gethostbyname(each) for each in (leader, os.environ["WORKER_ADDRS"])]
        print(index, name, *found, *(os.environ[key] for key in ("NNODES", "NODE_RANK", "LEPTON_JOB_FAILURE_COUNT")))
    """
    job = user.run("--nodes", 2, "--launcher", "node", "--lepton-env", "--name", "My_Job", user.write("t.py", script))
    assert job.printed(r"\| (.*)") == [f"{node} my-job-{job.id} 127.0.0.1 127.0.0.1 2 {node} 0" for node in range(2)]
