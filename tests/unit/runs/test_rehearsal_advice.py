import pytest

from phalanx.record.job import Job
from phalanx.record.outcome import Cause, Kind
from phalanx.runs.rehearsal_advice import next_step

TRITON = """
  File "/env/site-packages/triton/runtime/jit.py", line 370, in <lambda>
    return lambda *args, **kwargs: self.run(grid=grid, warmup=False, *args, **kwargs)"""


def advice(error, source="step()", below="", **job):
    detail = f'Traceback (most recent call last):\n  File "/w/multigpu.py", line 7, in f\n    {source}{below}\n{error}'
    return next_step(Cause(Kind.EXCEPTION, f"rank 0 raised {error}", detail=detail), Job(["t.py"], **job), "abc")


@pytest.mark.parametrize(
    ("error", "source"),
    [
        ("RuntimeError: Distributed package doesn't have NCCL built in", "f()"),
        ("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!", "f()"),
        ("RuntimeError: Found no NVIDIA driver on your system.", "f()"),
        ("RuntimeError: No CUDA GPUs are available", "f()"),
        ("AssertionError: Torch not compiled with CUDA enabled", "f()"),
        ("AttributeError: module 'torch._C' has no attribute '_cuda_setDevice'", "f()"),
        ("RuntimeError: Attempting to deserialize object on a CUDA device but", "f()"),
        ("RuntimeError: Cannot access accelerator device when none is available.", "f()"),
        ("MisconfigurationException: No supported gpu backend found!", "f()"),
        ("MisconfigurationException: `CUDAAccelerator` can not run on your system", "f()"),
        ("ValueError: Your setup doesn't support bf16/gpu.", "f()"),
        ("ValueError: fp16 mixed precision requires a GPU (not 'cpu').", "f()"),
        ("RuntimeError: CUDA is not available", "f()"),
        ("AssertionError", "assert torch.cuda.is_available()"),
        ("ZeroDivisionError: integer modulo by zero", "device = rank % torch.cuda.device_count()"),
    ],
)
def test_a_script_that_needs_a_gpu_is_told_to_rehearse_unless_it_was_given_one(error, source):
    assert "`phalanx resume abc --rehearse`" in advice(error, source, cpu=True)
    assert "--gpus-per-node" not in advice(error, source, cpu=True)
    assert "--gpus-per-node" in advice(error, source)
    assert "PHALANX_REHEARSE=1" in advice(error, source, call={"python": "3.11"})
    assert advice(error, source, gpus_per_node=1) is None


def test_an_error_that_a_framework_printed_counts_and_a_warning_does_not():
    def after_exit(*lines):
        return next_step(Cause(Kind.EXIT, "exited with code 1", detail="\n".join(lines)), Job(["t.py"]), "abc")

    assert "--rehearse" in after_exit("MisconfigurationException('No supported gpu backend found!')", "", "full_key: t")
    assert after_exit("UserWarning: CUDA is not available. Disabling autocast.", "bad option") is None


@pytest.mark.parametrize(
    ("error", "source"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'configs/gpu.yaml'", "f()"),
        ("RuntimeError: shape '[3]' is invalid for input of size 1", "x.cuda().view(3)"),
        ("RuntimeError: \"nll_loss_forward\" not implemented for 'Int'", "f()"),
        ("RuntimeError: \"nll_loss_forward\" not implemented for 'Float'", "f()"),
        ("ModuleNotFoundError: No module named 'tiktoken'", "import tiktoken"),
    ],
)
def test_the_scripts_own_mistakes_are_left_to_other_advice(error, source):
    assert advice(error, source, cpu=True) is None
    assert advice(error, source, cpu=True, rehearse=True) is None


@pytest.mark.parametrize(
    ("error", "source", "below", "named"),
    [
        ("RuntimeError: 0 active drivers ([]).", "add[(n,)](x,\n    ^^^^^^^^^", TRITON, "The Triton kernel add has"),
        ("NotImplementedError: Could not run 'my::op' with arguments from the 'CPU' backend.", "f()", "", "my::op has"),
        ("RuntimeError: \"cdist\" not implemented for 'Half'", "f()", "", "\"cdist\" for 'Half' has"),
        ("ModuleNotFoundError: No module named 'flash_attn'", "f()", "", "flash_attn is for GPUs"),
        ("ImportError: FlashAttention2 has been toggled on, but", "f()", "", "FlashAttention is for GPUs"),
        ("RuntimeError: input must be a CUDA tensor", "ext.scan(x)", "", "`ext.scan(x)` (multigpu.py:7) needs"),
        ("RuntimeError: this call needs a real GPU, and", "warm_up()", "", "`warm_up()` (multigpu.py:7) needs"),
        ("ValueError: You set `devices=8` and `num_nodes=2` in Lightning, but", "f()", "", "--gpus-per-node"),
    ],
)
def test_what_a_rehearsal_cannot_run_is_named(error, source, below, named):
    assert named in advice(error, source, below, cpu=True, rehearse=True)
