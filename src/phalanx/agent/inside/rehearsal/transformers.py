"""Transformers asks torch's build, and not the device, whether TF32 can be used."""

import sys

from phalanx.agent.inside.rehearsal import patches


def patch() -> None:
    patches.replace(sys.modules["transformers.training_args"], "is_torch_tf32_available", patches.returning(True))
