"""Recovery, goodput and what a run took, against the times that the job itself saw."""

import json
import os
import signal

import pytest
from harness import until


def stepped(job, attempt):
    """The bounds of the attempt's first step and of its last, once the leader has seen that no more come."""
    ranks = [list(map(float, each.split())) for each in job.await_output("stepped (.*)", 2, attempt)]

    def has_paused():
        events = [each for each in job.folder.attempt(attempt).events() if each["event"] == "steps"]
        return events and not events[-1]["ongoing"] and (events[-1]["last"] or 0) >= min(each[2] for each in ranks)

    until(has_paused, "the pause to be noted")
    return [pick(times) for pick, times in zip((min, max, min, max), zip(*ranks, strict=True), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("sign", ["optimizer", "compiled", "report", "checkpointer", "collective"])
def test_recovery_ends_at_the_first_step_and_a_hang_is_not_running(user, sign):
    job = user.start("--nodes", 2, "--max-restarts", 1, user.copy("timed.py"), sign)
    one = stepped(job, 1)
    assert job.status()["seconds"]["no_steps"] > 2, "a hang shows while it lasts"
    os.kill(job.ranks()[1], signal.SIGKILL)
    two = stepped(job, 2)
    job.cancel("--force")
    status, fault = job.status(), job.await_event("stopping")["time"]
    seconds, slack = status["seconds"], 1 if sign in ("compiled", "collective") else 0.3
    assert two[0] - 0.01 <= fault + seconds["recovery"] <= two[1] + slack
    assert [attempt["recovery"] for attempt in status["history"]] == [None, pytest.approx(seconds["recovery"])]
    assert 0 < seconds["running"] <= one[3] - one[0] + two[3] - two[0] + 2 * slack
    assert sum(seconds.values()) == pytest.approx(status["took"])
    if sign == "checkpointer":
        assert status["steps"]["goodput"] == pytest.approx(seconds["running"] / (status["took"] - seconds["queue"]))


@pytest.mark.slow
def test_an_attempt_that_only_started_up_has_no_recovery(user):
    job = user.start("--procs-per-node", 2, "--max-restarts", 2, user.copy("timed.py"), "optimizer", 1, 2)
    job.await_output("stepped", attempt=3)
    job.cancel("--force")
    status = job.status()
    assert [attempt["recovery"] is None for attempt in status["history"]] == [True, True, False]
    assert "RECOVERY" in user.phalanx("status").stdout


def test_a_job_without_steps_has_no_recovery_and_took_none_of_the_time_that_it_lay_stopped(user):
    job = user.run("--max-restarts", 1, "--", "false", code=1)
    folder = job.folder

    def a_day_earlier(stored):
        return stored | {key: stored[key] - 86400 for key in ("created", "submitted", "ended", "time") if key in stored}

    for file in (folder.header_file, *folder.path.glob("*/*/*.json"), *folder.path.glob("attempts/*/events.jsonl")):
        texts = file.read_text().splitlines() if file.suffix == ".jsonl" else [file.read_text()]
        file.write_text("".join(json.dumps(a_day_earlier(json.loads(text))) + "\n" for text in texts))
    closing = user.phalanx("resume", job.id, code=1).stderr
    status = job.status()
    took = sum(launch.result().ended - launch.request()["submitted"] for launch in folder.launches())
    assert status["took"] == pytest.approx(took) == sum(status["seconds"].values())
    assert [attempt["recovery"] for attempt in status["history"]] == [None] * 4
    shown = closing.partition("took")[2].partition(";")[0].strip()
    assert user.phalanx("ls").stdout.partition("1d ago")[2].split()[0] == shown
    assert f" {shown}: queue" in user.phalanx("status").stdout


@pytest.mark.slow
@pytest.mark.parametrize("end", ["dist.barrier()", "train.report({'score': 1})"])
def test_a_lone_collective_or_report_is_no_step(user, end):
    start = "import time, torch.distributed as dist; from phalanx import train; dist.init_process_group('gloo')"
    seconds = user.run(user.write("t.py", f"{start}; time.sleep(1); {end}")).status()["seconds"]
    assert (seconds["running"] > 0.5, seconds["no_steps"]) == (True, 0)
