"""What each rank of a `TorchTrainer` runs."""

from collections.abc import Callable
from typing import Any

from phalanx.train.peers import join_group
from phalanx.train.saving.reported import keep_checkpoints


def run(loop: Callable[..., Any], arguments: tuple[Any, ...], keeping: dict[str, Any]) -> Any:
    join_group()
    keep_checkpoints(**keeping)
    return loop(*arguments)
