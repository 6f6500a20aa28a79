"""Hooks for the Trainer of Transformers 4 and 5."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from phalanx.agent.inside import probe
from phalanx.agent.inside.frameworks import curves, fingerprint
from phalanx.agent.inside.frameworks.guard import guarded, wrap
from phalanx.agent.inside.frameworks.training import Training
from phalanx.record.files import read_json


def patch(module: ModuleType) -> None:
    wrap(module.Trainer, "train", functools.partial(_train, module))
    wrap(module.Trainer, "_save_checkpoint", _save_checkpoint)
    wrap(module.Trainer, "_issue_warnings_after_load", _after_load)
    # A callback could not tell the other callbacks' copies for TensorBoard and wandb from the script's own scalars.
    wrap(module.CallbackHandler, "on_log", _on_log)


def _on_log(
    on_log: Callable[..., Any], handler: Any, args: Any, state: Any, control: Any, logs: Any, **more: Any
) -> Any:
    with guarded("Trainer's curves"):
        if state.is_world_process_zero:
            curves.add("transformers", logs, state.global_step)
    with curves.muted():
        return on_log(handler, args, state, control, logs, **more)


def _train(module: ModuleType, train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    hooks = None
    with guarded("Trainer's train"):
        call = inspect.signature(train).bind(trainer, *args, **kwargs)
        # A search draws other trials in every attempt, so there is nothing to go on with.
        if call.arguments.get("trial") is None:
            training = _training(module, trainer, call.arguments.get("resume_from_checkpoint"))
            hooks = type("Phalanx", (_Hooks, module.TrainerCallback), {})(trainer, training)
            trainer.add_callback(hooks)
            if training.checkpoint:
                _load_numbered_cpus()
                call.arguments["resume_from_checkpoint"] = training.checkpoint
                args, kwargs = call.args[1:], call.kwargs
    has_finished = False
    try:
        result = train(trainer, *args, **kwargs)
        has_finished = True
        return result
    finally:
        if hooks:
            trainer.pop_callback(type(hooks))
            hooks.training.end(has_finished)


def _training(module: ModuleType, trainer: Any, own_choice: Any) -> Training:
    args = trainer.args
    if own_choice is True:
        own_choice = module.get_last_checkpoint(args.output_dir) if os.path.isdir(args.output_dir) else None
    model, rates = trainer.model, (args.learning_rate, args.weight_decay)
    essentials = type(model).__qualname__, fingerprint.shapes(model), rates
    settings = fingerprint.attributes(args) | {
        "logging_dir": None,  # Its default holds the host's name.
        "command": " ".join(sys.argv),
        "model": str(getattr(model, "name_or_path", None)),
        "is_shared": args.world_size > 1,
    }
    found = fingerprint.take(essentials, settings, trainer.train_dataset)
    return Training(found, args.world_size, 0, own_choice and str(own_choice))


@functools.cache
def _load_numbered_cpus() -> None:
    """On several CPU ranks, Transformers 4 loads the optimizer onto "cpu:1", which torch does not know."""
    last_resort = 1000
    sys.modules["torch"].serialization.register_package(
        last_resort, lambda storage: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )


def _hooks_of(trainer: Any) -> "_Hooks | None":
    return next((each for each in trainer.callback_handler.callbacks if isinstance(each, _Hooks)), None)


def _after_load(warn: Callable[..., None], trainer: Any, result: Any) -> None:
    """Transformers 5 saves some models' weights under older names. Trainer's resume skips those, and trains on."""
    hooks = _hooks_of(trainer)
    if hooks is None or hooks.has_begun or not (result.missing_keys and result.unexpected_keys):
        return warn(trainer, result)
    checkpoint = hooks.training.checkpoint or hooks.training.own_choice
    try:
        _load_renamed_weights(trainer.model, checkpoint)
    except Exception as error:
        text = (
            f"{checkpoint} lacks {len(result.missing_keys)} of the model's weights, such as {result.missing_keys[0]}, "
            f"and has others in their place that from_pretrained could not load either ({error!r})"
        )
        if hooks.training.checkpoint:
            raise RuntimeError(f"Trainer cannot resume: {text}. Start a new run that loads them itself.") from error
        # The script chose this checkpoint, and may mean to load only a part of it.
        if trainer.args.process_index == 0:
            probe.say(f"Trainer resumes with untrained weights: {text}", is_warning=True)
        warn(trainer, result)
    return None


def _load_renamed_weights(model: Any, checkpoint: str | None) -> None:
    """Only `from_pretrained` translates the names."""
    saved, report = type(model).from_pretrained(checkpoint, output_loading_info=True)
    if report["missing_keys"]:
        raise KeyError(min(report["missing_keys"]))
    model.load_state_dict(saved.state_dict())


def _save_checkpoint(save: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    hooks = _hooks_of(trainer)
    if hooks is None or hooks.is_saving:
        return save(trainer, *args, **kwargs)
    path = os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    is_resumable = not (getattr(trainer.args, "save_only_model", False) or trainer.control.should_training_stop)
    with hooks.training.scripts_own_save(path, is_resumable):
        return save(trainer, *args, **kwargs)


class _Hooks:
    """The methods of our callback. It saves as a step or an epoch begins, when the last is logged and evaluated."""

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer = trainer
        self.training = training
        self.is_saving = self.has_begun = False
        self._has_stepped_in_epoch = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.has_begun = True
        if self.training.checkpoint and args.max_steps <= 0:
            _require_same_epochs(self.training.checkpoint, state)
        self.training.note_handlers()
        self.training.begin(state.global_step, args.device)
        if self.training.checkpoint:
            with guarded("Trainer's resume"):
                self._restore_callbacks(getattr(state, "stateful_callbacks", None) or {})

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_stepped_in_epoch = False
        self._save_if_due()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Beginning an epoch draws a random number, which a resume from here would draw again.
        if self._has_stepped_in_epoch:
            self._save_if_due()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_stepped_in_epoch = True
        self.training.reach(state.global_step)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        probe.note_progress()

    def _restore_callbacks(self, saved: dict[str, Any]) -> None:
        """Trainer saves how long early stopping has waited, and by default does not load it."""
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(state := saved.get(type(callback).__name__), dict):
                vars(callback).update(state["attributes"])

    def _save_if_due(self) -> None:
        state = self._trainer.state
        self.training.save_if_due(self._write, is_last_but_one=state.global_step == state.max_steps - 1)
        self.training.exit_if_stopped()

    def _write(self, folder: Path) -> None:
        trainer = self._trainer
        # The script's own checkpoints, their limit and its best model are left as they are.
        ours = {"save_strategy": type(trainer.args.save_strategy)("no"), "save_total_limit": None, "push_to_hub": False}
        with (
            _changed(trainer.args, **ours, save_only_model=False, output_dir=str(folder)),
            _changed(self, is_saving=True),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)


def _require_same_epochs(checkpoint: str, state: Any) -> None:
    """Trainer finds its place by counting steps. With larger steps it would end early, and seem to have succeeded."""
    if not (saved := read_json(Path(checkpoint, "trainer_state.json"))):
        return
    before, now = saved["max_steps"] / saved["num_train_epochs"], state.max_steps / state.num_train_epochs
    if before != now:
        raise RuntimeError(
            f"Trainer cannot resume from {checkpoint}: an epoch had {before:g} steps and now has {now:g}. Resume with "
            "the earlier number of ranks, or keep the global batch and the data the same."
        )


@contextlib.contextmanager
def _changed(owner: Any, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name, None) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
