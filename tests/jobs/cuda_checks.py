"""What scripts for GPUs do, for a rehearsal on two ranks. Each check prints its name. The arguments choose groups."""

import concurrent.futures
import contextlib
import copy
import io
import os
import pickle
import sys
import traceback
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
RANK, LOCAL_RANK = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", LOCAL_RANK)
CHECKS = []


def check(group="basic", since=(2, 1)):
    return lambda function: CHECKS.append((group, function)) if since <= RELEASE else None


def of_all_ranks(tensor):
    found = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(found, tensor.detach().contiguous())
    return found


def train_a_step(model, optimizer=None):
    """Ranks see different data, so their weights stay equal only if they share their gradients."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.arange(8.0, device="cuda").view(2, 4) * (RANK + 1)).float().square().mean().backward()
    optimizer.step()


@check()
def devices():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == int(os.environ["LOCAL_WORLD_SIZE"])
    assert torch.cuda.current_device() == LOCAL_RANK
    with torch.cuda.device(0):
        assert torch.cuda.current_device() == 0
    assert torch.cuda.current_device() == LOCAL_RANK
    one = torch.ones(1)
    with torch.device("cuda"):
        by_default = torch.ones(1)
    made = [
        *(one.cuda(), one.cuda(LOCAL_RANK, non_blocking=True), one.pin_memory().to(DEVICE, non_blocking=True)),
        *(one.to(LOCAL_RANK), one.to("cuda", torch.float32), one.to(device=f"cuda:{LOCAL_RANK}")),
        *(torch.ones(1, device=LOCAL_RANK), torch.ones(1, pin_memory=True), torch.tensor([1.0], device="cuda")),
        *(torch.ones_like(one, device=DEVICE), one.new_ones(1, device=DEVICE), by_default),
        *(torch.cuda.FloatTensor([1]), one.type("torch.cuda.FloatTensor"), one.type(torch.cuda.FloatTensor)),
    ]
    assert all(torch.equal(each, one) for each in made)
    assert nn.Linear(1, 1, device="cuda").to(LOCAL_RANK).cuda().to(DEVICE, torch.float64).weight.dtype == torch.float64
    assert torch.fft.fftfreq(2, device="cuda").shape == (2,)
    assert nn.DataParallel(nn.Linear(1, 1).cuda(), device_ids=[0])(one).shape == (1,)


@check()
def what_is_not_about_gpus_is_unchanged():
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    assert torch.ones(1).to("meta").is_meta
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    if hasattr(torch.jit, "script"):  # The newest torch has no TorchScript.
        assert torch.jit.script(scripted)(torch.ones(2)).tolist() == [2, 2]
        assert torch.jit.script(nn.Conv1d(1, 1, 1))(torch.ones(1, 3)).shape == (1, 3)
    assert torch.fx.symbolic_trace(nn.Conv1d(1, 1, 1))(torch.ones(1, 3)).shape == (1, 3)


def scripted(x):
    return x + torch.ones(2) + torch.zeros_like(x).to(torch.float32)


@check()
def real_mistakes_still_fail():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        nn.Linear(3, 1).cuda()(torch.ones(1, 2).cuda())
    with pytest.raises(RuntimeError, match="Invalid device string"):
        torch.ones(1).to("cuda:first")
    with pytest.raises(RuntimeError, match="device type"):
        torch.ones(1).to("gpu")
    with pytest.raises(TypeError, match="unexpected keyword argument 'devices'"):
        DistributedDataParallel(nn.Linear(1, 1), devices=[0])
    with pytest.raises(RuntimeError, match="invalid for input of size 3"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))


@check()
def a_gpu_beyond_the_nodes_ranks_is_warned_of_once():
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        torch.ones(1, device="cuda:5").to(5)
    assert printed.getvalue().count("warning: cuda:5 is used on a node with") == 1


@check()
def properties_and_memory():
    assert torch.cuda.get_device_properties(DEVICE).total_memory == torch.cuda.mem_get_info()[1] > 0
    assert "rehearsal" in torch.cuda.get_device_name(0)
    assert torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.is_bf16_supported()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated(DEVICE) == torch.cuda.memory_stats()["active_bytes.all.peak"] == 0
    assert torch.cuda.memory_summary()


@check()
def streams_and_events():
    start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("copy"):
        torch.ones(1).cuda(non_blocking=True).record_stream(torch.cuda.current_stream())
    torch.cuda.current_stream().wait_stream(stream)
    stream.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0


@check()
def randomness():
    torch.cuda.manual_seed_all(1)
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    first = torch.rand(2, device="cuda", generator=generator)
    assert torch.equal(first, torch.rand(2, generator=torch.Generator().manual_seed(1)))
    states = torch.cuda.get_rng_state_all()
    first = torch.rand(2, device="cuda")
    torch.cuda.set_rng_state_all(states)
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # As a real GPU's is.
    with torch.random.fork_rng(devices=[LOCAL_RANK]):
        torch.rand(2)
    assert torch.equal(first, torch.rand(2, device="cuda"))


@check()
def a_checkpoint_from_a_gpu():
    saved, from_gpu = io.BytesIO(), io.BytesIO()
    torch.save(torch.arange(3), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(from_gpu, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    assert b"cuda:7" in from_gpu.getvalue()
    for location in (None, "cuda", DEVICE, {"cuda:7": "cuda:0"}, lambda storage, _: storage.cuda(LOCAL_RANK)):
        assert torch.load(io.BytesIO(from_gpu.getvalue()), map_location=location).tolist() == [0, 1, 2]


@check()
def threads_loaders_and_backward():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: torch.ones(1, device="cuda").item()).result() == 1
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
    assert sum(batch.cuda().sum() for batch in loader) == 6
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: x * torch.full((1,), 3.0, device="cuda"), x, use_reentrant=True).backward()
    assert x.grad == 3


@check()
def ddp_with_mixed_precision():
    model = DistributedDataParallel(nn.Linear(4, 2).to(DEVICE), device_ids=[LOCAL_RANK], output_device=LOCAL_RANK)
    before = model.module.weight.clone()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
    scaler = torch.cuda.amp.GradScaler(init_scale=4)
    with torch.autocast("cuda", torch.bfloat16):
        assert model.module(torch.ones(4)).dtype == torch.get_autocast_gpu_dtype() == torch.bfloat16
        assert torch.is_autocast_enabled()
    with torch.cuda.amp.autocast():
        output = model(torch.full((1, 4), RANK - 0.25, device="cuda"))
    assert output.dtype == (torch.float16 if RELEASE >= (2, 2) else torch.bfloat16)
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == (4 if RELEASE >= (2, 3) else 1)
    assert torch.equal(*of_all_ranks(model.module.weight)) and not torch.equal(before, model.module.weight)


@check()
def layers_in_half_precision():
    convolution, images = nn.Conv2d(1, 2, 3).cuda(), torch.rand(1, 1, 4, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        output = convolution(images)
        nn.LSTM(4, 4).cuda()(images[0])[0].sum().backward()
    torch.testing.assert_close(output, convolution(images).bfloat16())
    assert convolution.half()(images.half()).dtype == torch.float16
    with pytest.raises(RuntimeError, match="should be the same"):
        convolution(images)


@check()
def sync_batch_norm_equals_batch_norm_of_all_ranks():
    whole = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    own = slice(2) if RANK == 0 else slice(2, 5)
    part, plain = whole[own].detach().requires_grad_(), nn.BatchNorm1d(3)
    synced = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), [LOCAL_RANK])
    expected, output = plain(whole), synced(part)
    for each in (expected, output):
        each.pow(3).sum().backward()
    torch.testing.assert_close(output, expected[own])
    torch.testing.assert_close(part.grad, whole.grad[own])
    torch.testing.assert_close(synced.module.state_dict(), plain.state_dict())


@check()
def collectives():
    group, own = dist.new_group(backend="nccl"), torch.tensor([1.0, 2.0], device="cuda") + 10 * RANK
    dist.barrier(device_ids=[LOCAL_RANK])
    dist.all_reduce(mean := own.clone(), op=dist.ReduceOp.AVG, group=group, async_op=True).wait()
    assert mean.tolist() == [6, 7]
    dist.reduce(mean := own.clone(), 0, dist.ReduceOp.AVG)
    assert RANK != 0 or mean.tolist() == [6, 7]
    dist.reduce_scatter_tensor(part := torch.empty(1), own)
    assert part.item() == [12, 14][RANK]
    dist.reduce_scatter(part, list(own.split(1)), op=dist.ReduceOp.AVG)
    assert part.item() == [6, 7][RANK]
    dist.all_gather_into_tensor(stacked := torch.empty(2, 2), own)
    assert stacked.tolist() == [[1, 2], [11, 12]]
    dist.all_to_all(parts := [torch.empty(1), torch.empty(1)], list(own.split(1)))
    assert torch.cat(parts).tolist() == [[1, 11], [2, 12]][RANK]
    dist.broadcast_object_list(objects := [RANK], device=DEVICE)
    assert objects == [0]


@check(since=(2, 7))
def accelerator():
    assert torch.accelerator.is_available()
    assert dist.get_default_backend_for_device(torch.accelerator.current_accelerator()) == "nccl"
    torch.accelerator.set_device_index(LOCAL_RANK)
    torch.accelerator.synchronize()


@check("heavy")
def compiled():
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast("cuda", torch.bfloat16):
                x = nn.functional.conv1d(x.to(DEVICE), torch.ones(2, 2, 1, device=DEVICE).cuda())
                if torch.is_autocast_enabled() and torch.cuda.is_available():
                    x = x + torch.tensor([0.0], device=LOCAL_RANK) + torch.zeros_like(x)
                return super().forward(x)

    whole = RELEASE >= (2, 3)  # Before that, torch itself fails on a whole graph under DDP.
    model = DistributedDataParallel(torch.compile(Model(4, 2).cuda(), mode="max-autotune", fullgraph=whole), [DEVICE])
    train_a_step(model)
    assert torch.equal(*of_all_ranks(model.module.weight))
    assert "_orig_mod.weight" in model.module.state_dict()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: torch._dynamo.graph_break(), fullgraph=True)(torch.ones(1))


@check("heavy")
def compiled_with_calls_to_cuda():
    @torch.compile
    def timed(x):
        event = torch.cuda.Event()
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0):
            x = x.to(torch.cuda.current_device()) + torch.rand(1, generator=torch.Generator("cuda")).floor()
        event.record(torch.cuda.current_stream())
        torch.cuda.synchronize()
        return x + 1

    assert timed(torch.ones(1)) == 2


@check("heavy", since=(2, 7))
def fully_shard():
    from torch.distributed.fsdp import fully_shard

    for mesh in (None, dist.init_device_mesh("cuda", (2,))):
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        replica = DistributedDataParallel(copy.deepcopy(model))
        for each in (fully_shard(model, mesh=mesh), replica):
            train_a_step(each)
        torch.testing.assert_close(model.weight.full_tensor(), replica.module.weight)


@check("heavy", since=(2, 7))
def first_fsdp():
    from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

    for options in ({}, {"device_id": torch.cuda.current_device(), "sync_module_states": True}):
        torch.manual_seed(0)
        replica = DistributedDataParallel(nn.Linear(4, 2))
        model = FullyShardedDataParallel(copy.deepcopy(replica.module).cuda(), **options)
        for each in (model, replica):
            train_a_step(each)
        with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(offload_to_cpu=True)):
            torch.testing.assert_close(model.state_dict(), replica.module.state_dict())


# From Python 3.14, loader workers import this file anew.
if __name__ == "__main__":
    torch.cuda.set_device(LOCAL_RANK)
    dist.init_process_group("nccl", **({"device_id": DEVICE} if RELEASE >= (2, 3) else {}))
    failed = False
    for group, function in CHECKS:
        if group in sys.argv[1:]:
            try:
                function()
                print("passed", function.__name__)
            except Exception:
                failed = True
                traceback.print_exc()
    dist.destroy_process_group()
    sys.exit(failed)
