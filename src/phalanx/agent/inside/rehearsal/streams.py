"""CUDA's streams and events. Work on the CPU is done when its call returns, so there is nothing to wait for."""

import contextlib
import functools
import sys
import time
from typing import Any

import torch

from phalanx.agent.inside.rehearsal import patches


def patch() -> None:
    default = Stream()
    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        results = {"current_stream": default, "default_stream": default, "stream": default, "synchronize": None}
        for name, result in results.items():
            if hasattr(module, name):
                # dynamo takes a function of this name for torch's own, and expects real streams. A partial is traced.
                setattr(module, name, functools.partial(patches.returning(result)))
    vars(torch.cuda).update(Stream=Stream, Event=Event)
    if bases := sys.modules.get("torch._streambase"):  # Up to 2.5, dynamo asserts that they derive from these.
        bases._StreamBase.register(Stream)
        bases._EventBase.register(Event)


class Event:
    def __init__(self, *args: Any, **options: Any) -> None:
        self._recorded: float | None = None

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._recorded is None or end_event._recorded is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded - self._recorded) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(contextlib.nullcontext[None]):
    device = torch.device("cpu")
    cuda_stream = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass
