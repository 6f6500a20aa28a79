"""The manual against the product. clusters/test_manual.py has the pages that need a cluster."""

import json
import re
import shlex

import pandas
import pytest
import typer
from harness import ROOT, Job
from manual import ON_CLUSTERS, PAGES, TRAIN, blocks, commands, follow

from phalanx.cli.main import create_app
from phalanx.job.spec import JobSpec

CLI = typer.main.get_command(create_app())


def test_every_link_leads_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page


def test_the_readme_links_to_every_page():
    readme = PAGES["README"].read_text()
    assert [page.name for page in PAGES.values() if f"({page.relative_to(ROOT)})" not in readme] == ["README.md"]


def test_the_reference_has_every_command_and_key():
    pages = PAGES["commands"].read_text() + PAGES["options"].read_text()
    cells = " ".join(re.findall(r"^(?:\| `.*? \||## .*)", pages, re.MULTILINE))
    names = {*JobSpec.model_fields, *CLI.commands}
    names |= {name for group in CLI.commands.values() for name in getattr(group, "commands", ())}
    assert names - set(re.findall(r"\w+", cells)) == set()


def test_every_command_line_parses():
    for line in (line for page in PAGES for line in commands(page) if line.startswith("phalanx ")):
        command, words = CLI, shlex.split(line.partition(" > ")[0], comments=True)[1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("phalanx", words)


def test_no_page_has_examples_that_no_test_follows():
    with_examples = {page for page in PAGES if blocks(page, "(?:sh|python|yaml)")}
    followed_here = {"moving", "options", "storage", "dashboard", "gpus", "extending", "hydra", "elastic"}
    followed_here |= {"train", "checkpointer", "parquet", "http-api"}
    followed_here.add("notices")  # In test_notices.py, which has a server.
    followed_here.add("tutorial")  # By test_tutorial.py.
    followed_here |= {"lightning-hydra", "trainer", "accelerate", "ray-train"}  # By test_local_recipes.py.
    followed_here.add("runs")  # By test_managing_runs.py.
    assert with_examples == ON_CLUSTERS | followed_here


@pytest.mark.slow
def test_moving_and_the_job_file(user):
    user.write("train.py", TRAIN)
    user.write("download.py", "")
    assert "succeeded" in follow(user, commands("moving"))
    (job_file,) = blocks("options", "yaml", {"/datasets/mnist": user.folder, "gpus_per_node: 8": "cpu: true"})
    assert user.run(user.write("job.yaml", job_file)).status()["name"] == "mnist"


@pytest.mark.slow
@pytest.mark.root
def test_storage(user):
    user.write("train.py", "import os; open('/mnt/model.pt', 'w').write(os.environ['HF_TOKEN'])")
    follow(user, commands("storage"))
    assert (user.project / "model.pt").read_text() == "dummy-value"


@pytest.mark.slow
def test_the_training_loops(user):
    start = """
import torch
from phalanx import train
rows = train.get_dataset_shard("rows").iter_torch_batches(batch_size=256)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
schedule, loss = torch.optim.lr_scheduler.StepLR(optimizer, 1), sum(len(batch["x"]) for batch in rows)
loader = torch.utils.data.DataLoader([(0, 0)] * 512)
"""
    (plain,), (saving,) = (blocks(page, "python") for page in ("train", "checkpointer"))
    user.write("train.py", f"{start}{plain}print('took', len(loader))\n{saving}print('took', saver.steps)")
    pandas.DataFrame({"x": range(9)}).to_parquet(rows := user.folder / "rows.parquet")
    assert re.findall(r"took (\d+)", follow(user, commands("parquet", {"s3://bucket/rows": rows}))) == ["2", "20"]


@pytest.mark.slow
def test_elastic_size(user):
    user.copy("gated.py")
    user.write("train.py", "import os\nif 'PHALANX_MAX_WORLD_SIZE' in os.environ:\n    import gated")
    assert "trains on 2 nodes" in follow(user, commands("elastic", {"eos": "local"}))
    user.phalanx("cancel", "last")


@pytest.mark.slow
def test_trying_a_target(user):
    said = follow(user, commands("gpus", {"eos --gpus-per-node 8": "local"}))
    rows = dict(re.findall(r"^  ([\w-]+) +(.*)", said.partition("Check of the target local")[2], re.MULTILINE))
    assert float(rows["all-reduce"].split()[0]) > 0
    assert "NCCL were not tried" in rows["gpus"]
    assert rows["restart"].startswith("rank 1 was killed and named as the cause")
    assert "to the same weights" in rows["resume"]
    assert list(user.run_root.glob("[!.]*")) == []


@pytest.mark.slow
def test_a_target_whose_gpus_cannot_be_used_fails_its_check(user):
    user.env["CUDA_VISIBLE_DEVICES"] = "GPU-a,GPU-b"
    said = user.phalanx("target", "check", "local", "--gpus-per-node", 1, code=1).stdout
    assert "FAILED" in said
    assert "The check of local failed" in said


@pytest.mark.slow
def test_the_http_api(user):
    swaps = {"http://127.0.0.1:8642": "$ORIGIN", "eos": "local", "nvidia-smi": "true", "curl": "curl -s"}
    user.write("train.py", "pass")
    created, _ = json.JSONDecoder().raw_decode(follow(user, commands("dashboard") + commands("http-api", swaps)))
    assert Job(user, created["id"]).wait()["state"] == "succeeded"
    assert (user.storage / "demo/train.py").read_text() == "pass"
