"""Collectives that NCCL has and gloo lacks, in some release or for some shapes, made of those that gloo has."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.agent.inside.rehearsal import patches

_SUM = dist.ReduceOp.SUM
_gloo_all_reduce, _gloo_reduce = dist.all_reduce, dist.reduce


def patch() -> None:
    patches.replace(dist, "all_reduce", _all_reduce)
    patches.replace(dist, "reduce", _reduce)
    patches.replace(dist, "reduce_scatter", _reduce_scatter)
    patches.replace(dist, "all_to_all", _all_to_all)
    # Asked for an average, as FSDP does, gloo's own returns the sum in some releases.
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        patches.replace(dist, name, _reduce_scatter_tensor)
    for name in ("all_gather_into_tensor", "all_gather_single"):
        patches.replace_for_script(dist, name, _all_gather_into_tensor)


def _all_reduce(tensor: Tensor, op: Any = _SUM, group: Any = None, async_op: bool = False) -> Any:
    if op != dist.ReduceOp.AVG:
        return _gloo_all_reduce(tensor, op, group, async_op)
    return _then(_gloo_all_reduce(tensor, _SUM, group, async_op), group, lambda: _divide(tensor, group))


def _reduce(tensor: Tensor, dst: Any = None, op: Any = _SUM, group: Any = None, *args: Any, **kwargs: Any) -> Any:
    if op != dist.ReduceOp.AVG:
        return _gloo_reduce(tensor, dst, op, group, *args, **kwargs)
    return _then(_gloo_reduce(tensor, dst, _SUM, group, *args, **kwargs), group, lambda: _divide(tensor, group))


def _reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: Any = _SUM, group: Any = None, async_op: bool = False
) -> Any:
    whole = _flat(input_list)
    parts = whole.split([each.numel() for each in input_list])  # type: ignore[no-untyped-call]
    work = _all_reduce(whole, op, group, async_op)
    return _then(work, group, lambda: output.copy_(parts[dist.get_rank(group)].view_as(output)))


def _reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: Any = _SUM, group: Any = None, async_op: bool = False
) -> Any:
    return _reduce_scatter(output, _rows(input, output.numel(), group), op, group, async_op)


def _all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    return dist.all_gather(_rows(output_tensor, input_tensor.numel(), group), _flat([input_tensor]), group, async_op)


def _all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Any = None, async_op: bool = False
) -> Any:
    received, sizes = _flat(output_tensor_list), [each.numel() for each in output_tensor_list]

    def copy_out() -> None:
        for output, part in zip(output_tensor_list, received.split(sizes), strict=True):  # type: ignore[no-untyped-call]
            output.copy_(part.view_as(output))

    sent_sizes = [each.numel() for each in input_tensor_list]
    work = dist.all_to_all_single(received, _flat(input_tensor_list), sizes, sent_sizes, group, async_op)
    return _then(work, group, copy_out)


def _then(work: Any, group: Any, finish: Callable[[], object]) -> Any:
    """Complete a collective at once, even an asynchronous one. A rank outside the group has no part in it."""
    if work:
        work.wait()
    if dist.get_rank(group) >= 0:
        with torch.no_grad():
            finish()
    return work


def _divide(tensor: Tensor, group: Any) -> None:
    tensor.copy_(tensor / dist.get_world_size(group))


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.detach().reshape(-1) for each in tensors])


def _rows(whole: Tensor, size: int, group: Any) -> list[Tensor]:
    """Split a tensor into a view for each rank. Like NCCL, this minds the number of elements and not the shape."""
    return list(whole.detach().view(dist.get_world_size(group), size))
