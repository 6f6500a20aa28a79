"""A rehearsal runs a script that was written for GPUs on CPUs.

The script is told that it has GPUs, and every device that it names becomes the CPU. torch itself is told that there
are none, so that it takes the paths which fit its tensors.

Functions are wrapped rather than intercepted by a `TorchFunctionMode`, which holds for one thread only, is off during
`backward`, and slows every operation.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from phalanx.agent.inside.imports import Finder

_PARTS = {
    "torch": ("tensors", "cuda", "streams", "precision", "distributed", "collectives", "batch_norm"),
    "torch._dynamo": ("compiler",),
    "torch.distributed.fsdp": ("fsdp",),
    "transformers.training_args": ("transformers",),
}
"""For each module, the files of this package whose `patch` is called once it is imported."""


def install(finder: Finder) -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Transformers would download kernels for the GPU.
    sys.meta_path.insert(sys.meta_path.index(finder), _PatchingFinder())


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PARTS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for part in _PARTS.get(module.__name__, ()):
                    importlib.import_module(f"{__name__}.{part}").patch()

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec
