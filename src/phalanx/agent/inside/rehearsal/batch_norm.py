"""SyncBatchNorm, which torch has only for GPUs. It still involves every rank, so that a rank which skips it hangs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from phalanx.agent.inside.rehearsal import patches
from phalanx.agent.inside.rehearsal.patches import Function


def patch() -> None:
    patches.replace(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", patches.returning(None))
    patches.wrap(nn.SyncBatchNorm, "forward", _on_cpu)


def _on_cpu(original: Function) -> Function:
    def forward(self: Any, input: Tensor) -> Any:
        return _normalize(self, input) if self.training and dist.is_initialized() else original(self, input)

    return forward


def _normalize(layer: Any, batch: Tensor) -> Tensor:
    if batch.shape[1] != layer.num_features:
        raise RuntimeError(f"SyncBatchNorm expected {layer.num_features} channels, and got {batch.shape[1]}")
    channels_last = batch.movedim(1, -1).double()
    rows = channels_last.flatten(end_dim=-2)
    sums = torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
    count, total, squares = _SumOverRanks.apply(sums, layer.process_group)
    mean = total / count
    variance = squares / count - mean.square()
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean += momentum * (mean - layer.running_mean)
            layer.running_var += momentum * (variance * count / (count - 1) - layer.running_var)
    result: Tensor = (channels_last - mean) * torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        result = result * layer.weight
    if layer.bias is not None:
        result = result + layer.bias
    return result.movedim(-1, 1).to(batch.dtype).contiguous()


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.forward(context, gradients[0], context.group), None
