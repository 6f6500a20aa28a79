"""`--on allocation`, inside real allocations of salloc and sbatch. Only the login host and the nodes can be in one."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import psutil
import pytest
from clusters.lab import TELL, LabUser, environments, on_login, show
from harness import Job, until
from manual import blocks

SAVES_WHEN_TOLD = """
    import os, pathlib, signal, sys, time

    def save(*_):
        pathlib.Path(f"state-{os.environ['RANK']}.pt").touch()
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    if not os.path.exists("state-0.pt"):
        print("is up on", os.environ["SLURMD_NODENAME"])
        time.sleep(600)
    print("resumed in job", os.environ["SLURM_JOB_ID"])
"""


class Holder(LabUser):
    """A user of the login host who gets allocations."""

    def __init__(self, folder):
        super().__init__(folder, over_ssh=False)
        self.on, self.run_root = ["--on", "allocation"], self.home / "runs"
        self.copy("gated.py")
        self.write("saves.py", SAVES_WHEN_TOLD)

    @contextlib.contextmanager
    def salloc(self, *options):
        """Meanwhile, the user's commands have the variables of salloc's shell. Yield the job's id."""
        shell = [sys.executable, "-uc", f"{TELL}; import sys; sys.stdin.read()"]
        outside, pipe = self.env, subprocess.PIPE
        command = [*self.enter, "salloc", "--quiet", *options, *shell]
        with subprocess.Popen(command, env=outside, cwd=self.cluster_folder, stdin=pipe, stdout=pipe) as salloc:
            self.env = json.loads(salloc.stdout.readline())
            try:
                yield self.env["SLURM_JOB_ID"]
            finally:
                self.env = outside

    def sbatch(self, script, *options):
        header, body = re.fullmatch(r"((?:#.*\n)*)((?s:.*))", script).groups()
        self.write("job.sbatch", f"#!/bin/bash\n{header}cd '{self.project}'\n{body}")
        command = [*self.enter, "sbatch", "--parsable", "--open-mode=append", *options, self.project / "job.sbatch"]
        return subprocess.check_output(command, env=self.env, cwd=self.cluster_folder, text=True).strip()

    def output_at_end(self, job_id):
        until(lambda: job_id not in self.slurm_jobs("PD,R,CG"), "the batch job to end", pause=0.2)
        return (self.cluster_folder / f"slurm-{job_id}.out").read_text()

    def on_node(self, host, *args):
        """Run a command on another host, outside any allocation."""
        env = {name: value for name, value in self.env.items() if not name.startswith("SLURM")}
        return self.phalanx(*args, env=env | {"LAB_HOST": host}).stdout


@pytest.fixture
def holder(tmp_path):
    yield (user := Holder(tmp_path))
    user.finish()


def steps(job_id):
    return on_login("squeue", "--noheader", "--steps", f"--jobs={job_id}", "--format=%j").split()


def python_process(user, word, other=""):
    """Find the user's oldest Python that has `word` among its arguments, and lacks `other`."""
    found = []
    for process in user.processes():
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("python") and word in process.cmdline() and other not in process.cmdline():
                found.append(process)
    return min(found, key=psutil.Process.create_time)


def test_runs_share_what_salloc_holds_and_leave_the_job_alone(holder):
    assert "salloc --nodes" in holder.refused("run", *holder.on, "gated.py")
    with holder.salloc("--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2", "--gpus-per-task=1") as job_id:
        for option, wanted, held in (
            ("--nodes=3", "3 nodes", "2 nodes"),
            ("--gpus-per-node=3", "3 GPUs a node", "2"),
            ("--cpus-per-proc=3", "6 CPUs a node", "4"),
            ("--memory=5G", "5G of memory a node", "4G"),
        ):
            refusal = holder.refused("run", *holder.on, option, "gated.py")
            assert f"needs {wanted}, and the allocation (Slurm job {job_id}) has {held}." in refusal
        for on in ([], ["--on", "slurm"]):
            assert "--on allocation starts" in holder.phalanx("run", *on, "--dry-run", "gated.py").stdout
        in_a_run = holder.env | {"PHALANX_RUN_ID": "outer"}
        assert "--on allocation" not in holder.phalanx("run", "--dry-run", "gated.py", env=in_a_run).stdout

        halves = [holder.start("--gpus-per-node", "1", "gated.py") for _ in range(2)]
        for half in halves:
            half.await_output("is up", 2)
        tell = ("--node", "1", "--", "printenv", "CUDA_VISIBLE_DEVICES")
        assert len({holder.on_node("node3", "shell", half.id, *tell) for half in halves}) == 2
        assert "gated.py" in holder.on_node("node3", "stacks", halves[0].id)

        waiting = holder.start("gated.py")
        until(waiting.folder.launch(1).waiting_file.exists, "the run to find no room")
        status = json.loads(holder.on_node("node3", "status", waiting.id, "--json"))
        assert (status["state"], status["job_id"]) == ("queued", job_id)
        assert f"run {halves[0].id}" in status["reason"]
        assert "was cancelled" in holder.on_node("node3", "cancel", waiting.id)

        halves[0].cancel()
        halves[1].release()
        assert [halves[0].wait(130)["state"], halves[1].wait()["state"]] == ["cancelled", "succeeded"]
        failed = holder.run("--partition", "other", "--", "sh", "-c", "exit 7", code=7)
        assert "has no use for partition" in failed.stderr
        sweep = ("--nodes", "1", "--gpus-per-node", "1", "--sweep", "i=1,2,3,4,5", "--", "true")
        assert "5 tasks, 4 at a time" in holder.phalanx("run", *holder.on, *sweep).stderr
        until(lambda: not steps(job_id), "the steps to end")
        assert (show(job_id)["JobState"], show(job_id)["Restarts"]) == ("RUNNING", "0")


def test_a_batch_script_with_only_its_launch_line_replaced(holder):
    script = f"""
        srun phalanx run --on allocation gated.py
        phalanx run --on allocation -- python -c '{TELL}'
        phalanx run --on allocation --nodes 1 -- sh -c 'exit 3'
    """
    shape = ("--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2", "--gpus-per-task=1")
    job_id = holder.sbatch(script, *shape, "--job-name=mine", "--array=4")
    until(lambda: show(job_id)["JobState"] == "FAILED", "the batch job to end", pause=0.2)
    assert show(job_id)["ExitCode"] == "3:0"
    assert (holder.cluster_folder / f"slurm-{job_id}_4.out").read_text().count("which would be 4 runs") == 4
    _, first = json.loads(holder.phalanx("ls", "--json").stdout)
    ranks = environments(Job(holder, first["id"]))
    assert [rank["SLURM_PROCID"] for rank in ranks] == ["0", "1", "2", "3"]
    assert len({rank["SLURMD_NODENAME"] for rank in ranks}) == 2
    for rank in ranks:
        assert (rank["SLURM_JOB_NAME"], rank["SLURM_ARRAY_TASK_ID"], rank["SLURM_JOB_ID"]) == ("mine", "4", job_id)
        assert (rank["WORLD_SIZE"], len(rank["CUDA_VISIBLE_DEVICES"].split(","))) == ("4", 2)


def test_the_manuals_script(holder):
    holder.write("train.py", "open('model.pt', 'w')")
    (script,) = blocks("salloc", "bash", {"--gpus-per-node=8": "--gpus-per-node=1"})
    assert "2 nodes x 1 rank, 1 GPU a node" in holder.output_at_end(holder.sbatch(script))
    assert (holder.project / "final.pt").exists()


def test_a_run_ends_with_its_allocation_and_resumes_in_a_shell_on_a_node(holder):
    job_id = holder.sbatch("phalanx run --on allocation saves.py", "--nodes=2")
    (job := holder.only_job()).await_output("is up", 2)
    assert job.status()["state"] == "running"
    on_login("scancel", job_id)
    holder.output_at_end(job_id)
    assert job.wait(130)["state"] == "cancelled"
    assert f"run `phalanx resume {job.id}` there" in holder.refused("resume", job.id)

    # srun's own step holds all that the job has, as under `srun --pty bash`.
    resume = [*holder.enter, "srun", "--nodes=1", "phalanx", "resume", job.id]
    done = subprocess.run(resume, env=holder.env, cwd=holder.cluster_folder, capture_output=True, text=True)
    assert (done.returncode, "resumed in job" in done.stdout) == (0, True), done.stderr
    assert re.search(r"as job (\d+)", done.stderr)[1] != job_id


def test_lost_agents_are_replaced_and_a_cancelled_step_is_not(holder):
    with holder.salloc("--nodes=2") as job_id:
        job = holder.start("--nodes", "1", "--grace", "1", "saves.py")
        (first,) = job.await_output(r"is up on (\w+)")
        job.await_event("running")
        agent = python_process(holder, "--slurm", other="step-controller")
        for process in [agent, *agent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert job.await_output(r"is up on (\w+)", attempt=2) != [first]
        on_login("scancel", *on_login("squeue", "--noheader", "--steps", f"--jobs={job_id}", "--format=%i").split())
        assert "step was cancelled" in job.wait(130)["reason"]

        follower = holder.spawn("run", *holder.on, "--name", "followed", "gated.py")
        assert "is up" in follower.stdout.readline()
        python_process(holder, "followed").send_signal(signal.SIGINT)
        assert "was cancelled" in follower.communicate()[1]

        # Nobody is left to record this one's end.
        (job := holder.start("gated.py")).await_output("is up", 2)
        python_process(holder, "step-controller").kill()
        assert job.status()["state"] == "running"
    assert f"Slurm job {job_id}" in job.wait(130)["reason"]


@pytest.mark.long
def test_ranks_save_before_the_time_limit_and_the_script_goes_on(holder):
    job_id = holder.sbatch('phalanx run --on allocation saves.py; echo "it gave $?"', "--nodes=2", "--time=1")
    output, job = holder.output_at_end(job_id), holder.only_job()
    assert "it gave 143" in output
    assert f"`phalanx resume {job.id}` inside another allocation" in output
    assert (job.status()["cause"]["kind"], len(list(job.work_dir.glob("state-*")))) == ("allocation_ended", 2)
    assert (show(job_id)["JobState"], show(job_id)["Restarts"]) == ("COMPLETED", "0")


@pytest.mark.long
def test_a_requeued_script_goes_on_in_place(holder):
    job_id = holder.sbatch("phalanx run --on allocation --in-place saves.py", "--nodes=2")
    (job := holder.only_job()).await_output("is up", 2)
    on_login("scontrol", "requeue", job_id)
    assert "resumed in job" in holder.output_at_end(job_id)
    assert job.status()["cause"]["message"].endswith("was requeued")
