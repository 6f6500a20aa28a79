"""Unchanged Lightning and Trainer scripts: their curves, their saves and their resumes."""

import json
import os
import signal

import pytest
from harness import curve

pytestmark = pytest.mark.slow

SCRIPTS = {
    "lightning": ("lightning_plain.py", {"max_epochs": 6, "accumulate_grad_batches": 2}, "val_loss"),
    "trainer": ("trainer_plain.py", {"num_train_epochs": 6, "gradient_accumulation_steps": 2}, "eval_loss"),
}
"""On two ranks, each takes 12 steps."""
SAVE_ALWAYS = ("--checkpoint-every", "0.000001")
"""A fast machine makes a step of these scripts in less than a millisecond."""


def start(user, script, *options, faults="none", settings):
    user.copy("framework_faults.py")
    each = map(json.dumps, settings if isinstance(settings, list) else [settings])
    return user.start("-e", f"FAULTS={faults}", *options, user.copy(script), *each)


def steps(job, attempt):
    return sorted(set(map(int, job.printed(r"made step (\d+)", attempt))))


@pytest.mark.parametrize("framework", SCRIPTS)
def test_a_script_that_is_killed_again_and_again_ends_as_a_clean_run(user, framework):
    script, settings, validation = SCRIPTS[framework]

    clean = start(user, script, "--procs-per-node", 2, settings=settings)
    options = ("--procs-per-node", 2, "--max-restarts", 30, *SAVE_ALWAYS)
    job = start(user, script, *options, faults="after_save,full_disk,in_save,after_save", settings=settings)
    status = job.wait()
    assert clean.wait()["warnings"] == []
    assert job.printed("ended with .*") == clean.printed("ended with .*") != []
    assert status["attempts"] > 5
    assert ["No space left on device); the job runs on" in each for each in status["warnings"]] == [True]
    assert (status["steps"]["kept"], status["steps"]["goodput"] > 0) == (12, True)
    for name, points in (("loss", 12), (validation, 6)):
        assert curve(job, name) == curve(clean, name)
        assert len(curve(job, name)) == points
    assert curve(job, "train/loss") == [], "Trainer's copy for TensorBoard is left out"
    assert len(list(job.folder.checkpoint_dir.glob("training-1.0/*"))) == 2, "old and unfinished saves are gone"


@pytest.mark.parametrize(
    ("framework", "options"), [("lightning", "--stop-signal=USR1"), ("trainer", "--checkpoint-every=1h")]
)
def test_a_script_that_is_told_to_stop_saves_and_loses_no_step(user, framework, options):
    script, settings, _ = SCRIPTS[framework]
    job = start(user, script, "--procs-per-node", 2, options, faults="slow,none", settings=settings)
    job.await_output("made step 1")
    os.kill(job.agents()[0], signal.SIGTERM)
    status = job.wait()
    assert [each["cause"] and each["cause"]["kind"] for each in status["history"]] == ["preempted", None]
    assert (status["steps"]["kept"], status["steps"]["redone"], status["warnings"]) == (12, 0, [])
    assert f"saved step {steps(job, 1)[-1]} before stopping" in job.logs() + str(job.folder.attempt(1).events())
    assert len(curve(job, "loss")) == 12


def test_lightning_with_max_steps_resumes_from_an_epochs_end_as_a_clean_run(user):
    settings = {"max_steps": 12}  # An epoch has 4.
    clean = start(user, "lightning_plain.py", "--procs-per-node", 2, settings=settings)
    options = ("--procs-per-node", 2, "--max-restarts", 1, "--checkpoint-every", "1h")
    job = start(user, "lightning_plain.py", *options, faults="at_6,none", settings=settings)
    assert (job.wait()["steps"]["redone"], clean.wait()["attempts"]) == (2, 1)
    assert job.printed("ended with .*") == clean.printed("ended with .*") != []
    assert curve(job, "loss") == curve(clean, "loss")


def test_a_restart_from_step_0_says_so_and_its_remedy_takes_up_the_scripts_own_checkpoint(user):
    trainings = [{"max_epochs": 1, "default_root_dir": "first"}, {"max_epochs": 3}]
    job = start(user, "lightning_plain.py", "--max-restarts", 1, faults="at_12,at_20,none", settings=trainings)
    (warning,) = job.wait(code=137)["warnings"]
    assert "attempt 2 began again from step 0, and so repeats 20 steps. With --checkpoint-every" in warning
    assert warning in job.why()
    user.phalanx("resume", job.id, "--checkpoint-every", "10m")
    assert steps(job, 3) == [*range(1, 9), *range(17, 25)], "each training goes on from a checkpoint of its own"


def test_a_save_of_trainers_that_a_kill_tore_is_set_aside(user):
    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 2, "resume": True}
    job = start(user, "trainer_plain.py", "--max-restarts", 1, faults="in_own_save,none", settings=settings)
    (warning,) = job.wait()["warnings"]
    aside = job.work_dir / "out/_incomplete/checkpoint-4.attempt-1"
    assert (
        warning == f"attempt 1 ended while it was writing {job.work_dir}/out/checkpoint-4, so that was moved to {aside}"
    )
    assert (aside / "model.safetensors").exists()
    assert steps(job, 2) == list(range(3, 9))
    assert [step for step, _ in curve(job, "loss")] == list(range(1, 9))


def test_each_of_a_scripts_trainings_resumes_from_its_own_checkpoint(user):
    user.copy("lightning_several.py")
    options = ("--max-restarts", 9, *SAVE_ALWAYS, "lightning_several.py")
    clean, job = user.start(*options), user.start(*options, "--kill")
    assert (clean.wait()["warnings"], job.wait()["warnings"]) == ([], [])
    assert job.printed(r"\w+ ended with .*") == clean.printed(r"\w+ ended with .*")
    began = job.printed(r"(\w+) began at step (\d+)")
    resumed = {"fold0": "4", "fold1": "4", "plateau": "3", "two_optimizers": "8", "stream": "4"}
    assert began == [each for name, step in resumed.items() for each in ((name, "0"), (name, step))]


def test_a_training_with_other_settings_starts_anew_and_says_so(user):
    script = """
        import json, os, runpy, sys
        rate = {"1": 0.1, "2": 0.2}[os.environ["PHALANX_ATTEMPT"]]
        sys.argv[1:] = [json.dumps({"max_steps": 6, "learning_rate": rate})]
        runpy.run_path("trainer_plain.py")
    """
    user.write("search.py", script), user.copy("trainer_plain.py"), user.copy("framework_faults.py")
    job = user.run("-e", "FAULTS=at_4,none", "--max-restarts", 1, *SAVE_ALWAYS, "search.py")
    assert steps(job, 2) == list(range(1, 7))
    assert "checkpoint-3: its model or settings differ" in job.status()["warnings"][0]


def test_early_stopping_keeps_its_patience_and_a_checkpoint_that_another_run_replaced_is_passed_over(user):
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings = {"max_steps": 20, "patience": 5, "load_best_model_at_end": True, "learning_rate": 0.0, **every_step}
    job = start(user, "trainer_plain.py", "--checkpoint-every", "1h", faults="at_5,none", settings=settings)
    job.wait(code=137)
    (job.work_dir / "out/checkpoint-4/trainer_state.json").touch()
    user.phalanx("resume", job.id)
    assert steps(job, 2) == [4, 5, 6]


def test_trainer_is_not_resumed_at_a_size_at_which_it_would_end_early(user):
    job = start(user, "trainer_plain.py", *SAVE_ALWAYS, faults="at_20,none", settings={})
    job.wait(code=137)
    user.phalanx("resume", job.id, "--procs-per-node", 2, code=1)
    assert "an epoch had 8 steps and now has 4" in job.why()


def test_ranks_that_first_train_alone_agree_on_their_shared_training(user):
    trainings = [{"max_epochs": 1, "devices": 1, "enable_checkpointing": False}, {"max_epochs": 4}]
    options = ("--procs-per-node", 2, "--max-restarts", 1, *SAVE_ALWAYS)
    job = start(user, "lightning_plain.py", *options, faults="at_12,none", settings=trainings)
    assert job.wait()["warnings"] == []
    assert (1 in steps(job, 2), steps(job, 2)[-1]) == (False, 16)


def test_weights_that_transformers_saves_under_other_names_are_resumed(user):
    restarts = ("--max-restarts", 1)
    clean = start(user, "trainer_vit.py", settings={})
    ours = start(user, "trainer_vit.py", *restarts, *SAVE_ALWAYS, faults="at_4,none", settings={})
    own = start(user, "trainer_vit.py", *restarts, faults="at_3,none", settings={"resume": True, "save_steps": 2})
    clean.wait()
    for job in (ours, own):
        assert job.wait()["warnings"] == []
        assert steps(job, 2)[0] > 1
        assert job.printed("ended with .*") == clean.printed("ended with .*") != []


def test_a_resume_that_cannot_load_its_weights_is_never_silent(user):
    options = {"faults": "at_3,none", "settings": {"renames": True}}
    ours = start(user, "trainer_plain.py", "--max-restarts", 1, *SAVE_ALWAYS, **options)
    options["settings"] |= {"resume": True, "save_strategy": "steps", "save_steps": 2}
    own = start(user, "trainer_plain.py", "--max-restarts", 1, **options)
    assert "Trainer cannot resume" in ours.wait(code=1)["cause"]["message"]
    assert ["resumes with untrained weights" in each for each in own.wait()["warnings"]] == [True]
