"""Makes a runner its job's current one. An earlier one may live on, on a node that was cut off."""

import os

from results.store.folder import RUNNER_VARIABLE, Replaced, SweepFolder
from results.store.records import JobKind, JobRecord


def take_over(folder: SweepFolder, job: JobRecord) -> None:
    """Leave a mark for this start of the job, and remove those of its earlier starts.

    From now on this process and its ranks write rows only while that mark is there.
    """
    name, restarts = "attached", 0
    if job.kind == JobKind.BATCH:
        name, restarts = os.environ.get("SLURM_JOB_ID", ""), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    mark = folder.job_dir(job.name) / f".runner-{name}.{restarts}"
    folder.write_with_reserve(mark.touch)
    for other in mark.parent.glob(f"{mark.stem}.*"):
        if int(other.suffix[1:]) > restarts:
            mark.unlink(missing_ok=True)
            raise Replaced(f"Slurm job {name} has started again elsewhere, so this runner stops")
        if other != mark:
            other.unlink(missing_ok=True)
    os.environ[RUNNER_VARIABLE] = str(mark)
    folder.runner_mark = mark
