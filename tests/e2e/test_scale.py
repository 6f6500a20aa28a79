"""What a user asks and sees of a run whose size changes."""

import json
import os
import signal
import uuid

from dashboard import serving
from harness import until


def test_a_run_is_scaled_down_and_up_and_none_of_that_is_a_failure(user):
    follower = user.spawn("run", "--nodes", "2:3", user.copy("gated.py"))
    job = user.only_job()
    job.await_output("is up", 3)
    assert "takes 2 to 3 nodes, not 4" in user.refused("scale", job.id, "--nodes", 4)

    done = user.phalanx("scale", job.id, "--nodes", 2)
    assert done.stdout == f"Run {job.id} trains on 2 nodes.\n"
    assert "is held as a spare" in done.stderr
    assert "2x1 (2:3)" in user.phalanx("ls").stdout
    assert "2 nodes now, of 2 to 3" in user.phalanx("status", job.id).stdout
    assert json.loads(user.phalanx("scale", job.id, "--nodes", 3, "--json").stdout)["size"] == 3

    job.folder.attempt(3).batch_file.write_text('{"global_size": 9}')
    assert "among 2 ranks. These numbers of nodes fit it: 3." in user.refused("scale", job.id, "--nodes", 2)
    job.release()
    said = follower.communicate()[1]
    assert (follower.returncode, said.count("resizing: "), "attempt" in said) == (0, 2, False), said
    assert "3 -> 2 -> 3 nodes" in said
    status = job.status()
    assert [each["state"] for each in status["history"]] == ["resized", "resized", "succeeded"]
    assert (status["resizes"], status["seconds"]["recovery"], status["seconds"]["resizing"] > 0) == (2, 0, True)
    assert "attempt" not in job.why()
    assert "has ended (succeeded)" in user.refused("scale", job.id, "--nodes", 3)


def test_ranks_are_shown_on_the_nodes_that_they_run_on_after_a_spare_has_stepped_in(user):
    job = user.start("--nodes", 2, "--spares", 1, user.copy("gated.py"))
    until(lambda: any(each["is_ready"] for each in job.status()["idle_nodes"]), "a spare that is ready")
    assert "has a fixed size of 2 nodes" in user.refused("scale", job.id, "--nodes", 1)
    os.kill(job.agents()[0], signal.SIGKILL)
    job.await_output("is up", 2, attempt=2)
    nodes = [agent["node"] for agent in job.await_event("joined", 2)["agents"]]
    assert nodes != [0, 1]
    shown = job.logs()
    assert all(f"[node {node} rank {rank}] rank {rank} is up in attempt 2" in shown for rank, node in enumerate(nodes))
    assert " in place of node " in user.phalanx("logs", job.id).stderr
    with serving(user) as dashboard:
        layout = dashboard.call("GET", f"/runs/{job.id}")["layout"]
        assert [(each["node"], rank["rank"]) for each in layout for rank in each["ranks"]] == [
            (nodes[0], 0),
            (nodes[1], 1),
        ]
        assert "fixed size" in dashboard.call("POST", f"/runs/{job.id}/scale?nodes=1", status=400)["error"]
    assert user.phalanx("shell", job.id, "--", "printenv", "NODE_RANK").stdout == "0\n"
    job.release()
    job.wait()
    assert user.phalanx("shell", job.id, "--node", 2, "--", "echo", "here").stdout == "here\n"


def test_resume_takes_over_a_run_that_only_waits_once_the_new_launch_is_planned(user):
    user.env["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{uuid.uuid4()}" for _ in range(2))
    job = user.run("--nodes", 2, "--gpus-per-node", 1, "--", "sh", "-c", "test $NNODES = 1", code=1)
    holder = user.start("--gpus-per-node", 1, user.copy("gated.py"))
    holder.await_output("is up")
    user.phalanx("resume", job.id, "--detach")
    until(lambda: job.status()["state"] == "queued", "the run to wait")
    assert "may still be at work" in user.refused("resume", job.id)
    assert "needs 3 GPUs" in user.refused("resume", job.id, "--nodes", 3)
    assert job.status()["state"] == "queued"
    assert "cancelling the launch that waits" in user.phalanx("resume", job.id, "--nodes", 1).stderr
    assert [launch.result().state for launch in job.folder.launches()] == ["failed", "cancelled", "succeeded"]
    holder.cancel()
