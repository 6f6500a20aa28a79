"""An Open MPI world with no sshd.

mpirun's "remote shell" leaves each daemon's command in the attempt's folder, for that node's agent to run. What mpirun
then starts is only a placeholder for each rank. The agent starts the rank itself with that placeholder's variables,
so that its output, signals and exit code are as under any launcher.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from phalanx.agent.control import messages
from phalanx.agent.launchers.base import PerRank
from phalanx.agent.node.environment import Env
from phalanx.agent.platforms import conventions
from phalanx.record.files import Json, read_json
from phalanx.record.outcome import Kind

_REMOTE_SHELL = """\
host=$1; shift
printf '%s ' "$@" >"$PHALANX_DAEMONS/.$host" && mv "$PHALANX_DAEMONS/.$host" "$PHALANX_DAEMONS/$host"
"""
_PLACEHOLDER = """\
import json, os, signal
path = os.path.join(os.environ["PHALANX_PLACEHOLDERS"], os.environ["OMPI_COMM_WORLD_RANK"])
ours = ("OMPI_", "PMIX_", "PRTE_", "OPAL_", "ORTE_", "HFI_", "IPATH_")
with open(path + ".draft", "w") as file:
    json.dump({name: value for name, value in os.environ.items() if name.startswith(ours)}, file)
os.rename(path + ".draft", path)
signal.pause()
"""
_SETTINGS = {
    "plm_rsh_no_tree_spawn": "1",
    "orte_leave_session_attached": "1",
    "if_base_do_not_resolve": "1",
    # The placeholders never call MPI_Finalize, and the agents see to a rank's end.
    "orte_allowed_exit_without_sync": "1",
}
_ASK_TIMEOUT = 60.0


class Mpi(PerRank):
    async def _start_services(self, order: messages.StartServices) -> Json:
        context = self._context
        self._folder = self._private_folder(context.scratch / f"mpi-{self._attempt.number}")
        # Segments are named by host and local rank, which nodes on one host would share.
        memory = Path("/dev/shm" if os.path.isdir("/dev/shm") else context.scratch)
        self._segments = self._private_folder(memory / f"{context.scratch.name}-{self._attempt.number}")
        # Under a scheduler's variables, Open MPI would start a job step of its own.
        env = conventions.without_scheduler_variables(self._ready.env)
        env |= {"TMPDIR": str(self._folder), "PHALANX_PLACEHOLDERS": str(self._folder)}
        if self.is_head:
            await self._start_mpirun(env)
        folder, name = self._attempt.path, _host(context.node)

        async def has_command() -> bool:
            return name in await asyncio.to_thread(os.listdir, folder)

        async def has_placeholders() -> bool:
            return all((self._folder / str(rank)).exists() for rank in self.ranks)

        await self.services.wait_for(has_command, "mpirun sent no command")
        self.services.start("Open MPI's daemon", ["sh", "-c", await asyncio.to_thread((folder / name).read_text)], env)
        await asyncio.to_thread((folder / name).unlink)
        await self.services.wait_for(has_placeholders, "Open MPI formed no world")
        return {}

    def _variables(self, rank: int, order: messages.StartWorkers) -> Env:
        env, context = self._ready.env, self._context
        ours = {f"OMPI_MCA_btl_{name}_backing_directory": str(self._segments) for name in ("vader", "sm")}
        if "GLOO_SOCKET_IFNAME" in env and "OMPI_MCA_btl_tcp_if_exclude" not in env:
            ours["OMPI_MCA_btl_tcp_if_include"] = env["GLOO_SOCKET_IFNAME"]
        if context.placement.loopback:
            ours["OMPI_MCA_mpi_yield_when_idle"] = "1"
        ours = {name: value for name, value in ours.items() if name not in env}
        return (read_json(self._folder / str(rank)) or {}) | ours

    async def _start_mpirun(self, env: Env) -> None:
        context, topology = self._context, self.topology
        if not shutil.which("mpirun", path=env.get("PATH")):
            raise context.fault(Kind.CHECK_FAILED, "--launcher mpi needs Open MPI, and mpirun is not on the PATH", 127)
        asked = ["mpirun", "--version"]
        version = await context.children.output_of(asked, env, self._folder, self._folder / "version", _ASK_TIMEOUT)
        if "open-mpi" not in (version or "").lower().replace(" ", "-"):
            raise context.fault(Kind.CHECK_FAILED, "--launcher mpi needs Open MPI, and this mpirun is not that")
        (shell := self._folder / "shell").write_text(_REMOTE_SHELL)
        (hosts := self._folder / "hosts").write_text(
            "".join(f"{_host(node)} slots={topology.procs_per_node}\n" for node in topology.nodes)
        )
        settings = _SETTINGS | {"plm_rsh_agent": f"sh {shell}"}
        if context.placement.loopback:
            settings["oob_tcp_if_include"] = "127.0.0.0/8"
        command = ["mpirun", "--allow-run-as-root", "--hostfile", str(hosts), "-n", str(topology.world_size)]
        command += ["--map-by", "slot", "--bind-to", "none", "--wdir", "/"]
        command += [word for setting in settings.items() for word in ("--mca", *setting)]
        placeholder = [sys.executable, "-I", "-S", "-c", _PLACEHOLDER]
        self.services.start("mpirun", [*command, *placeholder], env | {"PHALANX_DAEMONS": str(self._attempt.path)})


def _host(node: int) -> str:
    """Make up a host name. By their real one, nodes that share a host would take each other's ranks for their own."""
    return f"mpi-node-{node}"
