"""What the spec makes of the declared options."""

import pytest

from phalanx.errors import PhalanxError
from phalanx.job import jobfile
from phalanx.job.options import OPTIONS
from phalanx.job.spec import BadValues, JobSpec, build, checked_keys, with_flags


def test_an_options_help_is_the_docstring_below_it():
    assert OPTIONS["procs_per_node"].help == "Ranks on each node. Default: one per GPU, or 1 without GPUs."
    assert OPTIONS["qos"].help == "Slurm's QOS."


@pytest.mark.parametrize(
    ("backend", "honoured"),
    [
        ("slurm", {"partition", "reservation"}),
        ("kubernetes", {"node_group", "priority", "queue", "resources"}),
        ("lepton", {"reservation", "node_group", "priority", "can_preempt"}),
        ("ray", {"resources"}),
        ("local", set()),
    ],
)
def test_a_backend_honours_its_own_keys_and_those_that_are_declared_for_it_too(backend, honoured):
    keys = {"partition", "reservation", "node_group", "priority", "queue", "resources", "can_preempt"}
    assert keys - set(JobSpec.keys_of_other_backends(backend)) == honoured


@pytest.mark.parametrize(("typed", "nodes"), [("2:3", "2:3"), ("[2, 3]", "2:3"), ("3:3", 3), ("'4'", 4)])
def test_a_job_files_range_of_nodes_is_not_read_in_base_60(typed, nodes):
    assert checked_keys(jobfile.parse(f"nodes: {typed}".encode(), "job.yaml").values, str) == {"nodes": nodes}


def test_a_refusal_names_a_misspelt_key_first_and_holds_every_fault():
    with pytest.raises(BadValues, match=r"^in comand: unknown key. Did you mean command\?") as refusal:
        build({"comand": "true", "nodes": 0}, "in {}".format)
    assert refusal.value.faults.keys() == {"comand", "command", "nodes"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"nodes": "3:2"}, "nodes: a range is MIN:MAX, so write 2:3"),
        ({"nodes": "2-3"}, "nodes: should be a whole number, or a range such as 2:4, not 2-3"),
        ({"grace": float("inf")}, "grace: should be a finite number, not inf"),
        ({"time": float("nan")}, "time: should be a finite number, not nan"),
        ({"hang_timeout": "0"}, "hang_timeout: should be greater than 0, not 0.0"),
        ({"env": {"A": "\0"}}, "env: it holds a NUL character, which no program can be given"),
    ],
)
def test_a_value_that_no_job_could_use_is_refused(values, message):
    with pytest.raises(PhalanxError) as refusal:
        checked_keys(values, str)
    assert str(refusal.value) == message


def test_keys_without_a_command_come_back_in_their_normal_form():
    assert checked_keys({"grace": "1m", "env": ["A=1"]}, str) == {"grace": 60, "env": {"A": "1"}}


def test_a_flag_that_was_not_given_changes_nothing_and_a_zero_does():
    base = {"command": "true", "nodes": 2, "max_restarts": 3, "modules": ["a"]}
    spec = with_flags(base, {"nodes": None, "modules": [], "max_restarts": 0})
    assert (spec.nodes, spec.modules, spec.max_restarts) == (2, ["a"], 0)
