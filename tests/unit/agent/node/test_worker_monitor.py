"""The order of a node's reports while the run folder stalls."""

import asyncio
import os
from types import SimpleNamespace

from phalanx.agent.control import messages
from phalanx.agent.control.topology import Topology
from phalanx.agent.node import worker_monitor
from phalanx.agent.node.children import Child
from phalanx.record.job import Job


def test_a_dump_that_cannot_be_read_stops_neither_the_loop_nor_the_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_monitor, "_DUMP_READ_TIMEOUT", 0.2)
    os.mkfifo(tmp_path / "dump0")  # Opening it blocks, as on a stalled mount.
    context = SimpleNamespace(job=Job(["true"], gpus_per_node=1), node=0, host="here")
    attempt = SimpleNamespace(flight_recorder_prefix=str(tmp_path / "dump"))
    launcher = SimpleNamespace(topology=Topology.fixed(context.job))

    async def reports():
        sent = asyncio.Queue()
        monitor = worker_monitor.WorkerMonitor(context, attempt, launcher, None, sent.put_nowait)
        monitor.outputs[0] = SimpleNamespace(kept_lines=list)
        monitor.exited(worker_monitor.Worker(0, Child(1, asyncio.Future())), 3)
        try:
            return [type(await asyncio.wait_for(sent.get(), 10)) for _ in range(2)]
        finally:
            (tmp_path / "dump0").write_bytes(b"")

    assert asyncio.run(reports()) == [messages.WorkerFailed, messages.WorkerExited]
