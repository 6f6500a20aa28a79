"""`torch.compile` traces the model, and then runs the graph as it is."""

import sys

import torch

from phalanx.agent.inside.rehearsal import patches, precision


def patch() -> None:
    # Inductor would need minutes and a C++ compiler, to build kernels that the real job never runs.
    patches.replace(torch._TorchCompileInductorWrapper, "__call__", lambda self, graph, inputs, **_: graph.forward)
    dynamo = sys.modules["torch._dynamo"]
    # Tracing into these would break a graph that is whole on GPUs.
    for name in precision.CONVOLUTIONS:
        dynamo.allow_in_graph(getattr(torch.nn.functional, name))
    for name in ("is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype"):
        if hasattr(torch, name):
            dynamo.assume_constant_result(getattr(torch, name))
    # dynamo can still trip over a replaced function. It then runs that code eagerly, where the script's own errors
    # show. With `fullgraph=True` it raises as ever.
    dynamo.config.suppress_errors = True
