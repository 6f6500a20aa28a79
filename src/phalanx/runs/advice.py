"""What to try next, given the cause of a failure."""

import re

from phalanx.record.outcome import Cause, Kind

_BY_SYMPTOM = (
    (
        r"SIGBUS|[Bb]us error|shared memory|/dev/shm|allocate shared|unable to (write to|mmap).*torch_",
        "Shared memory (/dev/shm) is probably too small for the DataLoader's workers. Enlarge it (for a "
        "container, --shm-size), or lower num_workers, prefetch_factor or the batch size.",
    ),
    (
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed|unexpected pos \d+ vs",
        "A disk is full, or its quota is used up. Free some space (`phalanx rm` deletes old runs), then {resume}.",
    ),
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
        r"raised (ModuleNotFound|FileNotFound)Error",
        "The job uses the Python on your PATH and a copy of your folder without its ignored files. Install what "
        "is missing, or bring it in with --link PATH; then {update}.",
    ),
    (
        r"loading the modules and the environment",
        "No rank was started. Mend what the lines above show, then {resume}, with --modules or --environment if "
        "they were wrong, or --update-code if a requirements file was.",
    ),
    (
        r"Ray can never place it",
        "Ask Ray for fewer workers, then {update}; or give the job more with --nodes, --gpus-per-node or "
        "--cpus-per-proc, which {resume} takes too.",
    ),
    (r"still running in its background", "Remove the `&` after the training command, or end with `wait $!`."),
    (
        r"exited with code 0 while",
        "Every rank must take part in every collective. Look for an early exit, or for unequal numbers of batches.",
    ),
)

_BY_KIND = {
    Kind.EXCEPTION: "Mend the error, then {update}.",
    Kind.EXIT: "See why it exited with {logs}; then {update}.",
    Kind.SIGNAL: "See its last output with {logs}. To go on, {resume}.",
    Kind.OUT_OF_MEMORY: "Use fewer loader workers or ranks a node, or give the job more memory; then {resume}.",
    Kind.HANG: "Ranks must make the same collectives in the same order: look for unequal numbers of batches, or "
    "work that only some ranks do. If the job was only slow, `phalanx resume {id} --hang-timeout` with more time.",
    Kind.NODE_LOST: "Check that node's health, then {resume}.",
    Kind.PREEMPTED: "To go on from the job's last checkpoint, {resume}.",
    Kind.ALLOCATION_ENDED: "A job must save within each allocation: in its work folder, behind a link, or in a folder "
    "that its arguments name. See to that, or allow it more time; then {resume}.",
    Kind.SCHEDULER: "No rank's word is on record. Mend what the lines above show, then {resume}.",
    Kind.TIME_LIMIT: "To go on from the job's last checkpoint, {resume}, with --time for another limit.",
    Kind.SETUP_FAILED: "No rank was started. Mend the command, then `phalanx resume {id} --setup COMMAND`.",
    Kind.CHECK_FAILED: "No rank was started. Mend this, then {resume}.",
    Kind.DISK_FULL: "Free some space (`phalanx rm` deletes old runs), check the outputs, and if need be {resume}.",
}


def next_step(cause: Cause, run_id: str) -> str:
    symptoms = "\n".join([cause.message, *cause.detail.splitlines()[-3:]]) if cause.kind is not Kind.HANG else ""
    advice = next((text for pattern, text in _BY_SYMPTOM if re.search(pattern, symptoms)), _BY_KIND[cause.kind])
    rank = "" if cause.rank is None else f" --rank {cause.rank}"
    return advice.format(
        id=run_id,
        resume=f"`phalanx resume {run_id}`",
        update=f"`phalanx resume {run_id} --update-code`",
        logs=f"`phalanx logs {run_id}{rank}`",
    )
