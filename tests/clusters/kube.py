"""Driving the Kubernetes lab, which `tests/clusters/run` has started."""

import fcntl
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import yaml
from harness import ROOT, User

LAB = str(Path(__file__).with_name("k8s-lab.sh"))
RUN = Path(os.environ.get("LABS", "/tmp"), "k8s-lab/run")
HUB = "10.77.0.1"
IMAGE, LOGIN, PASSWORD = f"{HUB}:5000/base:1", "lab", "lab-password"
GPU = "nvidia.com/gpu"
# torch comes from this machine. The image has only Debian's Python, which runs the agents.
BORROWED = sorted({sys.prefix, sys.base_prefix} - {"/usr"})
WITH_TORCH = {
    "spec": {
        "volumes": [{"name": f"lent-{n}", "hostPath": {"path": path}} for n, path in enumerate(BORROWED)],
        "containers": [
            {
                "name": "main",
                "volumeMounts": [{"name": f"lent-{n}", "mountPath": path} for n, path in enumerate(BORROWED)],
                "resources": {"requests": {"cpu": "50m"}},
            }
        ],
    }
}
# Each look starts a program, and the cluster needs the cores.
until = functools.partial(harness.until, pause=0.5)


def lab(*args):
    subprocess.run([LAB, *args], check=True, capture_output=True)


def kubectl(*args, input=None):
    """As the cluster's admin."""
    done = subprocess.run([LAB, "exec", "kubectl", *map(str, args)], input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def make(namespace, *objects):
    # PyYAML leaves a name such as 382e59 unquoted, and kubectl would read that as a number.
    documents = "".join(f"---\n{json.dumps(each)}\n" for each in objects)
    kubectl("create", "-n", namespace, "-f", "-", input=documents)


def offer(node, resource, amount):
    amounts = {resource: str(amount)}
    change = {"status": {"capacity": amounts, "allocatable": amounts}}
    kubectl("patch", "node", node, "--subresource=status", "-p", json.dumps(change))


def thing(kind, name, api="v1", **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}


def claim(namespace, name):
    """Its files are in RUN/shared/NAMESPACE-NAME."""
    wanted, volume = {"accessModes": ["ReadWriteMany"]}, f"{namespace}-{name}"
    (RUN / "shared" / volume).mkdir()
    place = {"hostPath": {"path": f"/var/lib/klab-shared/{volume}"}, "claimRef": {"namespace": namespace, "name": name}}
    return [
        thing("PersistentVolume", volume, spec={**wanted, **place, "capacity": {"storage": "1Gi"}}),
        thing("PersistentVolumeClaim", name, spec={**wanted, "resources": {"requests": {"storage": "1Gi"}}}),
    ]


def kubeconfig(namespace, optional_rights):
    """Of a user who has the documented Role in that namespace, and nothing else."""
    file = RUN / f"kubeconfig-{namespace}"
    with (RUN / f"{namespace}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if file.exists():
            return file
        text = (ROOT / "examples/kubernetes-role.yaml").read_text()
        role = yaml.safe_load(text if optional_rights else text.partition("# Optional")[0])
        binding = {
            "roleRef": {"kind": "Role", "name": role["metadata"]["name"]},
            "subjects": [{"kind": "ServiceAccount", "name": "user", "namespace": namespace}],
        }
        auths = json.dumps({"auths": {f"{HUB}:5000": {"username": LOGIN, "password": PASSWORD}}})
        make(
            namespace,
            thing("Namespace", namespace),
            thing("ServiceAccount", "user"),
            role,
            thing("RoleBinding", "user", role["apiVersion"], **binding),
            thing("Secret", "registry", type="kubernetes.io/dockerconfigjson", stringData={".dockerconfigjson": auths}),
            *claim(namespace, "home"),
        )
        config = json.loads((RUN / "kubeconfig").read_text())
        token = kubectl("create", "token", "user", "-n", namespace, "--duration=9h")
        config["users"][0]["user"] = {"token": token.strip()}
        config["contexts"][0]["context"]["namespace"] = namespace
        file.write_text(json.dumps(config))
    return file


class KubeUser(User):
    def __init__(self, folder, namespace="team", optional_rights=False):
        super().__init__(folder)
        self.namespace = namespace
        self.enter = ["nsenter", "--net=/run/netns/klab-hub"]
        self.env |= {"KUBECONFIG": str(kubeconfig(namespace, optional_rights)), "AWS_EC2_METADATA_DISABLED": "true"}
        # Pods have the volume at the path that it has here, so that tests can look into it.
        self.volume = RUN / f"shared/{namespace}-home"
        own = Path(tempfile.mkdtemp(dir=self.volume, prefix="scratch "))
        self.run_root, self.storage = own / "runs", own / "storage"
        self.on = ["--on", "lab"]
        self.add_target("lab")

    def add_target(self, name, *options, with_torch=True):
        patch = ["--pod-patch", json.dumps(WITH_TORCH)] if with_torch else []
        self.phalanx(
            *("target", "add", name, "--force", "--backend", "kubernetes", "--volume", f"home:{self.volume}"),
            *("--run-root", self.run_root, "--storage", self.storage, "--helper-image", IMAGE),
            *("--image", IMAGE, "--image-pull-secret", "registry", *patch),
            *("--env", f"STARTED_BY_TEST={self.folder}", "--env", f"PATH={sys.prefix}/bin:/usr/bin:/bin", *options),
        )

    def objects(self, kinds, *runs):
        selector = f"phalanx/run in ({','.join(runs)})"
        return json.loads(kubectl("get", kinds, "-n", self.namespace, "-l", selector, "-o", "json"))["items"]

    def pod(self, job, node):
        """The one that is running."""

        def find():
            running = [pod for pod in self.objects("pods", job.id) if pod["status"]["phase"] == "Running"]
            return next((pod for pod in running if pod["spec"]["hostname"].endswith(f"-{node}")), None)

        return until(find, f"a pod for node {node}")

    def finish(self):
        """Once a client has seen a run's end, nothing of it is left in the cluster."""
        runs = [path.name for path in self.home.glob("runs/[!.]*")] or ["none"]
        try:
            if self.objects("jobs", *runs):
                self.phalanx("ls")
            until(lambda: not self.objects("jobs,pods,services,secrets", *runs), "all objects to go", timeout=40)
        except AssertionError:
            kubectl("delete", "jobs", "-n", self.namespace, "-l", f"phalanx/run in ({','.join(runs)})")
            raise
        finally:
            super().finish()
