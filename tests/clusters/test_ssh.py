"""What only a client behind SSH meets."""

import os
import re
import subprocess

import pytest
from clusters.lab import CLUSTER_HOME, LAB_DIR
from harness import PHALANX, until


def logins():
    return (LAB_DIR / "log/sshd.log").read_text().count("Accepted publickey")


def test_only_changed_files_are_sent(client):
    (client.project / "weights.bin").write_bytes(os.urandom(9_000_000))
    first = client.run(client.write("t.py", "print(1)"))
    second = client.run(client.write("t.py", "print(len(open('weights.bin', 'rb').read()))"))
    assert re.search(r"sent [\d.]+ MiB", first.stderr)
    assert float(re.search(r"sent ([\d.]+) KiB", second.stderr)[1]) < 32
    assert (second.work_dir / "weights.bin").read_bytes() == (client.project / "weights.bin").read_bytes()
    assert not list(client.home.glob("runs/*/launches/*/code.tar"))


def test_paths_are_the_clusters(client):
    (client.cluster_folder / "set.txt").write_text("on the cluster")
    client.write("data/x", "x" * 33 * 2**20)
    client.write(".env", "TOKEN=dummy-value")
    client.write(".gitignore", "data\n.env")
    script = client.write("t.py", "print(open('data/set.txt').read())")
    assert "nodes cannot see data on this machine" in client.refused("run", *client.on, "--link", "data", script)
    assert "data/ stays on this machine" in client.phalanx("run", *client.on, "--dry-run", script).stderr
    job = client.run("--link", f"data=~/{client.cluster_folder.name}", script)
    assert "on the cluster" in job.stdout
    assert "warning: the job starts without .env, which may hold keys and is never uploaded" in job.stderr
    assert b"dummy-value" not in job.folder.launch(1).code_archive.read_bytes()


def test_in_place_needs_a_folder_that_the_host_sees_too(client):
    client.run("--in-place", "--nodes", 2, "--", "touch made-$RANK")
    assert sorted(path.name for path in client.project.iterdir()) == ["made-0", "made-1"]
    # The client has a folder of its own at the path of the cluster's home.
    own = client.cluster_folder
    line = 'mkdir -p "$0" && cd "$0" && touch mine && "$@"'
    command = [*client.enter, "sh", "-c", line, own, *PHALANX, "run", *client.on, "--in-place", "--", "true"]
    refused = subprocess.run(command, env=client.env, capture_output=True, text=True)
    assert (refused.returncode, "--in-place needs the nodes to see" in refused.stderr) == (2, True)


@pytest.mark.alone
def test_all_commands_share_one_login_through_the_users_jump_host(client):
    wrapper = client.folder / "bin/ssh"
    wrapper.parent.mkdir()
    config = client.folder / "ssh_config"
    config.write_text(
        "Host inner\n HostName login\n ProxyJump gate\nHost gate\n HostName login\n"
        "Host *\n User root\n IdentityFile /etc/ssh/lab_user\n"
    )
    wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F "{config}" "$@"\n')
    wrapper.chmod(0o755)
    client.env["PATH"] = f"{wrapper.parent}:{client.env['PATH']}"
    client.host, before = "inner", logins()
    client.add_target("lab")
    job = client.run(client.write("t.py", "print('through')"))
    for command in (["status"], ["logs"], ["pull"], ["shell", job.id, "--", "true"], ["target", "ls"]):
        client.phalanx(*command)
    assert logins() - before == 2, "one at the jump host and one behind it"


@pytest.mark.alone
def test_a_dropped_link_fails_no_run_and_loses_no_line(client):
    script = client.write("t.py", "import gated; print(*range(1000), sep='\\n')")
    client.copy("gated.py")
    follower = client.spawn("run", *client.on, script)
    assert "is up" in follower.stdout.readline()
    job = client.only_job()
    subprocess.run(["ip", "-n", "slab-client", "address", "flush", "dev", "eth0"], check=True)
    try:
        client.hang_up()
        assert any("trying again" in line for line in follower.stderr)
        status = job.status()
        assert (status["state"], status["out_of_touch"]) == ("unknown", True)
        assert "Could not reach root@login" in client.refused("cancel", job.id)
        job.release()
        until(job.folder.launch(1).result, "the run to end meanwhile")
    finally:
        subprocess.run(["ip", "-n", "slab-client", "address", "add", "10.77.1.2/24", "dev", "eth0"], check=True)
    assert re.findall(r"\] (\d+)$", follower.stdout.read(), re.MULTILINE) == list(map(str, range(1000)))
    assert follower.wait() == 0


@pytest.mark.alone
def test_a_link_that_drops_while_sbatch_runs_submits_once(client):
    folder, profile = client.cluster_folder, CLUSTER_HOME / ".bash_profile"
    (folder / "sbatch").write_text(
        f'#!/bin/bash\n/usr/bin/sbatch "$@"; cd "{folder}"; touch submitted; until [ -e cut ]; do sleep 0.05; done\n'
    )
    (folder / "sbatch").chmod(0o755)
    profile.write_text(f'PATH="{folder}:$PATH"')
    try:
        follower = client.spawn("run", *client.on, client.write("t.py", "print('once')"))
        until((folder / "submitted").exists, "sbatch to have submitted")
        before = logins()
        client.hang_up()
        until(lambda: logins() > before, "the client to dial again")
        (folder / "cut").touch()
        assert (follower.communicate()[0].count("once"), follower.returncode) == (1, 0)
    finally:
        profile.unlink()
    assert len(client.slurm_jobs()) == 1


@pytest.mark.alone
def test_a_login_that_needs_a_person_is_not_tried_again_and_again(client):
    job = client.start(client.copy("gated.py"))
    follower = client.spawn("logs", "-f", job.id)
    assert "is up" in follower.stdout.readline()
    keys, log = LAB_DIR / "etc/ssh/lab_user.pub", LAB_DIR / "log/sshd.log"
    accepted = keys.read_text()
    try:
        keys.write_text("")
        client.hang_up()
        assert any("Permission denied" in line for line in follower.stderr)
        job.release()
        until(lambda: not client.slurm_jobs("R,CG"), "the run to end meanwhile")
        refusals = log.read_text().count("[preauth]")
    finally:
        keys.write_text(accepted)
    before = logins()
    assert job.status()["state"] == "succeeded"
    assert (follower.communicate()[0], follower.returncode) == ("[rank 0] finished\n", 0)
    assert (logins() - before, log.read_text().count("[preauth]")) == (1, refusals), "it rode on the user's own login"
