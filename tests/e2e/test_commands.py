"""Listing, finding and removing runs."""

import json

import pytest
from harness import until

NO_LOCKS = """
import errno, fcntl, os

def refuse(*args):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = fcntl.lockf = os.lockf = refuse
"""


def listed(user):
    return json.loads(user.phalanx("ls", "--json").stdout)


def test_a_run_is_found_by_id_prefix_name_or_last(user):
    script = user.write("t.py", "")
    first, second = user.run("--name", "[red]first", script), user.run(script)
    for reference, job in [(first.id, first), (first.id[:6], first), ("[red]first", first), ("last", second)]:
        assert json.loads(user.phalanx("status", reference, "--json").stdout)["id"] == job.id
    assert "No run has the id or name nope" in user.refused("status", "nope")
    runs = listed(user)
    assert [run["id"] for run in runs] == [second.id, first.id]
    expected = {"name": "t", "state": "succeeded", "exit_code": 0, "attempts": 1, "cause": None}
    assert {key: runs[0][key] for key in expected} == expected
    assert "[red]first" in user.phalanx("ls").stdout


def test_a_dry_run_prints_what_a_real_one_submits_and_starts_nothing(user):
    args = ("--nodes", 2, "--time", "1h", "--env", "A=b c", user.write("t.py", ""), "x y")
    assert "python t.py 'x y'" in user.phalanx("run", "--dry-run", *args).stdout
    plan = json.loads(user.phalanx("run", "--dry-run", "--json", *args).stdout)
    assert not user.home.exists()
    assert user.run(*args).folder.launch(1).request()["job"] == plan["job"]


def test_run_with_json_keeps_standard_output_for_the_status(user):
    done = user.phalanx("run", "--json", user.write("t.py", "print('hello'); exit(2)"), code=2)
    assert json.loads(done.stdout)["cause"]["message"] == "rank 0 exited with code 2"
    assert "hello" in done.stderr


def test_a_live_run_is_removed_only_by_force(user):
    job = user.start(user.copy("gated.py"))
    job.await_output("is up")
    assert "Cancel it first" in user.refused("rm", job.id)
    assert "Cancel it first" in user.refused("resume", job.id)
    user.phalanx("rm", "--force", job.id)
    assert listed(user) == []
    assert user.processes() == []


@pytest.mark.slow
def test_concurrent_submissions_need_no_locks_and_lose_no_record(user):
    (site := user.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(NO_LOCKS)
    user.env["PYTHONPATH"] = str(site)
    submissions = [user.spawn("run", "--detach", "--name", f"job-{index}", "--", "true") for index in range(20)]
    readers = [user.spawn("ls", "--json") for _ in range(20)]
    ids = {client.communicate()[0].strip() for client in submissions}
    for reader in readers:
        output, errors = reader.communicate()
        assert (reader.returncode, errors) == (0, "")
        assert {run["state"] for run in json.loads(output)} <= {"queued", "starting", "running", "succeeded"}
    until(lambda: not user.processes(), "the runs to end")
    assert len(ids) == 20
    assert {(run["id"], run["state"]) for run in listed(user)} == {(each, "succeeded") for each in ids}


def test_damaged_records_are_never_read_as_success(user):
    script = user.write("t.py", "")
    torn, headless, newer = (user.run(script) for _ in range(3))
    torn.folder.launch(1).result_file.write_text('{"state": "succ')
    with torn.folder.attempt(1).events_file.open("a") as events:
        events.write('{"time": 1, "eve')
    headless.folder.header_file.write_text("")
    newer.folder.header_file.write_text('{"format": 99}')
    assert torn.wait(code=125)["state"] == "unknown"
    done = user.phalanx("ls")
    assert torn.id in done.stdout
    assert "missing or damaged" in done.stderr
    assert "made by a newer Phalanx" in done.stderr


def test_status_accounts_for_time_and_use(user):
    job = user.start("--nodes", 2, user.copy("gated.py"))
    until(lambda: len(job.status()["usage"]) == 2, "a sample from each node")
    job.release()
    status = job.wait()
    assert all(node["peak_memory_bytes"] > 2**20 for node in status["usage"])
    phases = ["queue", "startup", "running", "recovery", "redone", "checkpoints", "no_steps", "resizing"]
    assert list(status["seconds"]) == phases
    assert abs(sum(status["seconds"].values()) - (status["ended"] - status["created"])) < 0.1
    assert status["seconds"]["running"] > 0 == status["seconds"]["recovery"]
    assert "PEAK MEMORY" in user.phalanx("status").stdout


def test_options_on_the_wrong_side_of_the_script_are_told_where_to_go(user):
    script = user.write("t.py", "import argparse; argparse.ArgumentParser().parse_args()")
    assert "script's own options go after the script" in user.refused("run", "--epochs", 2, script)
    assert "start a new run with them before the script" in user.run(script, "--nodes", 2, code=2).stderr


def test_why_points_to_the_stacks_of_a_running_job(user):
    job = user.start(user.write("t.py", "print('began'); __import__('time').sleep(600)"))
    job.await_output("began")
    assert f"`phalanx stacks {job.id}`" in user.phalanx("why").stdout
    job.cancel()
