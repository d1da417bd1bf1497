"""What has become of a sweep's batch jobs. squeue is the source, as many clusters keep no accounts."""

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
# The status of a point that was running when its job ended thus. Any other state is a job's that goes on.
_ENDED = {
    **dict.fromkeys(("CANCELLED", "PREEMPTED", _GONE), Status.CANCELLED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), Status.TIMEOUT),
    **dict.fromkeys(("FAILED", "COMPLETED", "NODE_FAIL", "BOOT_FAIL", "LAUNCH_FAILED"), Status.FAILED),
    "OUT_OF_MEMORY": Status.OOM,
}
_SLOWEST_POLL_S = 30
_CANCEL_S = 60


@dataclass
class Task:
    """One job in Slurm's sense, and its unfinished points."""

    job: JobRecord
    index: int
    points: list[Point]
    state: str = ""
    reason: str = ""

    @property
    def id(self) -> str:
        return f"{self.job.slurm_id}_{self.index}" if len(self.job.tasks) > 1 else self.job.slurm_id

    @property
    def scheduler_id(self) -> str:
        return self.job.slurm_id

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    def __str__(self) -> str:
        waits = self.state != "RUNNING" and self.reason not in ("", "None")
        return f"Slurm job {self.id} is {self.state}" + (f" ({self.reason})" if waits else "")


def submitted(folder: SweepFolder) -> list[Task]:
    """The tasks that still owe a result, by the folder alone."""
    owners, tasks = folder.owners(), []
    by_id = {point.id: point for point in folder.plan.points}
    for job in copies.own_jobs(folder):
        for index, ids in enumerate(job.tasks if job.slurm_id else []):
            ours = [by_id[point] for point in ids if owners[point][0].name == job.name]
            if points := [point for point in ours if not read_state(folder, point).final]:
                tasks.append(Task(job, index, points))
    return tasks


def look_up(tasks: list[Task]) -> list[Task]:
    """Fills in their states, with one call of squeue."""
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

    if gone := [task for task in tasks if task.state == _GONE]:
        with suppress(client.SlurmError):  # no accounting
            ids = ",".join({task.job.slurm_id for task in gone})
            columns = "--format=JobID,JobName,State"
            cluster = f"--clusters={gone[0].job.cluster}"  # unlike squeue, sacct ignores SLURM_CLUSTERS
            accounts = submitit_internals.accounts(
                client.ask("sacct", "-X", "--parsable2", cluster, columns, "-j", ids)
            )
            for task in gone:
                account = accounts.get(task.id, {})
                state = account.get("State", "").partition(" ")[0]  # CANCELLED by 1000
                if account.get("JobName") == task.job.slurm_name and state in _ENDED:
                    task.state = state
    return tasks


def settle(folder: SweepFolder, tasks: list[Task]) -> list[Task]:
    """For the holder of the lock: ends the points whose job has ended, and returns the tasks that go on."""
    for task in look_up(tasks):
        if task.ended:
            _close(folder, task)
    return [task for task in tasks if not task.ended]


def _close(folder: SweepFolder, task: Task) -> None:
    status = _ENDED[task.state]
    ended = f"Slurm job {task.id} " + ("left the queue" if task.state == _GONE else f"ended as {task.state}")
    log = folder.job_log(task.job, task.index)
    why = (
        failure_note(folder, log) if status == Status.FAILED or (task.state == _GONE and log.exists()) else ""
    )
    given = set(task.job.tasks[task.index])
    states = (read_state(folder, point) for point in folder.plan.points if point.id in given)
    if lost := next((state for state in states if state.lost_node), None):
        why = f": {lost.reason}"  # the log ends with what the lost node made of it
    wrote_elsewhere = task.state == "COMPLETED" and copies.started_elsewhere(folder, task.job)
    if FolderGone.WORDS in why or wrote_elsewhere:  # no fault of its points
        status = Status.CANCELLED
    # A job that could start no point would fail again. One that got further may simply be resumed.
    broken = status == Status.FAILED and not any(map(folder.started, task.job.tasks[task.index]))
    for point in task.points:
        state = read_state(folder, point)
        if state.final:
            continue
        if fault := status != Status.CANCELLED and first_fault(state.records):
            ending = Ending(fault.status, fault.reason)
        elif state.status == Status.RUNNING:
            ending = Ending(status, f"{ended} while this point ran{why}")
        else:
            ending = Ending(
                Status.FAILED if broken else Status.CANCELLED, f"{ended} before this point started{why}"
            )
        folder.write_ending(point.id, ending)


def follow(monitor: Monitor) -> None:
    """Wait until every submitted point has finished. If the folder goes, its jobs are cancelled."""
    tasks = submitted(monitor.folder)
    try:
        _follow(monitor, tasks)
    except FolderGone:
        with suppress(client.SlurmError):  # each job also stops by itself, but only once it has its nodes
            cancel(tasks)
        raise


def _follow(monitor: Monitor, tasks: list[Task]) -> None:
    """Slurm is asked less and less often, the folder steadily."""
    folder = monitor.folder
    for task in tasks:
        monitor.watch(point.id for point in task.points)
    started = next_look = time.monotonic()
    said: dict[str, str] = {}

    def say(topic: str, news: str) -> None:
        if said.get(topic) != news:
            said[topic] = news
            monitor.listener.say(news, "dim")

    monitor.poll()
    while not monitor.done:
        if time.monotonic() >= next_look:
            try:
                tasks = settle(folder, tasks)
            except client.SlurmError as error:
                say("", f"warning: Slurm cannot be asked, and the jobs are taken to go on: {error}")
            else:
                # Of an array's waiting jobs, one speaks for all.
                for task in {(t.job.name, t.state == "PENDING" or t.id): t for t in reversed(tasks)}.values():
                    if task.state in ("PENDING", "RUNNING", "SUSPENDED"):
                        say(task.id, str(task))
            next_look = time.monotonic() + min(max(2, (time.monotonic() - started) / 10), _SLOWEST_POLL_S)
        time.sleep(0.5)
        monitor.poll()


def cancel(tasks: list[Task], wait_s: float = _CANCEL_S) -> list[str]:
    """Returns the ids of those that were live. Waiting jobs go first, or they would take the freed nodes."""
    live = sorted((task for task in look_up(tasks) if not task.ended), key=lambda t: t.state != "PENDING")
    if live:
        with suppress(client.SlurmError):  # one may have ended meanwhile; what counts is checked below
            client.ask("scancel", *(task.id for task in live))
        deadline = time.monotonic() + wait_s
        while (left := [task for task in look_up(live) if not task.ended]) and time.monotonic() < deadline:
            time.sleep(1)
        if stuck := [task for task in left if task.state != "COMPLETING"]:
            raise client.SlurmError(f"scancel had no effect: {stuck[0]}")
    return [task.id for task in live]


def find_unanswered(job: JobRecord) -> JobRecord | None:
    """The record with its id, if Slurm has the job. Arrays may share a name, but not a script."""
    client.require_cluster(job.cluster)
    ours = (f"--name={job.slurm_name}", f"--user={job.user}")
    listed = client.ask("squeue", "--noheader", "--all", "--states=all", "--format=%F|%o", *ours)
    for line in listed.splitlines():
        if line.rstrip().endswith(f"/{job.name}/{script.FILE}"):
            return replace(job, slurm_id=line.partition("|")[0].strip())
    return None


def recover_unanswered(folder: SweepFolder, tidy: bool) -> None:
    """Record the ids that sbatch never gave, because it timed out or the launcher was stopped meanwhile.

    With `tidy`, also cancel the jobs that came too late to have a point to run.
    """
    if not (jobs := [job for job in copies.own_jobs(folder) if job.unanswered]):
        return
    owners = folder.owners()
    unfinished = (p.id for p in folder.plan.points if p.id in owners and not read_state(folder, p).final)
    owing = {owners[point][0].name for point in unfinished}
    for job in jobs:
        if job.name in owing:
            if found := find_unanswered(job):
                with nullcontext() if tidy else suppress(OSError):  # the folder may be read-only
                    folder.write_job(found)
        elif tidy:
            with suppress(client.SlurmError):  # no row depends on it
                if found := find_unanswered(job):
                    client.ask("scancel", "--state=PENDING", found.slurm_id)
                    folder.write_job(found)
