"""Starting the real torchrun, and reading from its summary how its workers ended."""

import re

from phalanx.agent.control import messages
from phalanx.agent.launchers.base import Launcher, WorkerSpec
from phalanx.agent.node import command

_ENDED = re.compile(r"rank\s*: (\d+) \(local_rank: \d+\)\s+exitcode\s*: (-?\d+)")


class Torchrun(Launcher):
    reports_ranks_exceptions = True

    def workers(self, order: messages.StartWorkers) -> list[WorkerSpec]:
        context, topology = self._context, self.topology
        pipe_prefix = str(context.scratch / f"{self._attempt.number}-rank-")
        torchrun = [
            *(command.python_for(self._ready.command, self._ready.env), "-m", "torch.distributed.run"),
            f"--nnodes={topology.node_count}",
            f"--nproc-per-node={topology.procs_per_node}",
            f"--node-rank={topology.node_rank(context.node)}",
            f"--master-addr={order.head_address}",
            f"--master-port={order.port}",
            f"--rdzv-id={context.launch.run.id}",
            "--max-restarts=0",
            # Each rank writes to its own pipe, which gives it its own log.
            *("--no-python", "sh", "-c", 'exec "$@" >"$0$RANK" 2>&1', pipe_prefix),
            # torchrun fills in `$name` patterns, and takes `$$` for a dollar sign.
            *(word.replace("$", "$$") for word in self._ready.command),
        ]
        return [WorkerSpec(None, torchrun, {})]


def failed_ranks(lines: list[str]) -> dict[int, int]:
    """Read each failed rank's exit code. The rank that torchrun saw fail first, and prints last, comes first."""
    return {int(rank): int(code) for rank, code in reversed(_ENDED.findall("\n".join(lines)))}
