"""Following the manual's examples, with a site's names swapped for those of a test."""

import contextlib
import json
import re
import shlex
import subprocess

from dashboard import serving
from harness import ROOT

PAGES = {page.stem: page for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md"))}
ON_CLUSTERS = {"README", "slurm", "ssh", "python", "launchers", "kubernetes", "ray", "lepton"}
ON_CLUSTERS |= {"environments", "batch-scripts"}
ON_CLUSTERS.add("torchtrainer")
ON_CLUSTERS |= {"batch-script", "ssh-hosts", "lightning-slurm", "lepton-pytorch", "ray-job", "nemo-run"}
TRAIN = """
    import torch
    from phalanx import train

    train.prepare_model(torch.nn.Linear(1, 1))
    train.report({"val_loss": 1.0})
    torch.save({}, "model.pt")
"""


def blocks(page, language, swaps=()):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
    for old, new in dict(swaps).items():
        found = [block.replace(old, str(new)) for block in found]
    return found


def commands(page, swaps=()):
    """Less those that install and log in, which the tests' own set-up has done."""
    lines = "".join(blocks(page, "sh", swaps)).replace("\\\n", "").splitlines()
    return [line for line in lines if not line.startswith(("pip ", "make ", "lep login"))]


def follow(user, lines):
    """Each line must succeed. Returns all that they printed."""
    printed = ""
    with contextlib.ExitStack() as running:
        for line in lines:
            if line.startswith("phalanx ui"):
                dashboard = running.enter_context(serving(user, *shlex.split(line, comments=True)[2:]))
                user.env |= {"TOKEN": dashboard.token, "ORIGIN": dashboard.origin}
                continue
            options = {"cwd": user.project, "env": user.env, "input": "dummy-value", "stderr": subprocess.STDOUT}
            done = subprocess.run([*user.enter, "bash", "-ec", line], stdout=subprocess.PIPE, text=True, **options)
            assert done.returncode == 0, f"{line}\n{done.stdout[-3000:]}"
            printed += done.stdout
    return printed


def states(user):
    return [run["state"] for run in json.loads(user.phalanx("ls", "--json").stdout)]


def missing_output(page, printed):
    """The lines of a page's `output` blocks that were not printed. Ids and numbers may differ, and ... is any text."""
    lines = [line.strip() for line in "".join(blocks(page, "output")).splitlines()]
    shown = _without_ids_and_numbers(printed)
    patterns = {line: re.escape(_without_ids_and_numbers(line)).replace(r"\.\.\.", ".*") for line in lines}
    return [line for line, pattern in patterns.items() if not re.search(pattern.replace(r"\ .*", ".*"), shown)]


def _without_ids_and_numbers(text):
    text = re.sub(r"\b(run|Run|resume|logs) [a-z0-9]{8}\b", r"\1 ID", text)
    return re.sub(r" +", " ", re.sub(r"\d+(\.\d+)?", "N", text))
