"""Finds the jobs whose id sbatch never gave, because it timed out or the launcher was stopped meanwhile."""

from contextlib import nullcontext, suppress
from dataclasses import replace

from launcher.backends.slurm import script
from launcher.slurm import client
from results.store import copies
from results.store.folder import SweepFolder
from results.store.records import JobRecord
from results.store.state import read_state


def find(job: JobRecord) -> JobRecord | None:
    """The record with its id, if Slurm has the job. Arrays may share a name, but not a script."""
    client.require_cluster(job.cluster)
    ours = (f"--name={job.slurm_name}", f"--user={job.user}")
    listed = client.ask("squeue", "--noheader", "--all", "--states=all", "--format=%F|%o", *ours)
    for line in listed.splitlines():
        if line.rstrip().endswith(f"/{job.name}/{script.FILE}"):
            return replace(job, slurm_id=line.partition("|")[0].strip())
    return None


def recover(folder: SweepFolder, tidy: bool) -> None:
    """Record the ids of such jobs. With `tidy`, also cancel any that came too late to have a point to run."""
    if not (jobs := [job for job in copies.own_jobs(folder) if job.unanswered]):
        return
    owners = folder.owners()
    unfinished = (p.id for p in folder.plan.points if p.id in owners and not read_state(folder, p).final)
    owing = {owners[point][0].name for point in unfinished}
    for job in jobs:
        if job.name in owing:
            if found := find(job):
                with nullcontext() if tidy else suppress(OSError):  # the folder may be read-only
                    folder.write_job(found)
        elif tidy:
            with suppress(client.SlurmError):  # no row depends on it
                if found := find(job):
                    client.ask("scancel", "--state=PENDING", found.slurm_id)
                    folder.write_job(found)
