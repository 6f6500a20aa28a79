"""`torch.compile` traces the model, and then runs the graph as it is."""

import sys

import torch

from phalanx.agent.inside.rehearsal import patches


def patch() -> None:
    # Inductor would need minutes and a C++ compiler, to build kernels that the real job never runs.
    patches.replace(torch._TorchCompileInductorWrapper, "__call__", lambda self, graph, inputs, **_: graph.forward)
    # dynamo can trip over a replaced function. It then runs that code eagerly, where the script's own errors still
    # show. With `fullgraph=True` it raises as ever.
    sys.modules["torch._dynamo"].config.suppress_errors = True
