"""What well-known libraries do at import that would otherwise keep ranks from sharing them."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from phalanx.agent.preload import process_state


def _lightnings_rank(module: ModuleType) -> int:
    return module._get_rank() or 0


RANK_READERS: dict[str, Callable[[ModuleType], int]] = {
    "lightning.fabric.utilities.rank_zero": _lightnings_rank,
    "lightning_fabric.utilities.rank_zero": _lightnings_rank,
    "torchmetrics.utilities.prints": lambda module: int(os.environ.get("LOCAL_RANK", 0)),
}
"""These read the rank only to set `rank_zero_only.rank`, which is done again after the fork."""

_DEVICE_QUESTIONS = (
    ("torch._C", "_cuda_getDeviceCount"),
    ("torch._C", "_xpu_getDeviceCount"),
    ("torch._C", "_mps_is_available"),
    ("torch.cuda", "_device_count_nvml"),
)
_DEVICE_STARTS = (("torch._C", "_cuda_init"), ("torch._C", "_xpu_init"))


class PendingRank:
    """Stands for `rank_zero_only.rank` until the rank is known. Any use of it ends the shared part of the opening."""

    def __init__(self, module: ModuleType, on_use: Callable[[], None]) -> None:
        self._module, self._on_use = module, on_use
        module.rank_zero_only.rank = self

    def settle(self) -> None:
        if self._module.rank_zero_only.rank is self:
            self._module.rank_zero_only.rank = self._rank()

    def _rank(self) -> int:
        return RANK_READERS[self._module.__name__](self._module)

    def _use(self, method: str, *others: object) -> Any:
        self._on_use()
        return getattr(self._rank(), method)(*others)


for (
    _name
) in "eq ne lt le gt ge bool int index float hash str repr format add radd sub rsub mul rmul mod floordiv".split():  # noqa: SIM905
    setattr(PendingRank, f"__{_name}__", functools.partialmethod(PendingRank._use, f"__{_name}__"))


def device_guards(
    on_start: Callable[[], None], unwatched: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[tuple[ModuleType, str, Callable[..., Any]]]:
    """Yield replacements for the functions of torch that would start a GPU's driver, each with its module and name."""

    def starting(start: Callable[[], None]) -> None:
        on_start()
        start()

    def asking(question: Callable[[], int]) -> int:
        with unwatched():
            answer = _ask_in_child(question, tuple(item for item in os.environ.items() if "VISIBLE" in item[0]))
        if answer is None:  # It raised an error, which the caller must see.
            on_start()
            return question()
        return answer

    guards: list[tuple[Any, Callable[..., Any]]] = [(_DEVICE_STARTS, starting), (_DEVICE_QUESTIONS, asking)]
    for functions, guard in guards:
        for module, name in functions:
            if original := getattr(sys.modules.get(module), name, None):
                yield sys.modules[module], name, functools.partial(guard, original)


@functools.cache
def _ask_in_child(question: Callable[[], int], visible_devices: object) -> int | None:
    """Merely counting GPUs starts the driver, after which no forked process can use them."""
    read_end, write_end = os.pipe()
    if (pid := process_state.fork()) == 0:
        try:
            os.write(write_end, json.dumps(question()).encode())
        finally:
            os._exit(0)
    os.close(write_end)
    with open(read_end) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(answer) if answer else None
