"""TF_CONFIG for MultiWorkerMirroredStrategy, with each rank as a worker."""

import json

from phalanx.agent.control import messages
from phalanx.agent.launchers.base import PerRank
from phalanx.agent.node import network
from phalanx.agent.node.environment import Env
from phalanx.record.files import Json


class TensorFlow(PerRank):
    async def _start_services(self, order: messages.StartServices) -> Json:
        reserved = [self._cleanup.enter_context(self.reserve_port()) for _ in self.ranks]
        return {"workers": [network.with_port(order.own_address, each.getsockname()[1]) for each in reserved]}

    def _variables(self, rank: int, order: messages.StartWorkers) -> Env:
        job = self._context.job
        workers = [address for node in order.services for address in node["workers"]]
        env = {"TF_CONFIG": json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}})}
        if share := job.gpus_per_node // job.procs_per_node:
            # A worker takes every GPU that it sees.
            visible = self._ready.env.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else list(map(str, range(job.gpus_per_node)))
            first = self.topology.local_rank(rank) * share
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + share])
        return env
