"""The recipes for Lightning with Hydra, Trainer, Accelerate and Ray Train's workflow, as a reader follows them."""

import json
import re
import shutil
import textwrap

import pytest
from harness import ROOT, Job, curve
from manual import blocks, commands, follow, missing_output

pytestmark = pytest.mark.slow


def follow_recipe(user, page):
    """Run a page's steps in a checkout, and check the output that it shows. Returns that output, and the runs."""
    shutil.copytree(ROOT / "examples", user.project / "examples", ignore=shutil.ignore_patterns("data", "results"))
    user.copy(".gitignore", ROOT)
    user.commit("A checkout")
    user.env["HF_HOME"] = str(user.folder / "hugging face")  # Away from this machine's own `accelerate config`.
    enter, *lines = (line for line in commands(page) if "--on slurm" not in line)
    user.project /= enter.removeprefix("cd ")
    printed = follow(user, lines)
    assert missing_output(page, printed) == []
    assert "phalanx: warning" not in printed
    assert user.git("status", "--porcelain") == ""
    return printed, [Job(user, run["id"]) for run in reversed(json.loads(user.phalanx("ls", "--json").stdout))]


def assert_quotes_its_script(page, script):
    (excerpt,), source = blocks(page, "python"), (ROOT / "examples" / script).read_text()
    assert excerpt in source or textwrap.indent(excerpt, "    ") in source


def assert_same_training(printed, clean, crashed, steps):
    assert [job.status()["attempts"] for job in (clean, crashed)] == [1, 2]
    assert [step for step, _ in curve(clean, "loss")] == list(steps)
    assert curve(crashed, "loss") == curve(clean, "loss")
    first, second = re.findall(r"rank 0\] .*world size 2: held-out accuracy ([\d.]+)%", printed)
    assert first == second
    assert float(first) > 90


def test_lightning_with_hydra(user):
    printed, (clean, crashed, *swept) = follow_recipe(user, "lightning-hydra")
    assert clean.printed(r"lr (\S+), world size 2") == ["0.02"]
    assert 0 < int(re.search(r"resuming from .*checkpoint-(\d+)", printed)[1]) <= 60
    assert_same_training(printed, clean, crashed, range(9, 115, 10))
    rates = {job.id: job.printed(r"lr (\S+), world size 1")[0] for job in swept}
    ranking = re.findall(r"^\d +(\S+) +\S+ +succeeded +(\w+)$", printed, re.MULTILINE)
    assert [(rate, rates[run]) for rate, run in ranking] == [("0.01", "0.01"), ("0.001", "0.001")]


def test_trainer(user):
    printed, (clean, crashed) = follow_recipe(user, "trainer")
    assert clean.printed(r"lr (\S+), world size 2") == ["0.01"]
    assert 0 < int(re.search(r"resuming from .*checkpoint-(\d+)", printed)[1]) <= 60
    assert_same_training(printed, clean, crashed, range(10, 121, 10))
    weights = "model/model.safetensors"
    assert (user.project / "results" / weights).read_bytes() == (clean.work_dir / weights).read_bytes()


def test_accelerate(user):
    assert_quotes_its_script("accelerate", "accelerate_digits.py")
    _, (job,) = follow_recipe(user, "accelerate")
    assert job.printed(r"epoch (\d): loss", attempt=2) == ["3", "4", "5"] * 2
    assert float(job.printed(r"world size 2: held-out accuracy ([\d.]+)%")[0]) > 90
    kept = curve(job, "loss")
    assert [step for step, _ in kept] == list(range(1, 116))
    # The steps that were repeated have the same losses, so the whole state was restored.
    reports = json.loads(user.phalanx("metrics", job.id, "--json").stdout)
    redone = {(each["step"], each["metrics"]["loss"]) for each in reports if each["redone"]}
    assert len(redone) > 1
    assert redone < set(kept)


def test_ray_trains_workflow(user):
    assert_quotes_its_script("ray-train", "torch_trainer_digits.py")
    printed, (job,) = follow_recipe(user, "ray-train")
    assert (len(job.ranks()), job.status()["attempts"]) == (2, 2)
    assert job.printed(r"resuming after epoch (\d)") == ["2"]
    assert [epoch for _, epoch in curve(job, "epoch")] == [1, 2, 3, 4, 5]
    reported, loaded = re.findall(r"^last .* accuracy ([\d.]+)%", printed, re.MULTILINE)
    assert reported == loaded
    assert float(loaded) > 90
