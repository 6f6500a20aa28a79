"""Jobs in real Podman containers, from a private registry in a network with no route out."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from harness import until
from images import make_tree

IMAGE = "127.0.0.1:5000/tiny:1"
needs_podman = pytest.mark.skipif(
    not all(map(shutil.which, ("podman", "runc", "docker-registry", "htpasswd"))), reason="needs Podman: see .ci/run"
)


@pytest.fixture
def with_registry(user, tmp_path_factory):
    """The user has a Podman of their own with no images, and the registry has IMAGE behind a password."""
    own = tmp_path_factory.mktemp("podman")
    files = {
        "CONTAINERS_CONF": "[containers]\ndefault_ulimits=[]\n"
        f'[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\nevents_logger="none"\ntmp_dir="{own}/tmp"',
        "CONTAINERS_STORAGE_CONF": f'[storage]\ndriver="vfs"\ngraphroot="{own}/images"\nrunroot="{own}/run"',
        "CONTAINERS_REGISTRIES_CONF": '[[registry]]\nlocation="127.0.0.1:5000"\ninsecure=true',
        "REGISTRY": f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {own}/registry}}}}\n"
        f"http: {{addr: '127.0.0.1:5000'}}\nauth: {{htpasswd: {{realm: lab, path: {own}/logins}}}}",
    }
    for name, text in files.items():
        (own / name).write_text(text)
    user.env |= {name: str(own / name) for name in files if name != "REGISTRY"}
    subprocess.run(["htpasswd", "-Bbc", own / "logins", "me", "dummy-password"], check=True, capture_output=True)
    with (own / "log").open("w") as log:
        serve = f"ip link set lo up; exec docker-registry serve {own}/REGISTRY"
        server = subprocess.Popen(["unshare", "--net", "sh", "-ec", serve], stdout=log, stderr=log)
    try:
        until(lambda: "listening on" in (own / "log").read_text(), "the registry")
        user.enter = ["nsenter", f"--net=/proc/{server.pid}/ns/net"]
        push = f"tar -C {make_tree(own / 'tree')} -c . | podman import -c 'ENV PATH=/usr/bin:/bin' - {IMAGE}"
        push += f" && podman push --creds me:dummy-password {IMAGE} && podman rmi {IMAGE}"
        subprocess.run([*user.enter, "sh", "-ec", push], env=user.env, check=True)
        yield user
        assert subprocess.check_output(["podman", "ps", "--all", "--quiet"], env=user.env) == b""
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
@pytest.mark.root
@needs_podman
def test_a_job_in_a_private_image_with_a_mount_a_secret_and_a_lost_node(with_registry):
    user = with_registry
    script = """
        import os, shutil, signal, socket, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        seen = open("/etc/image-name").read(), open("/mnt/set.txt").read(), os.access("/mnt", os.W_OK)
        print(*seen, shutil.disk_usage("/dev/shm").total // 2**30, os.environ["TOKEN"], os.environ["FROM_SETUP"])
        print("peer", socket.gethostbyname(os.environ["WORKER_ADDRS"]))
        print("linked", open(".env").read())
        open(os.environ["PHALANX_STORAGE"] + "/kept", "w")
        import gated
    """
    user.copy("gated.py")
    user.write(".gitignore", user.write(".env", "A=1"))
    user.phalanx("storage", "upload", user.write("set.txt", "rows"), "/data/")
    assert "needs --image-pull-secret" in user.refused("run", "--image", IMAGE, user.write("t.py", script))
    user.set_secret("login", "me:dummy-password")
    user.set_secret("TOKEN", "dummy-token")
    options = ["--image-pull-secret", "login", "--shm-size", "3G", "--mount", "/data:/mnt:ro", "--secret", "TOKEN"]
    job = user.start(
        "--nodes", 2, "--lepton-env", "--image", IMAGE, *options, "--setup", "export FROM_SETUP=yes", "t.py"
    )
    job.await_output("is up", 2)
    assert job.printed(r"\| (tiny.*)") == ["tiny rows False 3 *** yes"] * 2
    assert job.printed("peer (.*)") == ["127.0.0.1"] * 2
    assert job.printed("linked (.*)") == ["A=1"] * 2
    entered = user.phalanx("shell", job.id, "--node", 1, "--", "sh", "-c", "cat /etc/image-name; echo $FROM_SETUP")
    assert entered.stdout == "tinyyes\n"

    def shim(node):
        return next(each for each in user.processes() if f"--node={node}" in each.cmdline() and "python" in each.name())

    shim(1).send_signal(signal.SIGTERM)
    job.await_output("is up", 2, attempt=2)
    assert job.printed("saved", attempt=1) == ["saved"] * 2
    shim(0).kill()
    job.await_output("is up", 2, attempt=3)
    job.release()
    assert [each["cause"] and each["cause"]["kind"] for each in job.wait()["history"]][::2] == ["preempted", None]
    assert (os.listdir(user.run_root / ".secrets"), (user.storage / "kept").exists()) == ([], True)
    assert (
        user.driver(f"print(px.run(lambda: open('/etc/image-name').read(), here(container_image='{IMAGE}')))")
        == "tiny\n"
    )
    assert json.loads(user.phalanx("status", "--json").stdout)["state"] == "succeeded"
