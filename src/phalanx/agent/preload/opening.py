"""Running a script's opening once for many ranks, and choosing where to pause it.

This process is the job's own command line, and Python runs the script as ever. A hook pauses it, and serves forks from
within that call. A rank returns from the hook and goes on, so `__main__`, tracebacks and exit need no imitation.
"""

import json
import operator
import os
import sys
import threading
from collections.abc import Iterable
from importlib.machinery import PathFinder
from typing import NoReturn

from phalanx.agent.inside import probe
from phalanx.agent.node import processes
from phalanx.agent.preload import early_imports, known_libraries
from phalanx.agent.preload.fork_point import STARTS_CUDA, Need, Obstacle, Paused
from phalanx.agent.preload.fork_server import ForkServer
from phalanx.agent.preload.generators import Generators
from phalanx.agent.preload.import_analysis import Import
from phalanx.agent.preload.process_state import ProcessState
from phalanx.agent.preload.watcher import Watcher, is_main_thread


class Opening:
    def __init__(self, settings_json: str, loaded_in_any_rank: Iterable[str]) -> None:
        self._settings = json.loads(settings_json)
        self._server = ForkServer(self._settings["socket"])
        self._watcher = Watcher(self._settings, self)
        self._state = ProcessState()
        self._generators = Generators()
        self._lock = threading.RLock()
        self._knows_rank = self._is_rank = self._has_finished = False
        self._has_torch = False
        self._importing_early: str | None = None
        self._checkpoints = 0
        """How often an import has ended with the process fit to fork."""
        self._pending_ranks: list[known_libraries.PendingRank] = []
        self._references = self._count_references()
        self._read_early: dict[str, str] = {}
        self._notices: list[str] = []
        for name in sorted(sys.modules.keys() - set(loaded_in_any_rank)):
            if "." not in name and (own := PathFinder.find_spec(name, [self._settings["import_root"]])) and own.origin:
                self._server.give_up(f"{os.path.basename(own.origin)} has the name of a module of Python's own")

    def begin(self) -> None:
        probe.watch_exit()
        self._watcher.start()
        self._pause_if_told()

    # What the watcher tells

    def blocked(self, need: Need, what: str) -> None:
        if need is Need.PROCESS or not self._knows_rank:
            self._pause(Obstacle(need, f"{self._place()} {what}"))

    def imported(self, module: str, by_own_code: bool) -> None:
        with self._watcher.ignoring():
            self._generators.note_import(module)
            self._generators.has_drawn_from_numpy()  # A library's draws at import are not held against it.
            if module in known_libraries.RANK_READERS and not self._knows_rank:
                self._hide_rank(module)
            if is_torch := module == "torch" and not self._has_torch and hasattr(sys.modules.get(module), "cuda"):
                self._has_torch = True
                self._guard_devices()
        if by_own_code or is_torch:
            self._checkpoint(f"importing {module}")

    def ran_own_code(self) -> None:
        self._check_values(None)

    def reached_end(self, has_returned: bool) -> None:
        # A script that has ended so soon has probably failed, and a restart must try its imports again.
        self._pause(None, is_reusable=not has_returned)

    # Known libraries

    def _hide_rank(self, name: str) -> None:
        module = sys.modules.get(name)
        if module and isinstance(getattr(getattr(module, "rank_zero_only", None), "rank", None), int):
            pending = known_libraries.PendingRank(module, lambda: self.blocked(Need.RANK, "uses rank_zero_only"))
            self._pending_ranks.append(pending)
            del pending
            self._references.append(self._count_references()[-1])

    def _guard_devices(self) -> None:
        for guard in known_libraries.device_guards(
            lambda: self.blocked(Need.NO_FORK, STARTS_CUDA), self._watcher.ignoring
        ):
            self._watcher.patch(*guard)

    # Faults that show only afterwards. The agent then runs the opening again, as far as the last checkpoint.

    def _checkpoint(self, culprit: str) -> None:
        self._check_values(culprit)
        if self._knows_rank or self._is_rank:
            return
        with self._watcher.ignoring():
            if why := self._state.why_fork_is_unsafe():
                self._went_too_far(Need.NO_FORK, f"{culprit} {why}")
        if not self._importing_early:
            self._checkpoints += 1
            self._pause_if_told()

    def _check_values(self, culprit: str | None) -> None:
        """`culprit` is None for the job's own last line."""
        if self._is_rank:
            return
        copies, *ranks = map(operator.gt, self._count_references(), self._references)
        if self._generators.has_drawn_from_numpy():
            self._went_too_far(Need.PROCESS, f"{culprit or self._last_own_line()} draws a random number")
        if copies:
            self._went_too_far(Need.PROCESS, f"{culprit or self._last_own_line()} keeps a copy of all variables")
        if any(ranks):
            self._went_too_far(Need.RANK, f"{culprit or self._last_own_line()} keeps rank_zero_only's rank")

    def _count_references(self) -> list[int]:
        return list(map(sys.getrefcount, [self._watcher.copied_name, *self._pending_ranks]))

    def _went_too_far(self, need: Need, reason: str) -> NoReturn:
        with self._watcher.ignoring():
            if module := self._importing_early:
                self._server.ask_for_another_run(not_early=module, notice=f"{reason}, so each rank imports it itself")
            self._server.ask_for_another_run(stop_at=[self._checkpoints, need, reason])

    def _pause_if_told(self) -> None:
        if (told := self._settings["stop_at"]) and told[0] == self._checkpoints:
            self._pause(Obstacle(Need(told[1]), told[2]), can_go_ahead=False)

    # Pausing

    def _pause(self, obstacle: Obstacle | None, is_reusable: bool = True, can_go_ahead: bool = True) -> None:
        """Serve the agent from here. This returns in a rank, or in a process that goes on with one rank's imports."""
        with self._lock:
            if not self._is_rank:
                lost = self._share_what_is_left(obstacle, can_go_ahead) if is_reusable else []
                # An early import may have paused already, and this be the process that came of it.
                is_for_a_rank = bool(lost) and obstacle is not None and obstacle.need is not Need.PROCESS
                if not (self._is_rank or (self._knows_rank and is_for_a_rank)):
                    with self._watcher.ignoring():
                        self._serve(obstacle if lost else None, lost, is_reusable)
        # A thread of a standby may have waited for the attempt. The rest is for the main thread to do.
        if self._is_rank and is_main_thread() and not self._has_finished:
            self._has_finished = True
            self._watcher.stop()
            self._server.restore_signals_and_collector()
            early_imports.warn_of_late_settings(self._read_early)
            probe.start_if_rank()

    def _share_what_is_left(self, obstacle: Obstacle | None, can_go_ahead: bool) -> list[str]:
        """Make the imports that can be made early, and name those that the ranks will have to make."""
        watcher = self._watcher
        if self._importing_early:
            return [self._importing_early]
        if not is_main_thread() or not watcher.main:
            return ["the rest"]
        if watcher.importing and not watcher.in_own_code:
            return watcher.importing[watcher.own_depth :][:1] or ["the rest"]
        with watcher.untraced():
            frames = [frame for frame in watcher.own_frames() if frame.f_code.co_name == "<module>"]
            for wanted in early_imports.ahead(frames) if can_go_ahead else ():
                if not self._import_early(wanted):
                    break
            lost = early_imports.still_to_import(frames)
            # Templates come to these at the end of the opening, having seen what it sets.
            if not (lost and obstacle and obstacle.need is not Need.PROCESS):
                for wanted in early_imports.extras(watcher.main, watcher.own_files, self._settings["preload"]):
                    self._import_early(wanted)
            return lost

    def _import_early(self, wanted: Import) -> bool:
        watcher, module = self._watcher, wanted.module
        if self._is_rank or module in self._settings["not_early"]:
            return False
        had_torch, loaded = self._has_torch, len(sys.modules)
        watcher.read, written = set(), set(watcher.written)
        self._importing_early = module
        try:
            __import__(module, fromlist=wanted.names)
        except (Exception, SystemExit) as error:  # The script will meet that itself, in its turn.
            if module in self._settings["preload"]:
                self._notices.append(f"{module} is not preloaded, since importing it raised {error!r}")
            self._importing_early = None
            return False
        if len(sys.modules) != loaded and not self._is_rank:
            self._generators.has_drawn_from_numpy()
            read = watcher.read - watcher.unknown.keys()
            self._read_early |= dict.fromkeys(read, module)
            if late := early_imports.set_too_late(watcher.own_files, read, self._has_torch and not had_torch) - written:
                self._went_too_far(Need.PROCESS, f"{module} reads {min(late)}, which the script sets later")
            self._checkpoint(f"importing {module}")
        self._importing_early = None
        return True

    def _serve(self, obstacle: Obstacle | None, lost: list[str], is_reusable: bool) -> None:
        if self._generators.has_drawn_from_numpy():
            self._went_too_far(Need.PROCESS, f"{self._place()} draws a random number")
        why_unsafe = self._state.why_fork_is_unsafe() if is_main_thread() else "starts a thread"
        if why_unsafe and not self._knows_rank:
            self._went_too_far(Need.NO_FORK, f"{self._place()} {why_unsafe}")
        inputs, process = self._watcher.inputs, processes.look_up(os.getpid())
        size = process.resident_bytes if process else 0
        report = Paused(obstacle, lost, why_unsafe, self._has_torch, is_reusable, inputs, self._notices, size)
        try:
            self._is_rank = self._server.serve(report)
        except BaseException:
            # The script must not catch it, and go on in a process that is no rank.
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)
        if not self._knows_rank:
            for pending in self._pending_ranks:
                pending.settle()
        if self._is_rank:
            self._generators.reseed_the_unseeded()
        else:
            self._state = ProcessState()
            self._notices = []
        self._knows_rank = True
        self._pending_ranks = []
        self._references = self._references[:1]
        for name in self._settings["per_rank"]:
            self._watcher.unknown.pop(name, None)

    def _place(self) -> str:
        watcher = self._watcher
        if is_main_thread() and watcher.importing and not watcher.in_own_code:
            return f"importing {watcher.importing[-1]}"
        frames = watcher.own_frames()
        return self._shown(frames[0].f_code.co_filename, frames[0].f_lineno) if frames else "a thread"

    def _last_own_line(self) -> str:
        return self._shown(*self._watcher.last_own_line)

    def _shown(self, filename: str, line: int) -> str:
        return f"{filename.removeprefix(self._settings['work_dir'] + os.sep)}:{line}"
