"""Hooks into the frameworks that a script imports. frameworks.md and curves.md in docs/reference describe them.

Each framework has one file, which is imported only once the script has imported that framework. That may be in the
fork server, so a hook asks for its rank and attempt when it is called, and not before.
"""

import functools
import importlib
import os
from types import ModuleType

from phalanx.agent.inside.imports import Finder, Patcher

_FILES = {
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "transformers.trainer": "transformers",
    "torch.utils.tensorboard.writer": "tensorboard",
    "tensorboardX.writer": "tensorboard",
    "wandb": "wandb",
    "hydra.core.utils": "hydra",
    "hydra._internal.hydra": "hydra_point",
}
"""For each module, the file of this package whose `patch` is given it."""


def install(patcher: Patcher, finder: Finder) -> None:
    for module, file in _FILES.items():
        # A point of Hydra's launcher cannot run without its hook.
        if "PHALANX_HOOKS" in os.environ or (file == "hydra_point" and "PHALANX_HYDRA_POINT" in os.environ):
            patcher.after_executing(module, functools.partial(_patch, file))
    finder.before_using_install(_load_all)


def _patch(file: str, module: ModuleType) -> None:
    if hasattr(module, "__path__") or "." in module.__name__:  # Otherwise it is a script of the same name.
        with _load("guard").guarded(module.__name__):
            _load(file).patch(module)


def _load_all() -> None:
    """Later, these names would lead to the installed Phalanx, whose copy of the probe does not run."""
    for file in ("guard", *_FILES.values()):
        _load(file)


@functools.cache
def _load(file: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{file}")
