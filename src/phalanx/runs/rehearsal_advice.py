"""What to try next when a job failed for lack of a GPU: to rehearse it, or what its rehearsal could not run."""

import re

from phalanx.record.job import REHEARSE_VARIABLE, Job
from phalanx.record.outcome import Cause, Kind

# First come the wordings of torch's CUDA and CPU builds, then those of frameworks, and last those of scripts.
_NO_GPU = re.compile(
    r"doesn't have NCCL built in|NCCL is only supported with GPUs|Found no NVIDIA driver|not compiled with CUDA"
    r"|CUDA driver version is insufficient|has no attribute '_cuda_|not linked with support for cuda|without ATen_cuda"
    r"|deserialize object on (a )?CUDA|Cannot access accelerator device|instantiate dummy base class|'CUDA' backend"
    r"|torch\.cuda\.\w+ not available|only work with .*GPU modules|needs a non-CPU accelerator"
    r"|No backend type associated with device type cpu|device_id parameter must be"
    r"|CUDAAccelerator.? can not run|No supported gpu backend|You requested gpu|doesn't support bf16/gpu"
    r"|can only be used on CUDA"
    r"|(?i:\b(no|needs?|requires?) (an? |a real |at least \w+ )?(CUDA|GPUs?)\b)"
    r"|(?i:\b(CUDA|GPUs?) (is |are )?(not avail|required))"
    r"|(assert|%) .*(cuda|accelerator)\.(is_available|device_count)\("
)
_TOO_FEW_GPUS = re.compile(r"invalid device ordinal|You requested gpu|You set `devices=\d+`")
_OPERATOR = re.compile(
    r"Could not run '([^']+)' with arguments from the '\w*CPU' backend"
    r"|(\"\w+\" not implemented for '(?:BFloat16|Half|Float8\w+)')"
)
_TRITON_LAUNCH = re.compile(r"([\w.]+)\[.*\]\(.*\n(?: +[~^]+\n)? *File \".*/triton/runtime/")
_GPU_PACKAGE = re.compile(
    r"(?:No module named|Import\w*Error:.*?)\W+(flash_attn\w*|triton|apex|xformers|transformer_engine|cupy|libcud\w+)"
    r"|\b(Flash ?Attention) ?\d? (?:has been toggled on|is not available on CPU)"
)
_WANTS_CUDA_TENSOR = re.compile(r"(must|to) be (a |on )?(CUDA|GPU)|[.\s]is_cuda\b|cannot be accessed from Triton", re.I)
_WRONG_PRECISION = re.compile(r"(?i)(dtype|scalar ?type).*\b(BFloat16|Half)\b")
_SOURCE_LINE = re.compile(r'File "(.*)", line (\d+).*\n +(?!File ")(\S.*)')
_NOT_THE_CALLER = re.compile(r"/torch/|/runtime/phalanx/|/contextlib\.py")
_LAST_LINES = 6


def next_step(cause: Cause, job: Job, run_id: str) -> str | None:
    if job.gpus_per_node or cause.kind not in (Kind.EXCEPTION, Kind.EXIT):
        return None
    # Scripts that do run on CPUs also warn that there is no GPU.
    lines = [line for line in cause.detail.splitlines() if line.strip(" ~^") and not re.search("(?i)warn", line)]
    error = "\n".join([cause.message, *lines[-_LAST_LINES:]])
    if job.rehearse:
        return _in_rehearsal(error, cause.detail, run_id)
    if not _NO_GPU.search(error):
        return None
    in_python = f", as {REHEARSE_VARIABLE}=1 does for a Python program" if job.call else ""
    on_gpus = "" if job.cpu else " On a target that has GPUs, ask for them with --gpus-per-node."
    return (
        f"The script needs a GPU, and the job has none. `phalanx resume {run_id} --rehearse` runs it unchanged on "
        f"CPUs and gloo{in_python}.{on_gpus}"
    )


def _in_rehearsal(error: str, traceback: str, run_id: str) -> str | None:
    if _TOO_FEW_GPUS.search(error):
        return (
            "The script does not fit the node's number of GPUs, which in a rehearsal is --gpus-per-node, or else one "
            "for each rank. Make the two agree, and choose a rank's GPU by LOCAL_RANK."
        )
    remedy = f"Have the script do without it when {REHEARSE_VARIABLE} is 1, or run on GPUs."
    if (found := _TRITON_LAUNCH.search(traceback)) and "/triton/runtime/interpreter.py" not in traceback:
        interpret = f"`phalanx resume {run_id} -e TRITON_INTERPRET=1` has Triton interpret it, slowly."
        return f"The Triton kernel {found[1]} has no CPU form. {interpret}"
    if found := _OPERATOR.search(error):
        return f"The kernel {found[1] or found[2].replace(' not implemented', '')} has no CPU form. {remedy}"
    if found := _GPU_PACKAGE.search(error):
        return f"{found[1] or found[2]} is for GPUs, and has no CPU form. {remedy}"
    if _WANTS_CUDA_TENSOR.search(error) or _NO_GPU.search(error):
        return f"{_last_call(traceback)} needs a real GPU. {remedy}"
    if _WRONG_PRECISION.search(error):
        return (
            "This may be the rehearsal's doing. Under autocast, a GPU gives softmax, norms and sums in float32, and "
            "the CPU leaves them in half precision. Add .float() there, or rehearse without mixed precision."
        )
    return None


def _last_call(traceback: str) -> str:
    calls = [call for call in _SOURCE_LINE.findall(traceback) if not _NOT_THE_CALLER.search(call[0])]
    if not calls:
        return "What failed"
    path, line, source = calls[-1]
    return f"`{source}` ({path.rpartition('/')[2]}:{line})"
