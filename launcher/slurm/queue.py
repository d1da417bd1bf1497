"""This module finds out what became of a sweep's batch jobs, and records it for their points.

It relies on squeue, because many clusters have no accounting for sacct to read.
"""

import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from launcher.monitor.progress import Monitor
from launcher.slurm import client, script, submitit_internals
from results.store import copies
from results.store.folder import FolderGone, SweepFolder
from results.store.logs import failure_note
from results.store.records import Ending, JobRecord, Point, Status
from results.store.state import first_fault, read_state

_GONE = "GONE"  # Slurm has forgotten the job
# The final states of a job, and the status that each gives the point that was running.
_ENDED = {
    **dict.fromkeys(("CANCELLED", "PREEMPTED", _GONE), Status.CANCELLED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), Status.TIMEOUT),
    **dict.fromkeys(("FAILED", "COMPLETED", "NODE_FAIL", "BOOT_FAIL", "LAUNCH_FAILED"), Status.FAILED),
    "OUT_OF_MEMORY": Status.OOM,
}
_FASTEST_POLL_S, _SLOWEST_POLL_S = 2, 30
_CANCEL_TIMEOUT_S = 60


@dataclass
class Task:
    """A Task is one Slurm job, or one element of an array, with its unfinished points."""

    job: JobRecord
    index: int
    points: list[Point]
    state: str = ""
    reason: str = ""

    @property
    def id(self) -> str:
        return self.job.task_id(self.index)

    @property
    def scheduler_id(self) -> str:
        return self.job.slurm_id

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    def __str__(self) -> str:
        has_reason = self.state != "RUNNING" and self.reason not in ("", "None")
        return f"Slurm job {self.id} is {self.state}" + (f" ({self.reason})" if has_reason else "")


def submitted(folder: SweepFolder) -> list[Task]:
    """Return the submitted tasks that have unfinished points. This does not ask Slurm."""
    owners = folder.owners()
    by_id = {point.id: point for point in folder.plan.points}
    tasks = []
    for job in copies.jobs_writing_here(folder):
        for index, ids in enumerate(job.tasks if job.slurm_id else []):
            owned = [by_id[point] for point in ids if owners[point][0].name == job.name]
            unfinished = [point for point in owned if not read_state(folder, point).final]
            if unfinished:
                tasks.append(Task(job, index, unfinished))
    return tasks


def look_up(tasks: list[Task]) -> list[Task]:
    """Fill in the state and the reason of each task with one call of squeue, and return the tasks."""
    if not tasks:
        return tasks
    for cluster in sorted({task.job.cluster for task in tasks}):
        client.require_cluster(cluster)
    names = ",".join({task.job.slurm_name for task in tasks})
    users = ",".join({task.job.user for task in tasks})
    options = ("--noheader", "--all", "--array", "--states=all", "--format=%i|%j|%T|%r")
    listed = client.ask("squeue", *options, f"--name={names}", f"--user={users}")
    rows = (line.strip().split("|", 3) for line in listed.splitlines() if line.count("|") >= 3)
    found = {(job, name): (state, reason) for job, name, state, reason in rows}
    for task in tasks:
        task.state, task.reason = found.get((task.id, task.job.slurm_name), (_GONE, ""))
    if forgotten := [task for task in tasks if task.state == _GONE]:
        with suppress(client.SlurmError):  # the cluster may have no accounting
            _look_up_in_accounting(forgotten)
    return tasks


def _look_up_in_accounting(tasks: list[Task]) -> None:
    ids = ",".join({task.job.slurm_id for task in tasks})
    cluster = f"--clusters={tasks[0].job.cluster}"  # unlike squeue, sacct ignores SLURM_CLUSTERS
    listed = client.ask("sacct", "-X", "--parsable2", cluster, "--format=JobID,JobName,State", "-j", ids)
    accounts = submitit_internals.accounts(listed)
    for task in tasks:
        account = accounts.get(task.id, {})
        state = account.get("State", "").partition(" ")[0]  # as in "CANCELLED by 1000"
        if account.get("JobName") == task.job.slurm_name and state in _ENDED:
            task.state = state


def settle(folder: SweepFolder, tasks: list[Task]) -> list[Task]:
    """End the points of the tasks that have ended, and return the others. The caller must hold the lock."""
    for task in look_up(tasks):
        if task.ended:
            end_points(folder, task)
    return [task for task in tasks if not task.ended]


def end_points(folder: SweepFolder, task: Task) -> None:
    """Write an ending for each unfinished point of a task that has ended."""
    status = _ENDED[task.state]
    ended = f"Slurm job {task.id} " + ("left the queue" if task.state == _GONE else f"ended as {task.state}")
    cause = _cause(folder, task)
    wrote_elsewhere = task.state == "COMPLETED" and copies.started_elsewhere(folder, task.job)
    if FolderGone.WORDS in cause or wrote_elsewhere:  # its points are not at fault
        status = Status.CANCELLED
    # A job that could start no point would fail again. One that got further can be resumed.
    broken = status == Status.FAILED and not any(map(folder.started, task.job.tasks[task.index]))
    for point in task.points:
        state = read_state(folder, point)
        if state.final:
            continue
        fault = first_fault(state.records)
        if fault and status != Status.CANCELLED:
            ending = Ending(fault.status, fault.reason)
        elif state.status == Status.RUNNING:
            ending = Ending(status, f"{ended} while this point ran{cause}")
        else:
            unstarted = Status.FAILED if broken else Status.CANCELLED
            ending = Ending(unstarted, f"{ended} before this point started{cause}")
        folder.write_ending(point.id, ending)


def _cause(folder: SweepFolder, task: Task) -> str:
    """Return text to append to a reason that says why the task ended, or an empty string if nothing does."""
    given = set(task.job.tasks[task.index])
    for point in folder.plan.points:
        if point.id in given:
            state = read_state(folder, point)
            if state.lost_node:  # the log would end with the lost node's misleading account
                return f": {state.reason}"
    log = folder.job_log(task.job, task.index)
    if _ENDED[task.state] == Status.FAILED or (task.state == _GONE and log.exists()):
        return failure_note(folder, log)
    return ""


def follow(monitor: Monitor) -> None:
    """Wait until every submitted point has finished. If the folder disappears, cancel its jobs."""
    tasks = submitted(monitor.folder)
    try:
        _follow(monitor, tasks)
    except FolderGone:
        with suppress(client.SlurmError):  # each job also stops by itself, but only once it has its nodes
            cancel(tasks)
        raise


def _follow(monitor: Monitor, tasks: list[Task]) -> None:
    """Read the folder twice a second, and ask Slurm less and less often, to spare its controller."""
    for task in tasks:
        monitor.watch(point.id for point in task.points)
    started = next_poll = time.monotonic()
    last_message: dict[str, str] = {}

    def say_once(topic: str, message: str) -> None:
        if last_message.get(topic) != message:
            last_message[topic] = message
            monitor.listener.say(message, "dim")

    monitor.poll()
    while not monitor.done:
        if time.monotonic() >= next_poll:
            try:
                tasks = settle(monitor.folder, tasks)
            except client.SlurmError as error:
                say_once("", f"warning: Slurm cannot be asked, so its jobs are assumed to be alive: {error}")
            else:
                for task in _worth_reporting(tasks):
                    say_once(task.id, str(task))
            interval_s = (time.monotonic() - started) / 10
            next_poll = time.monotonic() + min(max(interval_s, _FASTEST_POLL_S), _SLOWEST_POLL_S)
        time.sleep(0.5)
        monitor.poll()


def _worth_reporting(tasks: list[Task]) -> list[Task]:
    """Return the running and the suspended tasks, and the first waiting task of each array."""
    first_waiting: dict[str, Task] = {}
    for task in tasks:
        if task.state == "PENDING":
            first_waiting.setdefault(task.job.name, task)
    return [task for task in tasks if task.state in ("RUNNING", "SUSPENDED")] + list(first_waiting.values())


def cancel(tasks: list[Task], timeout_s: float = _CANCEL_TIMEOUT_S) -> list[str]:
    """Cancel the tasks that have not ended, wait until they have, and return their ids."""
    live = _live(tasks)
    if not live:
        return []
    live.sort(key=lambda task: task.state != "PENDING")  # or waiting jobs would start on the freed nodes
    with suppress(client.SlurmError):  # a job may have ended meanwhile, and the outcome is checked below
        client.ask("scancel", *(task.id for task in live))
    deadline = time.monotonic() + timeout_s
    remaining = _live(live)
    while remaining and time.monotonic() < deadline:
        time.sleep(1)
        remaining = _live(live)
    if stuck := [task for task in remaining if task.state != "COMPLETING"]:
        raise client.SlurmError(f"scancel had no effect: {stuck[0]}")
    return [task.id for task in live]


def _live(tasks: list[Task]) -> list[Task]:
    return [task for task in look_up(tasks) if not task.ended]


def find_unanswered(job: JobRecord) -> JobRecord | None:
    """Look in the queue for a job whose id sbatch never returned, and return its record with that id."""
    client.require_cluster(job.cluster)
    filters = (f"--name={job.slurm_name}", f"--user={job.user}")
    listed = client.ask("squeue", "--noheader", "--all", "--states=all", "--format=%F|%o", *filters)
    for line in listed.splitlines():
        if line.rstrip().endswith(f"/{job.name}/{script.FILE}"):  # arrays may share a name, but not a script
            return replace(job, slurm_id=line.partition("|")[0].strip())
    return None


def recover_unanswered(folder: SweepFolder, tidy: bool) -> None:
    """Record the ids that sbatch never returned, because it timed out or the launcher was stopped.

    With `tidy`, also cancel such jobs if all their points have finished or gone to a later job.
    """
    jobs = [job for job in copies.jobs_writing_here(folder) if job.unanswered]
    if not jobs:
        return
    owners = folder.owners()
    given = [point for point in folder.plan.points if point.id in owners]
    needed = {owners[point.id][0].name for point in given if not read_state(folder, point).final}
    for job in jobs:
        if job.name in needed:
            if found := find_unanswered(job):
                with nullcontext() if tidy else suppress(OSError):  # the folder may be read-only
                    folder.write_job(found)
        elif tidy:
            with suppress(client.SlurmError):  # no row depends on this job
                if found := find_unanswered(job):
                    client.ask("scancel", "--state=PENDING", found.slurm_id)
                    folder.write_job(found)
