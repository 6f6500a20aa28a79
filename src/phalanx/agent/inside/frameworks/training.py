"""One call of Lightning's `fit` or Trainer's `train`: its progress, its saves, and where it resumes."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from phalanx.agent.inside import probe
from phalanx.agent.inside.frameworks import context, curves, progress, resume, schedule
from phalanx.agent.inside.frameworks.fingerprint import Fingerprint
from phalanx.agent.inside.frameworks.guard import guarded
from phalanx.agent.inside.frameworks.schedule import Schedule, StopSignals
from phalanx.agent.inside.frameworks.store import Store
from phalanx.record import saves
from phalanx.record.outcome import EXIT_PREEMPTED

_steps_of_earlier_trainings = 0


class Training:
    """A framework's file creates this, resumes from `checkpoint`, and then calls the methods below in their order.

    A `step` is the framework's count. The run's records count on through all of a script's trainings.
    """

    def __init__(self, fingerprint: Fingerprint, world_size: int, step: int, own_choice: str | None) -> None:
        """`own_choice` is the checkpoint that the script named."""
        self._interval, stop_signal = context.settings()
        # A script that handles the stop signal does its own saving.
        saves_at_stop = stop_signal is not None and not callable(signal.getsignal(stop_signal))
        self.may_save = bool(self._interval) or saves_at_stop
        self._is_shared = world_size > 1
        self._offset = _steps_of_earlier_trainings - step
        self._step = self._saved_step = step
        self._has_begun = self._must_exit = False
        self._schedule: Schedule | None = None
        self._signals: StopSignals | None = None
        probe.note_trainer()
        self.own_choice = own_choice = own_choice and os.path.abspath(own_choice)
        plan = resume.plan(fingerprint, self._is_shared, self.may_save, own_choice)
        self._name, self.checkpoint, self._unused_checkpoint = plan
        if self._unused_checkpoint and self._leads():
            text = (
                f"a training does not resume from {self._unused_checkpoint}: its model or settings differ, or several "
            )
            probe.say(f"{text}trainings look alike. Give each a folder of its own, and fixed settings", is_warning=True)
        if self.checkpoint and self._leads():
            instead = f", and not the script's {own_choice}" if own_choice not in (None, self.checkpoint) else ""
            probe.say(f"resuming from {self.checkpoint}{instead}")

    def note_handlers(self) -> None:
        """Call this when the script has set its signal handlers, and the framework has not."""
        self._signals = StopSignals()

    def listen(self) -> None:
        if self.may_save and self._signals:
            self._signals.listen()

    def begin(self, step: int, device: Any) -> None:
        self._has_begun = True
        self._step = self._saved_step = step
        if self.may_save and self._is_shared and not context.distributed():
            probe.say("nothing is saved, since the ranks are not joined by torch.distributed", is_warning=True)
        elif self.may_save:
            self._schedule = Schedule(self._interval, self._is_shared, device)
            self.listen()
        with guarded("counting steps"):
            progress.trainer_began(self._offset + step, self._remedy())

    def reach(self, step: int) -> int:
        """Note a batch's end, and return how many steps it made. One that only adds to the gradients makes none."""
        before, self._step = self._step, step
        probe.note_progress()
        with guarded("counting steps"):
            progress.reach(self._offset + step)
        return step - before

    def save_if_due(self, write: Callable[[Path], None], is_last_but_one: bool) -> None:
        """All ranks call this between steps, where a resume is sound. `write` saves a checkpoint into a folder.

        A save at the last step but one spares a finished training from being done again. Neither framework can resume
        after the last step and still give the script its results.
        """
        if self._schedule is None:
            return
        is_new = self._step != self._saved_step
        decision = self._schedule.decide(is_due=is_new and bool(self._interval) and is_last_but_one)
        if decision.save and is_new:
            self._save(write, self._schedule, decision.stop)
        self._must_exit = decision.stop

    def exit_if_stopped(self) -> None:
        if self._must_exit:
            raise SystemExit(EXIT_PREEMPTED)

    @contextlib.contextmanager
    def scripts_own_save(self, path: str, is_resumable: bool) -> Iterator[None]:
        """Record a save of the script's own, so that the leader can tell if it was torn, and a restart can use it."""
        if not self._leads() or "://" in path:
            yield
            return
        path, began = os.path.abspath(path), time.time()
        with guarded("noting saves"):
            curves.flush()
            context.record("saving", path=path, before=saves.version(path))
        yield
        with guarded("noting saves"):
            resumes = self._name if is_resumable else None
            self._record_save(began, path=path, version=saves.version(path), resumes=resumes, trainers_step=self._step)

    def end(self, has_finished: bool) -> None:
        global _steps_of_earlier_trainings
        _steps_of_earlier_trainings = self._offset + self._step
        with guarded("counting steps"):
            if self._signals:
                self._signals.stop_listening()
            if has_finished and self._leads():
                context.record("ended", name=self._name)
        if self.checkpoint and not (has_finished or self._has_begun) and self._leads():
            text = f"the training failed before it had resumed from {self.checkpoint}. If the script cannot load its "
            probe.say(f"{text}framework's checkpoints, run it without --checkpoint-every", is_warning=True)
        if has_finished and schedule.is_told_to_stop:
            # The signal came after the last point at which to save. Without our handler it would have ended the rank.
            raise SystemExit(EXIT_PREEMPTED)

    def _save(self, write: Callable[[Path], None], schedule: Schedule, is_last: bool) -> None:
        """A failure on any rank is a warning. Training goes on, and the next interval brings another try."""
        store, step, began = Store(self._name), self._step, time.time()
        curves.flush()
        with contextlib.suppress(OSError):  # The framework meets the same error, and keeps the ranks in step.
            store.staging(step).mkdir(parents=True, exist_ok=True)
        error = _error_of(write, store.staging(step))
        (has_failed,) = schedule.largest(error is not None)
        if self._leads():
            if not has_failed and not (error := _error_of(store.commit, step)):
                self._record_save(began)
                if is_last:
                    probe.say(f"saved step {step:,} before stopping")
            with guarded("pruning checkpoints"):
                store.prune(step)
        if error:
            probe.say(f"a checkpoint could not be saved in {store.folder} ({error}); the job runs on", is_warning=True)
        self._saved_step = step
        schedule.note_save()

    def _record_save(self, began: float, **details: object) -> None:
        context.record("saved", step=self._offset + self._step, taken=began, **details)
        context.record("stalled", seconds=time.time() - began)

    def _leads(self) -> bool:
        return context.rank() == 0 or not self._is_shared

    def _remedy(self) -> str:
        if self._unused_checkpoint:
            return "It was not known to be the same training"
        if self._interval:
            return "There was no checkpoint of this training yet; a shorter --checkpoint-every saves sooner"
        return "With --checkpoint-every 10m, Phalanx saves and resumes this script as it is"


def _error_of(action: Callable[[Any], None], argument: object) -> str | None:
    try:
        action(argument)
    except Exception as error:
        return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    return None
