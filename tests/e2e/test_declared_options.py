"""An option is declared once. All else that users see of it follows from the declaration."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import reference
from harness import ROOT
from manual import blocks

from phalanx.job.options import OPTIONS

WARM_UP = blocks("extending", "python")[0].splitlines()[0]
LICENCES = 'licences: list[str] = option("NAME", TARGET, adds=True)'
SETTING = 'certificate: str | None = option("FILE")'


def python(user, code):
    done = subprocess.run([sys.executable, "-c", code], env=user.env, cwd=user.project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def declare(user):
    """Gives the user a copy of Phalanx, and returns a function that adds one declaration to it."""
    source = user.folder / "src"
    shutil.copytree(ROOT / "src/phalanx", source / "phalanx")
    user.env["PYTHONPATH"] = f"{source}:{ROOT / 'tests'}"

    def add(path, before, line, help="Wait first."):
        file = source / "phalanx" / path
        declaration = f'    {line}\n    """{help}"""\n'
        file.write_text(file.read_text().replace(f"    {before}: ", f"{declaration}    {before}: ", 1))

    return add


def test_a_declaration_gives_an_option_its_flag_key_parameter_field_and_row_and_takes_it_to_the_nodes(user, declare):
    declare("job/options.py", "grace", WARM_UP)

    def for_nodes(*arguments):
        return json.loads(user.phalanx("run", "--dry-run", "--json", *arguments).stdout)["job"]["options"]["warm_up"]

    for command in ("run", "resume"):
        assert "--warm-up TIME Wait first." in " ".join(user.phalanx(command, "--help").stdout.split())
    assert for_nodes("--", "true") == 5
    assert for_nodes(user.write("job.yaml", "command: 'true'\nwarm_up: 1m")) == 60
    assert for_nodes("job.yaml", "--warm-up", "2m") == 120
    assert "--warm-up: 'soon' is not a length of time" in user.refused("run", "--warm-up", "soon", "--", "true")

    assert "warm_up" in python(user, "import inspect, phalanx; print(inspect.signature(phalanx.SlurmExecutor))")
    python(user, "import phalanx as px; px.run(px.Script('true'), executor=px.LocalExecutor(warm_up='3m'))")
    read_as_an_agent_does = "from phalanx.runs.find import find; print(find('last').launch.job().options['warm_up'])"
    assert python(user, read_as_an_agent_does) == "180.0\n"

    form = python(user, "from phalanx.web import create; print(create.list_fields().body.decode())")
    assert json.loads(form)["warm_up"]["label"] == "Warm-up"
    page = python(user, "import reference; print(*reference.current_pages().values())")
    assert "| `warm_up` | `--warm-up TIME` | Wait first. |" in page


def test_a_backends_own_option_and_setting_are_declared_in_its_folder(user, declare):
    declare("backends/slurm/options.py", "qos", LICENCES)
    declare("backends/ray/options.py", "address", SETTING)
    user.phalanx("target", "add", "desk", "--backend", "local", "--licence", "a")
    assert "licences" in user.phalanx("run", "--dry-run", "--on", "desk", "--licence", "b", "--", "true").stderr
    assert "no use for --certificate" in user.refused("target", "add", "x", "--backend", "local", "--certificate", "c")
    on_ray = ("--backend", "ray", "--address", "http://127.0.0.1:1", "--run-root", user.folder)
    user.phalanx("target", "add", "x", *on_ray, "--certificate", "c")

    def parameters(executor):
        return python(
            user, f"import inspect, phalanx; print(*inspect.signature(phalanx.{executor}).parameters)"
        ).split()

    assert "licences" in parameters("SlurmExecutor")
    assert "licences" not in parameters("LocalExecutor")
    assert "certificate" in parameters("RayExecutor")


def test_an_option_without_help_is_named(user, declare):
    declare("job/options.py", "grace", WARM_UP, help="")
    assert "Limits.warm_up needs its help" in user.phalanx("run", "--help", code=1).stderr


def test_an_option_must_say_whether_a_resume_may_change_it(user, declare):
    declare("job/options.py", "grace", "loud: bool = option()")
    assert "Can `resume` safely change loud?" in user.phalanx("run", "--help", code=1).stderr


def test_the_reference_is_current():
    for page, text in reference.current_pages().items():
        assert page.read_text() == text, "run `python tests/reference.py`"


def test_help_lists_the_common_options_first_and_every_other_once(user):
    shown = user.phalanx("run", "--help").stdout
    common = shown.partition("Common options:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^  (--[\w-]+)", common, re.MULTILINE)[:3] == ["--on", "--nodes", "--gpus-per-node"]
    assert shown.index("Common options:") < shown.index("Restarts and timeouts:") < shown.index("Slurm:")
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+(?:, --[\w-]+)?)", shown, re.MULTILINE)
    flags = ", ".join(listed).split(", ")
    assert [key for key, option in OPTIONS.items() if option.commands and flags.count(option.flag) != 1] == []


def test_flags_need_no_pydantic_and_reading_runs_needs_no_declaration(user):
    assert (
        "pydantic" not in python(user, "import sys, phalanx.cli.run, phalanx.cli.target; print(*sys.modules)").split()
    )
    loaded = python(user, "import sys, phalanx.cli.ls, phalanx.cli.logs, phalanx.runs.find; print(*sys.modules)")
    assert "phalanx.job.options" not in loaded.split()


@pytest.mark.slow
def test_options_with_a_label_are_on_the_dashboards_form(user, declare):
    from dashboard import browsing, fill, serving, visit
    from playwright.sync_api import expect

    declare("job/options.py", "grace", WARM_UP)
    declare("job/options.py", "grace", 'tags: list[str] = option("TAG", RESUME, label="Tags", adds=True)')
    declare("job/options.py", "grace", 'loud: bool = option(commands=RESUME, label="Loud")')
    with serving(user) as dashboard, browsing(dashboard) as page:
        visit(page, "Create job")
        fill(page, Command="true", Tags="a\nb", **{"Warm-up": "soon"})
        expect(page.get_by_label("Warm-up")).to_have_accessible_description(re.compile("not a length of time"))
        fill(page, **{"Warm-up": "1m"})
        page.get_by_label("Loud").select_option("true")
        expect(page.get_by_label("Command line")).to_contain_text("--warm-up 1m \\ --tag a \\ --tag b \\ --loud")
