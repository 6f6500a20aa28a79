"""What to try next, given the cause of a failure."""

import re

from phalanx.record.outcome import EXIT_TIMED_OUT, Cause, Kind, Symptom

_SHARED_MEMORY = (
    "Shared memory (/dev/shm) is probably too small for the DataLoader's workers or for NCCL. Enlarge it (for a "
    "container, --shm-size), or lower num_workers, prefetch_factor or the batch size."
)
_NODES_FAULT = "The node is at fault, not your code. Tell whoever looks after {host}: "
_GO_ON = " To go on, {resume}."
_FIND_THE_KERNEL = (
    "The traceback may point past the faulty line: `phalanx resume {id} -e CUDA_LAUNCH_BLOCKING=1` shows the right one."
)
_OWN_TIMEOUT = "The process group's own timeout ran out, so --hang-timeout does not help. "
_LONGER_TIMEOUT = "give init_process_group, or the framework that calls it, a longer timeout"
_SAME_COLLECTIVES = (
    "Every rank must make the same collectives in the same order: look for unequal numbers of batches, or work that "
    "only some ranks do."
)
_STORAGE = "The file system is at fault, not your code or a node. Tell whoever looks after it; once it works, {resume}."
_FULL_DISK = r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed|unexpected pos \d+ vs"
_SEE_NCCL = "`phalanx resume {id} -e NCCL_DEBUG=INFO` shows what NCCL tried."

_BY_SYMPTOM = {
    Symptom.ECC: _NODES_FAULT + "`nvidia-smi -q -d ECC` shows the GPU, which needs a reset or a replacement." + _GO_ON,
    Symptom.NVLINK: _NODES_FAULT + "`nvidia-smi nvlink -e` and the Xid lines of `dmesg` show the link." + _GO_ON,
    Symptom.GPU_LOST: _NODES_FAULT + "it needs a reboot, and the Xid lines of `dmesg` show why." + _GO_ON,
    Symptom.FABRIC_NOT_READY: _NODES_FAULT + "its Fabric Manager must run, in the driver's version." + _GO_ON,
    Symptom.ADAPTER_FAILED: _NODES_FAULT + "`ibstat` and `dmesg` show the adapter." + _GO_ON,
    Symptom.DEVICE_ASSERT: "This is a bug in the code or the data, most often a label or a token id that is out of "
    "range. " + _FIND_THE_KERNEL,
    Symptom.ILLEGAL_ACCESS: "This is most often a bug in a kernel, or a bad index. " + _FIND_THE_KERNEL,
    Symptom.UNCLEAR_GPU_ERROR: "A kernel's bug and a faulty GPU can both cause this. If it comes back only on {host}, "
    "look there at `nvidia-smi` and the Xid lines of `dmesg`. " + _FIND_THE_KERNEL,
    Symptom.DRIVER: "Compare `nvidia-smi` on {host} with `torch.version.cuda`. Install a torch that fits the driver, "
    "or have the driver fixed; then {resume}.",
    Symptom.SHARED_GPU: "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first collective, and "
    "start no more ranks than there are GPUs; then {update}.",
    Symptom.SHARED_MEMORY: _SHARED_MEMORY,
    Symptom.WATCHDOG_STUCK: "Look at the Xid lines of `dmesg` on {host}. If the rank was only slow, as in a long "
    "compilation, `phalanx resume {id} -e TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=1800`.",
    Symptom.ABSENT_RANK: f"{_OWN_TIMEOUT}{_SAME_COLLECTIVES} If that work is only slow, {_LONGER_TIMEOUT}; "
    "then {update}.",
    Symptom.RENDEZVOUS_TIMEOUT: f"{_OWN_TIMEOUT}Every rank must call init_process_group and each new_group, with the "
    f"same world size. If some are only slow to get there, {_LONGER_TIMEOUT}; then {{update}}.",
    Symptom.MISMATCH: "Ranks must make the same collectives in the same order, on tensors of the same size. Look for a "
    "branch that depends on the rank or on its data; then {update}.",
    Symptom.COLLECTIVE_TIMEOUT: _OWN_TIMEOUT + "Suspect the network or a stuck GPU, or process groups that ranks use "
    "in different orders. `phalanx target check` tries the network, and " + _SEE_NCCL,
    Symptom.INFINIBAND_SETUP: "Check that `ulimit -l` is unlimited on {host}, and that NCCL_IB_HCA and "
    "NCCL_IB_GID_INDEX fit its adapters. " + _SEE_NCCL,
    Symptom.INFINIBAND: "No rank failed by itself, so suspect the link between {host} and the peer named above: "
    "look at `ibstat` on both. If it is only congested, `phalanx resume {id} -e NCCL_IB_TIMEOUT=22`.",
    Symptom.NCCL_REMOTE: "No rank failed by itself, so suspect the network, a firewall or NCCL_SOCKET_IFNAME. "
    + _SEE_NCCL,
    Symptom.NCCL_SYSTEM: "Check NCCL_SOCKET_IFNAME, the size of /dev/shm and `ulimit -l` on {host}. " + _SEE_NCCL,
    Symptom.STORAGE_STALLED: _STORAGE,
    Symptom.HELPER_DIED: "That process is Phalanx's, so please report this. Meanwhile, a run with "
    "--no-preload does without it.",
}

_BY_WORDING = (
    (r"^the allocation \(Slurm job ", "To go on from the job's last checkpoint, {resume} inside another allocation."),
    (
        r"the on-success command exited",
        "The training is done, and its outputs are kept. Run what failed by hand in the work folder, since "
        "{resume} would start the ranks again.",
    ),
    (
        r"GLOO_SOCKET_IFNAME=.* names no interface",
        "No rank was started. `phalanx resume {id} -e GLOO_SOCKET_IFNAME=` lets Phalanx choose the interface.",
    ),
    (r"SIGBUS|[Bb]us error|shared memory|/dev/shm|allocate shared|unable to (write to|mmap).*torch_", _SHARED_MEMORY),
    (
        _FULL_DISK,
        "A disk is full, or its quota is used up. Free some space (`phalanx rm` deletes old runs), then {resume}.",
    ),
    (r"Input/output error|Stale file handle|transport endpoint shutdown", _STORAGE),
    (
        r"ran out of GPU memory",
        "Lower the batch size, or use mixed precision, activation checkpointing or sharding; then {update}.",
    ),
    (
        r"was killed by SIGKILL|exited with code 137",
        "Something outside the job killed it. That is possibly for lack of memory, but the kernel counted no "
        "such kill here: look at peak memory in `phalanx status {id}`, and at `dmesg`. To go on, {resume}.",
    ),
    (
        r"was killed by SIG(SEGV|ABRT|ILL|FPE)",
        "Native code crashed; the lines above show where Python was. Check that extensions were built for "
        "this torch, then {resume}.",
    ),
    (
        r"raised ModuleNotFoundError",
        "Install it in the job's Python, which `phalanx shell {id} -- which python` names, or list it in a file for "
        "--requirements; then {resume}. If the module is your own, {update}.",
    ),
    (
        r"raised FileNotFoundError",
        "`phalanx shell {id}` shows the files as the job saw them, and --link PATH brings one in. Then {update}.",
    ),
    (
        r"own timeout ran out while",
        "To stay longer, stop with torch.distributed.breakpoint() on every rank, or " + _LONGER_TIMEOUT + "; "
        "then {update}.",
    ),
    (
        r"no debugger can attach",
        "Remove the breakpoint, then {update}; or debug on another target, such as this machine with --rehearse.",
    ),
    (
        r"loading the modules and the environment",
        "No rank was started. Fix what the lines above show, then {resume}, with --modules or --environment if "
        "they were wrong, or --update-code if a requirements file was.",
    ),
    (
        r"Ray can never place it",
        "Ask Ray for fewer workers, then {update}; or give the job more with --nodes, --gpus-per-node or "
        "--cpus-per-proc, which {resume} takes too.",
    ),
    (
        r"error: unrecognized arguments|Error: No such option",
        "The script refused its arguments. If they are Phalanx's options, start a new run with them before the "
        "script. To give the script others, `phalanx resume {id} -- ARGS`.",
    ),
    (r"still running in its background", "Remove the `&` after the training command, or end with `wait $!`."),
    (
        r"exited with code 0 while",
        "Every rank must take part in every collective. Look for an early exit, or for unequal numbers of batches.",
    ),
)

_BY_KIND = {
    Kind.EXCEPTION: "",
    Kind.EXIT: "See why it exited with {logs}; then {update}.",
    Kind.SIGNAL: "See its last output with {logs}. To go on, {resume}.",
    Kind.OUT_OF_MEMORY: "Use fewer loader workers or ranks a node, or give the job more memory; then {resume}.",
    Kind.HANG: _SAME_COLLECTIVES,
    Kind.NETWORK: "Check the network between the nodes, then {resume}.",
    Kind.HARDWARE: "Have {host} checked, then {resume}.",
    Kind.NODE_LOST: "Check that node's health, then {resume}.",
    Kind.PREEMPTED: "To go on from the job's last checkpoint, {resume}.",
    Kind.ALLOCATION_ENDED: "A job must save within each allocation: in its work folder, behind a link, or in a folder "
    "that its arguments name. Make it do so, or allow it more time; then {resume}.",
    Kind.RESIZED: "To go on from the job's last checkpoint, {resume}.",
    Kind.SCHEDULER: "No rank recorded a result. Fix what the lines above show, then {resume}.",
    Kind.TIME_LIMIT: "To go on from the job's last checkpoint, {resume}, with --time for another limit.",
    Kind.SETUP_FAILED: "No rank was started. Fix the command, then `phalanx resume {id} --setup COMMAND`.",
    Kind.CHECK_FAILED: "No rank was started. Fix this, then {resume}.",
    Kind.INTERNAL_ERROR: "This is a bug in Phalanx; please report it with the lines above. To go on, {resume}.",
    Kind.STORAGE: _STORAGE,
    Kind.DISK_FULL: "Free some space (`phalanx rm` deletes old runs), check the outputs, and if need be {resume}.",
}


def met_full_disk(cause: Cause) -> bool:
    return cause.kind is Kind.DISK_FULL or bool(
        re.search(_FULL_DISK, _wording(cause)) and "/dev/shm" not in cause.message
    )


def after_full_disk(attempt: int, run_id: str) -> str:
    return (
        f"Attempt {attempt} found that a disk is full or its quota used up, which may have cut a checkpoint short. If "
        f"this error comes from loading one, free some space, move that file away, then `phalanx resume {run_id}`."
    )


def _wording(cause: Cause) -> str:
    # A hang's detail is stacks, and an internal error's is our own traceback. Neither is the job's error.
    is_the_jobs = cause.kind not in (Kind.HANG, Kind.INTERNAL_ERROR)
    return "\n".join([cause.message, *cause.detail.splitlines()[-3:]]) if is_the_jobs else ""


def next_step(cause: Cause, run_id: str) -> str | None:
    """Return None where the error says all that there is to say."""
    wording = _wording(cause)
    advice = next((text for pattern, text in _BY_WORDING if re.search(pattern, wording)), _BY_KIND[cause.kind])
    if cause.symptom:
        advice = _BY_SYMPTOM[cause.symptom]
    elif cause.kind is Kind.HANG and cause.exit_code == EXIT_TIMED_OUT:
        advice += " If the job was only slow, `phalanx resume {id} --hang-timeout` with more time."
    if not advice:
        return None
    rank = "" if cause.rank is None else f" --rank {cause.rank}"
    return advice.format(
        id=run_id,
        host=cause.host or "the nodes",
        resume=f"`phalanx resume {run_id}`",
        update=f"`phalanx resume {run_id} --update-code`",
        logs=f"`phalanx logs {run_id}{rank}`",
    )
