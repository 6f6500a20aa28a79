"""Places to run. A backend gets N nodes and starts one agent on each; the agent does the rest."""

from typing import TYPE_CHECKING

from phalanx.errors import PhalanxError

if TYPE_CHECKING:
    from phalanx.backends.base import Backend


def for_target(target: str) -> "Backend":
    if target == "local":
        from phalanx.backends.local.backend import LocalBackend

        return LocalBackend()
    raise PhalanxError(f"There is no target named {target}. The only one is local.")
