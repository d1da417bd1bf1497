"""Tells a folder's own Slurm jobs from those of the folder that it was copied from, which write there."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from results.store.files import FolderError, read_json
from results.store.folder import SweepFolder
from results.store.records import JobRecord
from results.store.state import NO_RESULT, read_state


def started_elsewhere(folder: SweepFolder, job: JobRecord) -> bool:
    """Whether the folder has been moved or copied since it was given this job."""
    with suppress(OSError):
        return bool(job.folder) and not folder.path.samefile(job.folder)
    return True


def belongs_to_original(folder: SweepFolder, job: JobRecord) -> bool:
    """Whether the folder that submitted this job is another one, which still has it."""
    if not (job.slurm_name and started_elsewhere(folder, job)):
        return False
    try:
        original = read_json(Path(job.folder, "jobs", job.name, "job.json")) or {}
    except FolderError:  # it is there, and perhaps another user's
        return True
    return original.get("slurm_name") == job.slurm_name


def jobs_writing_here(folder: SweepFolder) -> list[JobRecord]:
    return [job for job in folder.jobs() if not belongs_to_original(folder, job)]


def notes(folder: SweepFolder) -> list[str]:
    """A line for each original whose jobs had points left when this copy was made."""
    points, owners = {point.id: point for point in folder.plan.points}, folder.owners()
    ids = defaultdict(list)
    for job in folder.jobs():
        if job.slurm_id and belongs_to_original(folder, job):
            given = (points[point] for task in job.tasks for point in task if owners[point][0] == job)
            if any(read_state(folder, point).status in NO_RESULT for point in given):
                ids[job.folder].append(job.slurm_id)
    return [
        f"this folder is a copy of {original}, whose Slurm jobs write there and are left alone "
        f"(job ids: {', '.join(jobs)})"
        for original, jobs in ids.items()
    ]
