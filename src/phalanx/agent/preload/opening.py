"""Running a script's opening once for many ranks, and choosing where to pause it.

This process is the job's own command line, and Python runs the script as ever. A hook pauses it, and serves forks from
within that call. A rank returns from the hook and goes on, so `__main__`, tracebacks and exit need no imitation.
"""

import json
import os
import sys
import threading
from collections.abc import Iterable
from enum import Enum, auto
from importlib.machinery import PathFinder
from typing import NoReturn

from phalanx.agent.inside import probe
from phalanx.agent.node import processes
from phalanx.agent.preload import early_imports, known_libraries
from phalanx.agent.preload.fork_point import STARTS_CUDA, Limits, Need, Obstacle, Paused
from phalanx.agent.preload.fork_server import ForkServer
from phalanx.agent.preload.generators import Generators
from phalanx.agent.preload.import_analysis import Import
from phalanx.agent.preload.process_state import ProcessState
from phalanx.agent.preload.watcher import Watcher, is_main_thread

_UNNAMED = ["the remaining modules"]


class _Role(Enum):
    SERVER = auto()
    """It runs the opening for all ranks."""
    TEMPLATE = auto()
    """It has been forked to go on with the opening for one rank. If it then cannot fork, it is a standby."""
    RANK = auto()


class _Placeholders:
    """Objects that stand for what is not known yet. If one gains a reference, the script has kept it."""

    def __init__(self) -> None:
        self._watched: list[tuple[object, Obstacle]] = []
        self._counts: list[int] = []

    def add(self, placeholder: object, if_kept: Obstacle) -> None:
        self._watched.append((placeholder, if_kept))

    def mark(self) -> None:
        self._counts += self._count()[len(self._counts) :]

    def kept(self) -> Obstacle | None:
        counts = zip(self._watched, self._count(), self._counts, strict=False)
        return next((obstacle for (_, obstacle), now, before in counts if now > before), None)

    def _count(self) -> list[int]:
        return [sys.getrefcount(each[0]) for each in self._watched]


class Opening:
    def __init__(self, settings_json: str, loaded_in_any_rank: Iterable[str]) -> None:
        self._settings = json.loads(settings_json)
        self._server = ForkServer(self._settings["socket"])
        self._watcher = Watcher(self._settings, self)
        self._generators = Generators()
        self._lock = threading.RLock()
        self._has_torch = False
        self._importing_early: str | None = None
        self._read_early: dict[str, str] = {}
        self._pending_ranks: list[known_libraries.PendingRank] = []
        self._checkpoints = 0
        """How often one of the job's imports has ended with nothing amiss."""
        self._take_role(_Role.SERVER, Limits.parse(self._settings["limits"]))
        for name in sorted(sys.modules.keys() - set(loaded_in_any_rank)):
            if "." not in name and (own := PathFinder.find_spec(name, [self._settings["import_root"]])) and own.origin:
                self._server.give_up(f"{os.path.basename(own.origin)} has the name of a module of Python's own")

    def begin(self) -> None:
        probe.watch_exit()
        self._watcher.start()
        self._pause_if_told()

    def _take_role(self, role: _Role, limits: Limits) -> None:
        self._role, self._limits = role, limits
        self._watcher.changing_inputs = limits.changing_inputs
        self._watcher.is_for_one_rank = role is not _Role.SERVER
        self._state = ProcessState(self._watcher.temporary_folders)
        self._placeholders = _Placeholders()
        self._placeholders.add(self._watcher.copied_name, Obstacle(Need.PROCESS, "keeps a copy of all variables"))
        self._placeholders.mark()

    def _is_rank(self) -> bool:
        return self._role is _Role.RANK

    # What the watcher tells

    def blocked(self, need: Need, what: str) -> None:
        if need is Need.PROCESS or self._role is _Role.SERVER:
            self._pause(Obstacle(need, f"{self._place()} {what}"))

    def writes_what_it_checked(self, paths: list[str]) -> None:
        """Every rank would act on the one answer, as in `if exists(path): remove(path)`, so each must ask."""
        if not self._is_rank():
            self._run_again(self._limits._replace(changing_inputs=[*self._limits.changing_inputs, *paths]))

    def imported(self, module: str, by_own_code: bool) -> None:
        is_torch = module == "torch" and not self._has_torch and hasattr(sys.modules.get(module), "cuda")
        with self._watcher.ignoring():
            self._generators.note_import(module)
            self._generators.forget_draws()  # A library's draws at import are not held against it.
            if module in known_libraries.RANK_READERS and self._role is _Role.SERVER:
                self._hide_rank(module)
                self._placeholders.mark()
            if is_torch:
                self._has_torch = True
                self._guard_devices()
        if by_own_code or is_torch:
            self._checkpoint(f"importing {module}")

    def ran_own_code(self) -> None:
        if fault := self._find_wrong_value():
            self._went_too_far(fault.need, f"{self._shown(*self._watcher.last_own_line)} {fault.reason}")

    def reached_end(self, has_returned: bool) -> None:
        # A script that has ended so soon has probably failed, and a restart must try its imports again.
        self._pause(None, is_reusable=not has_returned)

    # Known libraries

    def _hide_rank(self, name: str) -> None:
        module = sys.modules.get(name)
        if module and isinstance(getattr(getattr(module, "rank_zero_only", None), "rank", None), int):
            pending = known_libraries.PendingRank(module, lambda: self.blocked(Need.RANK, "uses rank_zero_only"))
            self._pending_ranks.append(pending)
            self._placeholders.add(pending, Obstacle(Need.RANK, "keeps rank_zero_only's rank"))

    def _guard_devices(self) -> None:
        guards = known_libraries.device_guards(lambda: self.blocked(Need.NO_FORK, STARTS_CUDA), self._watcher.ignoring)
        for guard in guards:
            self._watcher.patch(*guard)

    # Faults that show only afterwards. The agent then runs the opening again, within new limits.

    def _checkpoint(self, culprit: str) -> None:
        if fault := self._find_wrong_value():
            self._went_too_far(fault.need, f"{culprit} {fault.reason}")
        with self._watcher.ignoring():
            if self._role is _Role.SERVER and (why := self._state.why_fork_is_unsafe()):
                self._went_too_far(Need.NO_FORK, f"{culprit} {why}")
        if not self._importing_early:
            self._checkpoints += 1
            self._pause_if_told()

    def _find_wrong_value(self) -> Obstacle | None:
        if self._is_rank():
            return None
        if self._generators.has_drawn():
            return Obstacle(Need.PROCESS, "draws a random number")
        return self._placeholders.kept()

    def _went_too_far(self, need: Need, reason: str) -> NoReturn:
        if module := self._importing_early:
            self._leave_to_the_script(module, f"{reason}, so each rank imports it itself")
        self._run_again(self._limits._replace(last_checkpoint=self._checkpoints, obstacle=Obstacle(need, reason)))

    def _leave_to_the_script(self, module: str, notice: str) -> NoReturn:
        self._run_again(self._limits._replace(not_early={**self._limits.not_early, module: notice}))

    def _run_again(self, limits: Limits) -> NoReturn:
        with self._watcher.ignoring():
            self._server.ask_for_another_run(limits, self._state.keep_temporary_folders())

    def _pause_if_told(self) -> None:
        if self._limits.last_checkpoint == self._checkpoints:
            self._pause(self._limits.obstacle, can_go_ahead=False)

    # Pausing

    def _pause(self, obstacle: Obstacle | None, is_reusable: bool = True, can_go_ahead: bool = True) -> None:
        """Serve the agent from here. This returns in a rank or a template."""
        with self._lock:
            lost = self._share_what_is_left(obstacle, can_go_ahead) if is_reusable and not self._is_rank() else []
            # An early import may have paused meanwhile, and this be the template or rank that came of it.
            is_passable = self._role is _Role.TEMPLATE and lost and obstacle and obstacle.need is not Need.PROCESS
            if not self._is_rank() and not is_passable:
                with self._watcher.ignoring():
                    self._serve(obstacle if lost else None, lost, is_reusable)
                if self._role is _Role.TEMPLATE:
                    self._pause_if_told()
        # In a standby, another thread may have been the one to wait. The rest is for the main thread to do.
        if self._is_rank() and is_main_thread() and self._watcher.is_active:
            self._watcher.stop()
            early_imports.warn_of_late_settings(self._read_early)
            probe.start_if_rank()
            self._server.restore_signals_and_collector()

    def _share_what_is_left(self, obstacle: Obstacle | None, can_go_ahead: bool) -> list[str]:
        """Make the imports that can be made early, and name those that the ranks will have to make."""
        watcher = self._watcher
        if self._importing_early:
            return [self._importing_early]
        if not is_main_thread() or not watcher.main:
            return _UNNAMED
        if watcher.importing and not watcher.in_own_code:
            return watcher.importing[watcher.own_depth :][:1] or _UNNAMED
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
        if self._is_rank() or module in self._limits.not_early:
            return False
        had_torch, loaded = self._has_torch, len(sys.modules)
        watcher.read, written = set(), watcher.written.copy()
        self._importing_early = module
        try:
            __import__(module, fromlist=wanted.names)
        except (Exception, SystemExit) as error:  # The script will meet that itself, in its turn.
            if not self._is_rank():
                notice = f"{module} is not preloaded, since importing it raised {error!r}"
                self._leave_to_the_script(module, notice if module in self._settings["preload"] else "")
        if len(sys.modules) != loaded and not self._is_rank():
            self._generators.forget_draws()
            read = watcher.read - watcher.unknown.keys()
            self._read_early |= dict.fromkeys(read, module)
            if late := early_imports.set_too_late(watcher.own_files, written, read, self._has_torch and not had_torch):
                self._went_too_far(Need.PROCESS, f"{module} reads {min(late)}, which the script sets later")
            self._checkpoint(f"importing {module}")
        self._importing_early = None
        return True

    def _serve(self, obstacle: Obstacle | None, lost: list[str], is_reusable: bool) -> None:
        if self._generators.has_drawn():
            self._went_too_far(Need.PROCESS, f"{self._place()} draws a random number")
        why_unsafe = self._state.why_fork_is_unsafe() if is_main_thread() else "starts a thread"
        if why_unsafe and self._role is _Role.SERVER:
            self._went_too_far(Need.NO_FORK, f"{self._place()} {why_unsafe}")
        process = processes.look_up(os.getpid())
        size = process.resident_bytes if process else 0
        report = Paused(obstacle, lost, why_unsafe, self._has_torch, is_reusable, self._watcher.inputs, size)
        try:
            request = self._server.serve(report, self._state.keep_temporary_folders())
        except BaseException:
            # The script must not catch it, and go on in a process that is no rank.
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)
        while self._pending_ranks:
            self._pending_ranks.pop().settle()
        for name in self._settings["per_rank"]:
            self._watcher.unknown.pop(name, None)
        if request["type"] == "template":
            self._take_role(_Role.TEMPLATE, Limits.parse(request["limits"]))
        else:
            self._role = _Role.RANK
            self._generators.reseed_the_unseeded()

    def _place(self) -> str:
        watcher = self._watcher
        if is_main_thread() and watcher.importing and not watcher.in_own_code:
            return f"importing {watcher.importing[-1]}"
        frames = watcher.own_frames()
        return self._shown(frames[0].f_code.co_filename, frames[0].f_lineno) if frames else "a thread"

    def _shown(self, filename: str, line: int) -> str:
        return f"{filename.removeprefix(self._settings['work_dir'] + os.sep)}:{line}"
