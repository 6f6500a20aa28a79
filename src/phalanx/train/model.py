"""Moving a model to its device, and wrapping it for DDP or FSDP."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from phalanx import torch_versions
from phalanx.train.context import TrainError, get_context, get_device
from phalanx.train.gradient_weight import gradient_weight
from phalanx.train.peers import join_group
from phalanx.train.waits import waits

replicated: Any = WeakIdKeyDictionary()
"""The parameters that DDP keeps equal on all ranks."""

_SMALLEST_SHARD_UNIT = 1_000_000


def prepare_model(
    model: nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Move `model` to this rank's device and wrap it for "ddp" or "fsdp", at any world size.

    `parallel_strategy_kwargs` go to DistributedDataParallel or to `fully_shard`.
    """
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise TrainError(f'parallel_strategy must be "ddp", "fsdp" or None, not {parallel_strategy!r}.')
    join_group()
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    options = dict(parallel_strategy_kwargs or {})
    if parallel_strategy == "fsdp":
        return _shard(model, device, options)
    if move_to_device:
        model = model.to(device)
    if parallel_strategy is None or not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    if {parameter.device for parameter in model.parameters()} == {device} and device.type == "cuda":
        options.setdefault("device_ids", [device])
    return Replica(model, **options)


class Replica(DistributedDataParallel):
    """DDP that sums in the same order in every step, and has the attributes and state dict of its model."""

    _training_shares_buffers = True

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        # DDP would regroup its buckets after the first step, so that a resumed step summed in another order.
        # It regroups only once, so have that done now, in the reverse order of the parameters.
        self.reducer._push_all_rebuilt_params()
        self.reducer._rebuild_buckets()
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        for name, parameter in module.named_parameters():
            if name not in self.parameters_to_ignore and self.process_group.size() == get_context().get_world_size():
                replicated[parameter] = True
        trained[-1].register_post_accumulate_grad_hook(waits.time_reduction)  # type: ignore[no-untyped-call]

    def _ddp_init_helper(self, parameters: Any, sparse: Any, names: Any, static_graph: bool) -> None:
        if static_graph or not self.find_unused_parameters:  # Otherwise DDP never regroups.
            names = {len(parameters) - 1 - index: name for index, name in names.items()}
            parameters, sparse = parameters[::-1], sparse[::-1]
        super()._ddp_init_helper(parameters, sparse, names, static_graph)  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pre_forward(self, *inputs: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            waits.step_begins()
            gradient_weight.apply_to(self.module.parameters())
        # Evaluation involves no peer, so ranks may do different amounts of it. Training always shares buffers.
        self.require_forward_param_sync = torch.is_grad_enabled() and self._training_shares_buffers
        with waits.on("peers"):
            return super()._pre_forward(*inputs, **keywords)  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _post_forward(self, output: Any) -> Any:
        if torch.is_grad_enabled():
            self._training_shares_buffers = self.require_backward_grad_sync
        return super()._post_forward(output)  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        # torch's own checkpoint helpers expect the prefix of a DDP model, and so does an enclosing module.
        for_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.")
        owner: Any = super() if for_torch or keywords.get("prefix") else self.module
        return owner.state_dict(*args, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **keywords: Any) -> Any:
        prefixed = all(key.startswith("module.") for key in state_dict) and not hasattr(self.module, "module")
        owner: Any = super() if prefixed else self.module
        return owner.load_state_dict(state_dict, *args, **keywords)


def _shard(model: nn.Module, device: torch.device, options: dict[str, Any]) -> nn.Module:
    """Each large member of a ModuleList or Sequential, as a transformer's blocks are, is gathered on its own."""
    from torch.distributed.device_mesh import init_device_mesh

    if problem := torch_versions.too_old_for_fsdp(torch.__version__, device.type):
        raise TrainError(problem)
    if "mesh" not in options:
        options["mesh"] = init_device_mesh(device.type, (get_context().get_world_size(),))
    sums_gradients, size = torch_versions.fsdp_sums_gradients(options), options["mesh"].size()
    unit: Any
    for unit in [*_blocks(model), model]:
        torch_versions.fully_shard(unit, **options)
        if sums_gradients:
            unit.set_all_reduce_hook(lambda gradients: gradients.div_(size))
        # This runs after FSDP's own hook, so it sees the gathered parameters.
        unit.register_forward_pre_hook(_before_forward)
    model.register_forward_pre_hook(lambda *_: waits.step_begins() if torch.is_grad_enabled() else None)
    return model


def _before_forward(unit: nn.Module, inputs: Any) -> None:
    gradient_weight.apply_to(parameter for parameter in unit.parameters() if not hasattr(parameter, "device_mesh"))


def _blocks(model: nn.Module) -> list[nn.Module]:
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> list[nn.Module]:
        found = []
        for child in module.children():
            parameters = list(child.parameters())
            is_block = (
                isinstance(module, nn.ModuleList | nn.Sequential)
                and not isinstance(child, nn.ModuleList | nn.ModuleDict)
                and sum(parameter.numel() for parameter in parameters) >= _SMALLEST_SHARD_UNIT
                and all(uses[id(parameter)] == 1 for parameter in parameters)  # Tied weights stay with the root.
            )
            found += [child] if is_block else within(child)
        return found

    return within(model)
