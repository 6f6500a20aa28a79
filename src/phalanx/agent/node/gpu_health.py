"""Asking the driver about this node's GPUs: which there are, whether the job can use them, and whether one is gone."""

import json
import os
import re
import sys
from collections.abc import Sequence

from phalanx.agent.context import Context
from phalanx.agent.control import gpu_errors
from phalanx.agent.node import resources
from phalanx.agent.node.environment import Env
from phalanx.record.files import Json
from phalanx.record.outcome import Symptom
from phalanx.record.words import counted

_START_TIMEOUT = 60.0
_QUERY_TIMEOUT = 10.0
_AMD_DRIVER = "/dev/kfd"
# A process of its own asks, because one that has started CUDA cannot fork ranks.
_ASK_DRIVER = """
import ctypes, json
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    print("{}")
else:
    name, version, count = ctypes.c_char_p(), ctypes.c_int(), ctypes.c_int()
    if code := cuda.cuInit(0):
        cuda.cuGetErrorName(code, ctypes.byref(name))
    cuda.cuDriverGetVersion(ctypes.byref(version))
    cuda.cuDeviceGetCount(ctypes.byref(count))
    error = code and (name.value or b"error %d" % code).decode()
    print(json.dumps(dict(error=error, major=version.value // 1000, count=count.value)))
"""


async def list_gpus(context: Context, env: Env) -> str:
    return await _ask(context, resources.GPU_QUERY, env, _START_TIMEOUT)


async def why_unusable(context: Context, env: Env, python: Json) -> str | None:
    """Say why the job cannot use its GPUs, if it cannot. CUDA_VISIBLE_DEVICES alone does not show that they exist."""
    if not context.job.gpus_per_node or context.job.cpu or os.path.exists(_AMD_DRIVER):
        return None
    answer = await _ask(context, [sys.executable, "-I", "-S", "-c", _ASK_DRIVER], env, _START_TIMEOUT)
    found = re.search(r"^\{.*\}$", answer, re.MULTILINE)
    return _problem(json.loads(found[0]), python, context.job.gpus_per_node) if found else None


async def lost_gpu(context: Context, env: Env) -> str | None:
    """Return nvidia-smi's line about one of the job's GPUs that is gone."""
    if not context.job.gpus_per_node:
        return None
    # It exits with an error just when its output matters.
    command = ["sh", "-c", '"$@" || true', "sh", "nvidia-smi", "--query-gpu=name", "--format=csv,noheader", *_ours(env)]
    found = gpu_errors.recognize(await _ask(context, command, env, _QUERY_TIMEOUT))
    return found[1] if found and found[0].symptom is Symptom.GPU_LOST else None


async def least_free_memory(context: Context, env: Env) -> int:
    """Return the free bytes of the job's fullest GPU, or 0 if that is not known."""
    command = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits", *_ours(env)]
    answers = (await _ask(context, command, env, _QUERY_TIMEOUT)).split()
    return min((int(each) * 2**20 if each.isdecimal() else 0 for each in answers), default=0)


def _ours(env: Env) -> list[str]:
    return [f"--id={env['CUDA_VISIBLE_DEVICES']}"] if env.get("CUDA_VISIBLE_DEVICES") else []


async def _ask(context: Context, command: Sequence[str], env: Env, timeout: float) -> str:
    output = context.scratch / f"gpus-{os.urandom(4).hex()}"
    try:
        return await context.children.output_of(command, env, context.scratch, output, timeout) or ""
    finally:
        output.unlink(missing_ok=True)


def _problem(driver: Json, python: Json, wanted: int) -> str | None:
    if not driver:
        return "no NVIDIA driver is installed (libcuda.so.1 is not found)"
    if driver["error"]:
        return f"the driver does not start ({driver['error']})"
    if driver["count"] < wanted:
        return f"the driver shows {counted(driver['count'], 'GPU')}"
    if python.get("torch") and not python.get("cuda"):
        return f"torch {python['torch']} was built without CUDA"
    if python.get("cuda") and int(python["cuda"].partition(".")[0]) > driver["major"]:
        return f"torch {python['torch']} needs CUDA {python['cuda']}, and the driver supports CUDA {driver['major']}"
    return None
