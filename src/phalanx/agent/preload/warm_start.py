"""The paused processes that a node keeps, so that its ranks start and restart with their imports done.

One fork server runs the script's opening for all ranks. If it has to pause before imports that a process for each rank
could make, each rank gets one. That is a template if it can fork the rank at every attempt, or else a standby, which
becomes the rank and is replaced.
"""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import Callable, Collection, Mapping

from phalanx import torch_versions
from phalanx.agent.context import Context, NodeFault
from phalanx.agent.node import gpu_health, resources
from phalanx.agent.node.children import Child
from phalanx.agent.node.command import parse_python
from phalanx.agent.node.environment import Env
from phalanx.agent.node.output import Output
from phalanx.agent.preload.fork_client import CannotFork, ForkClient, WentTooFar
from phalanx.agent.preload.fork_point import STARTS_CUDA, Need, fingerprint
from phalanx.agent.preload.import_analysis import Source
from phalanx.record.files import Json
from phalanx.record.folder import Attempt
from phalanx.record.launchers import traits

_MOST_RUNS = 3
_SPARE_MEMORY = 2**30
_SPARE_GPU_MEMORY = 4 * 2**30
_STANDBY_INTERVAL = 2.0


def check_can_fork(context: Context, command: list[str], python: Json) -> None:
    """It reads the job's script, so it must not run on the event loop."""
    job = context.job
    if not traits(job.launcher).can_preload or job.no_preload:
        raise CannotFork
    if (parsed := parse_python(command)) is None:
        raise CannotFork("the command is not `python script` or `python -m module`" if job.preload else "")
    if not python.get("hooked"):
        raise CannotFork("the job's Python is older than 3.10 or does not honour PYTHONPATH")
    if python["torch"] and torch_versions.too_old_to_launch(python["torch"]):
        raise CannotFork  # The supervisor warns of it.
    if not (parsed.is_module or job.preload) and Source(str(context.work_dir / parsed.target)).needs_only_python():
        raise CannotFork


class WarmStart:
    def __init__(
        self,
        context: Context,
        command: list[str],
        env: Env,
        per_attempt: Collection[str],
        notice: Callable[[str], None],
    ) -> None:
        self._context = context
        self._command = command
        self._env = env
        self._notice = notice
        self._settings: Json = {
            "per_attempt": sorted(per_attempt),
            "preload": context.job.preload,
            "is_function": bool(context.job.call),
            "temporary_dir": env.get("TMPDIR") or tempfile.gettempdir(),
            "changing_inputs": [],
            "not_early": [],
            "stop_at": None,
        }
        self._ranks: Mapping[int, Env] = {}
        self._server: ForkClient | None = None
        self._templates: dict[int, ForkClient] = {}
        """By rank. Standbys are among them until they become ranks."""
        self._promoted: list[ForkClient] = []
        self._starting: asyncio.Task[None] | None = None
        self._may_use_templates = True
        self._said: set[str] = set()

    @property
    def store_host(self) -> ForkClient | None:
        """The process that can fork the ranks' rendezvous store."""
        return next((each for each in self._clients() if each.can_fork and each.paused.has_torch), None)

    @property
    def bytes_printed(self) -> int:
        return sum(each.output.bytes_read for each in self._clients() if not each.is_paused)

    async def prepare(self, attempt: Attempt, ranks: Mapping[int, Env]) -> None:
        """Have a process ready for each rank, given the variables that are the rank's own in every attempt."""
        await self._discard_stale(ranks)
        self._ranks = ranks
        server = self._server or await self._start_server(attempt)
        obstacle = server.paused.obstacle
        if obstacle and obstacle.need is not Need.PROCESS and self._may_use_templates:
            try:
                await self._start_templates(attempt)
                await asyncio.gather(*(each.wait_until_paused() for each in self._templates.values()))
            except CannotFork:
                self._may_use_templates = False
                self._close_templates(self._templates)
        self._explain(server)

    async def start_rank(self, rank: int, env: Env, output: Output) -> tuple[Child, ForkClient]:
        """Return the rank's process, and its parent."""
        assert self._server
        source = self._templates.get(rank, self._server)
        if source.can_fork:
            return await source.start_rank(env, output), source
        self._promoted.append(self._templates.pop(rank))
        return await source.start_rank(env, output), self._server

    async def keep_standbys(self, attempt: Attempt, has_stepped: Callable[[], bool]) -> None:
        """While an attempt runs, keep a standby for each rank that came from one, as long as memory allows."""
        if not self._promoted or not self._context.job.max_restarts:
            return
        uses_cuda = any(each.paused.why_fork_is_unsafe == STARTS_CUDA for each in self._promoted)
        await asyncio.sleep(_STANDBY_INTERVAL)
        # What the training needs of a GPU shows only once it has begun.
        while uses_cuda and not has_stepped():
            await asyncio.sleep(_STANDBY_INTERVAL)
        if await self._has_room(_SPARE_MEMORY + sum(each.paused.resident_bytes for each in self._promoted), uses_cuda):
            with contextlib.suppress(NodeFault):  # The ranks' own end reports that.
                # Shielded, so that each is known even if the attempt ends while it is being forked.
                self._starting = asyncio.create_task(self._start_templates(attempt))
                await asyncio.shield(self._starting)
            while await self._has_room(_SPARE_MEMORY // 2, uses_cuda, _SPARE_GPU_MEMORY // 2):
                await asyncio.sleep(_STANDBY_INTERVAL * (5 if uses_cuda else 1))
        self._close_templates(
            [rank for rank, each in self._templates.items() if not (each.is_paused and each.can_fork)]
        )
        self._say("too little memory is free for standby processes, so a restart will repeat those imports")

    async def spared(self) -> tuple[list[int], list[int]]:
        """List the processes that outlast an attempt: those whose children do not, and those whose children do."""
        if self._starting:
            await asyncio.wait([self._starting])
        forking = [each for each in self._clients() if each.is_paused and each.can_fork]
        others = [each for each in self._clients() if each not in forking]
        return [each.process.pid for each in forking], [each.process.pid for each in others]

    def keep_awake(self) -> None:
        for each in self._clients():
            each.keep_awake()

    def close(self) -> None:
        for each in (*self._promoted, *self._clients()):
            each.close()
        self._server, self._templates, self._promoted = None, {}, []

    def log_unfinished(self) -> None:
        """Show what an opening that never ended has printed."""
        for each in self._clients():
            if not each.is_paused and not self._promoted:
                each.log_printed()

    def _clients(self) -> list[ForkClient]:
        return [each for each in (self._server, *self._templates.values()) if each]

    async def _discard_stale(self, ranks: Mapping[int, Env]) -> None:
        """A cold rank would read the job's files anew, so an opening that read one that has changed is run again."""
        while self._promoted:
            self._promoted.pop().close()
        self._close_templates([rank for rank, each in self._templates.items() if not each.alive])
        paused = [each.paused for each in self._clients() if each.is_paused]
        inputs = [item for each in paused for item in each.inputs.items()]
        changed = await asyncio.to_thread(lambda: {path for path, was in inputs if fingerprint(path) != was})
        self._settings["changing_inputs"] += sorted(changed)
        is_fit = self._server and self._server.alive and all(each.is_reusable for each in paused)
        if changed or not is_fit or ranks != self._ranks:
            self.close()

    async def _start_server(self, attempt: Attempt) -> ForkClient:
        context, parsed = self._context, parse_python(self._command)
        assert parsed
        work_dir = await asyncio.to_thread(context.work_dir.resolve)
        script = await asyncio.to_thread((work_dir / parsed.target).resolve)
        per_rank = sorted({name for env in self._ranks.values() for name in env})
        self._settings |= {
            "work_dir": str(work_dir),
            "import_root": str(work_dir if parsed.is_module else script.parent),
        }
        for runs_left in reversed(range(_MOST_RUNS)):
            self._server = server = ForkClient(context, attempt)
            settings = self._settings | {"socket": str(server.socket_path), "per_rank": per_rank}
            env = self._env | {"PHALANX_FORK_SERVER": json.dumps(settings)}
            # It outlives a killed agent just long enough to end the ranks and all that they started.
            server.watch(
                context.children.start(self._command, env, work_dir, server.output.write_end, outlive_agent=True)
            )
            try:
                await server.wait_until_paused()
                break
            except WentTooFar as fault:
                self.close()
                if not runs_left:
                    raise
                if module := fault.change.get("not_early"):
                    self._settings["not_early"].append(module)
                    self._say(str(fault))
                else:
                    self._settings["stop_at"] = fault.change["stop_at"]
        return server

    async def _start_templates(self, attempt: Attempt) -> None:
        for rank, env in self._ranks.items():
            if self._server and rank not in self._templates:
                self._templates[rank] = await self._server.start_template(attempt, env)

    def _close_templates(self, ranks: Collection[int]) -> None:
        for rank in list(ranks):
            self._templates.pop(rank).close()

    async def _has_room(self, memory: int, uses_cuda: bool, gpu_memory: int = _SPARE_GPU_MEMORY) -> bool:
        if await asyncio.to_thread(resources.free_memory) < memory:
            return False
        return not uses_cuda or await gpu_health.least_free_memory(self._context, self._env) >= gpu_memory

    def _explain(self, server: ForkClient) -> None:
        first = next(iter(self._templates.values()), None)
        if obstacle := server.paused.obstacle:
            when = "at every start"
            if first and first.can_fork:
                when = "once"
            elif first:
                when = "and a standby process does so ahead of a restart"
            self._say(f"{obstacle.reason}, so each rank imports {_some(server.paused.lost)} itself, {when}")
        if first and (obstacle := first.paused.obstacle):
            self._say(f"{obstacle.reason}, so each rank imports {_some(first.paused.lost)} itself, at every start")
        for text in (text for each in (server, first) if each for text in each.paused.notices):
            self._say(text)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notice(text)


def _some(modules: list[str]) -> str:
    return ", ".join(modules[:3]) + (" and more" if modules[3:] else "")
