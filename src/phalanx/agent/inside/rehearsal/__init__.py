"""A rehearsal runs a script that was written for GPUs on CPUs."""

from types import ModuleType

from phalanx.agent.inside.imports import Finder


def install(finder: Finder) -> None:
    finder.after_import("torch.cuda", "set_device", _ignore_device_choice)


def _ignore_device_choice(cuda: ModuleType) -> None:
    vars(cuda)["set_device"] = lambda device: None
