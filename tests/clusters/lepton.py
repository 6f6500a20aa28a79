"""A Lepton workspace that is really `phalanx ui --lepton-api` on the Kubernetes lab. Nothing has a route out."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from clusters.kube import IMAGE, KubeUser
from dashboard import serving
from harness import ROOT, User


class LeptonUser(User):
    cannot = ("files", "shell", "stacks")

    def __init__(self, folder):
        super().__init__(folder)
        self.provider = KubeUser(folder / "provider")
        self.provider.storage.mkdir()
        self._cleanup = contextlib.ExitStack()
        self.server = self._cleanup.enter_context(serving(self.provider, "--lepton-api", "lab"))
        self.enter, self.on = self.provider.enter, ["--on", "lab"]
        self.run_root, self.storage = self.provider.storage / "runs", self.provider.storage / "area"
        (cache := folder / "lep").mkdir()
        (cache / "latest_version_check").write_text(str(time.time()))
        self.env |= {"LEPTON_CACHE_DIR": str(cache), "AWS_EC2_METADATA_DISABLED": "true", "COLUMNS": "250"}
        self.use(f"{self.server.origin}/lepton")

    def use(self, url, *options):
        self.env |= {"LEPTON_WORKSPACE_ID": "phalanx", "LEPTON_WORKSPACE_TOKEN": self.server.token}
        self.env["LEPTON_WORKSPACE_URL"] = self.url = url
        self.phalanx(
            *("target", "add", "lab", "--force", "--backend", "lepton", "--mount", f"/:{self.provider.storage}"),
            *("--run-root", self.run_root, "--storage", self.storage, "--image", IMAGE),
            *("--shape", "cpu.small", "--node-group", "lab", "--env", f"STARTED_BY_TEST={self.folder}"),
            *("--env", f"PATH={sys.prefix}/bin:/usr/bin:/bin", *options),
        )

    def through_proxy(self, *faults):
        """Returns a function that gives the requests so far."""
        log = self.folder / "requests.jsonl"
        command = [*self.enter, sys.executable, Path(__file__).with_name("lepton_proxy.py"), self.server.origin, log]
        proxy = self._cleanup.enter_context(subprocess.Popen([*command, *faults], stdout=subprocess.PIPE, text=True))
        self._cleanup.callback(proxy.kill)
        self.use(f"http://127.0.0.1:{int(proxy.stdout.readline())}/lepton")
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    def tool(self, environment, program, *args, code=0):
        """One of Lepton's or NeMo-Run's own."""
        folder = ROOT / ".tools" / environment / "bin"
        env = self.env | {"PATH": f"{folder}{os.pathsep}{self.env['PATH']}", "NEMORUN_HOME": str(self.folder / "nemo")}
        command = [*self.enter, folder / program, *map(str, args)]
        done = subprocess.run(command, cwd=self.project, env=env, capture_output=True, text=True, input="")
        assert done.returncode == code, f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done.stdout + done.stderr

    def lepton_jobs(self):
        return json.loads(self.provider.phalanx("ls", "--json").stdout)

    def finish(self):
        try:
            self._cleanup.close()
            for job in self.lepton_jobs():
                self.provider.phalanx("cancel", "--force", job["id"])
        finally:
            self.provider.finish()
            super().finish()
