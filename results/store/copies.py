"""This module handles a copied sweep folder, whose queued Slurm jobs still write to the original."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from results.store.files import FolderError, read_json
from results.store.folder import SweepFolder
from results.store.records import JobRecord
from results.store.state import NO_RESULT, read_state


def started_elsewhere(folder: SweepFolder, job: JobRecord) -> bool:
    """Return whether the folder was moved or copied after this job was created."""
    with suppress(OSError):
        return bool(job.folder) and not folder.path.samefile(job.folder)
    return True


def belongs_to_original(folder: SweepFolder, job: JobRecord) -> bool:
    """Return whether this folder is a copy, and the original folder still lists the job."""
    if not (job.slurm_name and started_elsewhere(folder, job)):
        return False
    try:
        original = read_json(Path(job.folder, "jobs", job.name, "job.json")) or {}
    except FolderError:  # the file exists, but may belong to another user
        return True
    return original.get("slurm_name") == job.slurm_name


def jobs_writing_here(folder: SweepFolder) -> list[JobRecord]:
    """Return the folder's jobs, without those that belong to a folder that it was copied from."""
    return [job for job in folder.jobs() if not belongs_to_original(folder, job)]


def notes(folder: SweepFolder) -> list[str]:
    """Return a note for each original folder whose jobs were unfinished when this copy was made."""
    owners = folder.owners()
    ids = defaultdict(list)
    for job in folder.jobs():
        if job.slurm_id and belongs_to_original(folder, job):
            given = (
                point for point in folder.plan.points if point.id in owners and owners[point.id][0] == job
            )
            if any(read_state(folder, point).status in NO_RESULT for point in given):
                ids[job.folder].append(job.slurm_id)
    return [
        f"this folder is a copy of {original}, whose Slurm jobs write there and are left alone "
        f"(job ids: {', '.join(jobs)})"
        for original, jobs in ids.items()
    ]
