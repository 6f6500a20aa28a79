"""Our own parsers under seeded damage, and what format 1 stored."""

import asyncio
import contextlib
import json
import shutil
import tarfile

import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.agent.control.connection import Connection, ConnectionLost
from phalanx.compat.sbatch.translate import translate
from phalanx.errors import PhalanxError
from phalanx.job import jobfile
from phalanx.job.spec import JobSpec, build
from phalanx.record import frames
from phalanx.runs import history, metrics
from phalanx.runs.explain import explain
from phalanx.runs.logs import LogReader
from phalanx.runs.run import Run

STORED = ROOT / "tests/format-1"
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
PIECES = [*(bytes([each]) for each in b"\0\xff\n\r\t \"'\\$`#=:,;|&<>(){}[]-*%0"), b"9" * 30, b"$(", b"--", b"\xc2\xa0"]


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        piece = draw(st.sampled_from(PIECES) | st.binary(max_size=3))
        content = content[:at] + piece + content[at + draw(st.sampled_from([0, 0, 1, 7, 10**6])) :]
    return content


@seeded
@given(damaged((ROOT / "examples/lightning.sbatch").read_bytes()))
def test_a_batch_script_is_read_or_refused(tmp_path_factory, content):
    (file := tmp_path_factory.getbasetemp() / "fuzzed.sbatch").write_bytes(content)
    with contextlib.suppress(PhalanxError):
        assert build(translate(file).values, str).command


VALUES = st.sampled_from(
    ["", "0", "-1", "1e999", "9" * 400, "[]", "{}", "[a, 1]", "{a: b}", "1:2:3", "5G", "a=b", "/a:/b"]
)


@seeded
@given(st.dictionaries(st.sampled_from(list(JobSpec.model_fields)), VALUES, max_size=3), st.data())
def test_a_job_file_is_refused_or_survives_being_stored(keys, data):
    content = "".join(f"{key}: {value}\n" for key, value in ({"command": "python t.py"} | keys).items()).encode()
    try:
        spec = build(jobfile.parse(data.draw(st.just(content) | damaged(content)), "job.yaml").values, str)
    except PhalanxError:
        return
    assert JobSpec(**json.loads(json.dumps(spec.model_dump(exclude_unset=True)))) == spec


@seeded
@given(damaged(b'\0\0\0\x0f{"challenge":1}\0\0\0\x0d{"proof":"a"}'))
def test_no_bytes_pass_for_an_agent(content):
    class Nowhere:
        def is_closing(self):
            return True

    async def listen():
        (reader := asyncio.StreamReader()).feed_data(content)
        reader.feed_eof()
        await Connection(reader, Nowhere()).authenticate("token", as_leader=True)

    with pytest.raises(ConnectionLost):
        asyncio.run(listen())


@seeded
@given(damaged(b'phalanx:1 ["attempts/1/rank-0.log", 0, null, "a line"]'))
def test_a_log_line_is_a_frame_within_the_run_or_none(content):
    frame = frames.decode(content.decode(errors="replace"))
    assert frame is None or (frame.path.startswith("attempts/") and ".." not in frame.path)


RECORDS = sorted(
    file.relative_to(STORED) for file in STORED.glob("runs/*/**/*") if file.suffix in (".json", ".jsonl", ".log")
)


@seeded
@given(st.sampled_from([each for each in RECORDS if "checkpoints" not in each.parts]), st.data())
def test_a_record_that_a_crash_has_torn_is_read_or_refused_and_is_no_success(tmp_path_factory, name, data):
    """A crash or a full disk leaves a file cut short, or with a run of zeros."""
    home = shutil.copytree(STORED, tmp_path_factory.getbasetemp() / "torn", dirs_exist_ok=True)
    content = (home / name).read_bytes()
    start, zeros = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 200))
    (home / name).write_bytes(content[:start] + (bytes(zeros) + content[start + zeros :] if zeros else b""))
    with contextlib.suppress(PhalanxError):
        run = Run.open(home / "runs" / name.parts[1])
        assert explain(run).status.state in ("failed", "unknown")
        history.summary(run.record, live=False)
        list(LogReader(run).read_new()), list(metrics.read(run.record))


def test_a_run_a_checkpoint_and_a_target_of_format_1_open_and_go_on(user):
    """These files stand for what users have stored. Never make them anew."""
    shutil.copytree(STORED, user.home)
    (run,) = user.run_root.iterdir()
    with tarfile.open(run / "launches/1/code.tar", "w") as code:
        code.add(run / "work/stored.py", "stored.py")
    status = json.loads(user.phalanx("status", "--json").stdout)
    assert (status["state"], status["cause"]["kind"], status["steps"]["kept"]) == ("failed", "exception", 4)
    assert (status["steps"]["goodput"], status["history"][0]["recovery"]) == (None, None), "its steps were not timed"
    assert (status["seconds"]["running"] < 0.1, round(status["took"], 1)) == (True, 10.9)
    assert "goodput" not in user.phalanx("status").stdout
    assert "ValueError: the first attempt ends here" in user.phalanx("logs").stdout
    assert len(json.loads(user.phalanx("metrics", "--json").stdout)) == 4
    (target,) = json.loads(user.phalanx("target", "ls", "desk", "--json").stdout)
    assert (target["defaults"], target["shapes"]) == ({"env": {"SITE": "desk"}}, {"pair": {"procs_per_node": 2}})
    resumed = user.phalanx("resume", "last").stdout
    assert ("resuming at step 4" in resumed, "the weight is 8.0" in resumed) == (True, True)
