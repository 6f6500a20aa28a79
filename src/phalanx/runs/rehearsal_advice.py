"""What to try next when a job failed for lack of a GPU."""

from phalanx.record.job import Job
from phalanx.record.outcome import Cause


def next_step(cause: Cause, job: Job, run_id: str) -> str | None:
    if job.cpu and not job.rehearse and "No CUDA GPUs are available" in cause.message:
        return f"The script needs a GPU. `phalanx resume {run_id} --rehearse` runs it on CPUs."
    return None
