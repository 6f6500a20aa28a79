"""Letting ranks destroy their process group and form another, as each job of a Hydra multirun does.

torch gives every new default group the same keys in the store, so a rank that is ahead reads its peers' old addresses.
Here each group after the first gets a prefix. The count of groups is kept in the store, so that it outlasts a process
and starts again with a new store.
"""

import contextlib
import os
import re
import time
from types import ModuleType
from typing import Any

_MOST_RETRIES = 50
_SERVER_HAS_GONE = re.compile(r"reset by peer|Broken pipe|Connection was likely closed|failed to recv", re.IGNORECASE)


def install(c10d: ModuleType) -> None:
    rendezvous, update = c10d.rendezvous, c10d._update_default_pg
    forming: list[tuple[Any, str]] = []
    hosted: list[Any] = []

    def join(url: str, *args: Any, **kwargs: Any) -> tuple[Any, int, int]:
        store, rank, size = next(rendezvous(url, *args, **kwargs))
        counter = _counter(rank, size)
        if rank == 0:
            # It may be the server, to which a peer that is ahead connects before this rank has destroyed its group.
            hosted[:] = [store]
        if earlier := store.add(counter, 0):
            prefix = f"phalanx/group-{size}-{earlier}"
            if rank == 0:
                store.set(prefix, "open")
            else:
                store.wait([prefix])
        forming[:] = [(store, counter)]
        return (c10d.PrefixStore(prefix, store) if earlier else store), rank, size

    def rendezvous_afresh(url: str, *args: Any, **kwargs: Any) -> Any:
        forming.clear()
        if not url.startswith(("env:", "tcp:")):
            return rendezvous(url, *args, **kwargs)
        for _ in range(_MOST_RETRIES):
            try:
                return iter([join(url, *args, **kwargs)])
            except RuntimeError as error:
                if not _SERVER_HAS_GONE.search(str(error)):
                    raise
            # That server was in rank 0's previous process, as in `python first.py && python second.py`.
            # While that process exits, it may still accept connections and reset them.
            time.sleep(0.1)
        return iter([join(url, *args, **kwargs)])

    def update_and_count(group: Any) -> None:
        # Only a group that was formed counts, since one rank alone may try again after a timeout.
        if group is not None and forming:
            store, counter = forming.pop()
            with contextlib.suppress(RuntimeError):  # Rank 0 may have ended already, and its server with it.
                store.add(counter, 1)
        update(group)

    vars(c10d).update(rendezvous=rendezvous_afresh, _update_default_pg=update_and_count)


def _counter(rank: int, size: int) -> str:
    """Another launcher may restart ranks on the same store with unequal counts, so there each process has its own."""
    is_ours = os.environ.get("TORCHELASTIC_RUN_ID") == os.environ.get("PHALANX_RUN_ID")
    return f"phalanx/groups/{size}/{rank}" + ("" if is_ours else f"/{os.getpid()}")
