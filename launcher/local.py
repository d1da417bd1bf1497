"""Runs a sweep under the launcher's own eyes, one job at a time: two timed points never share a device."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from launcher import runner
from launcher.control import last_words
from launcher.follow import Follower
from launcher.jobs import Job
from results.records import Ending, JobRecord, Point
from workloads.spec import BadInput

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_STOP_S = 10

# Records a job for these lists of points, and gives the command that runs it and that command's environment.
Start = Callable[[list[list[str]]], tuple[JobRecord, list[str], Mapping[str, str]]]


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def check_machine(points: list[Point]) -> None:
    if any(point.config["device"] == "cuda" for point in points) and not has_gpu_driver():
        raise BadInput("device=cuda, but this machine has no GPU; use device=cpu, or launcher=slurm")


def run(follower: Follower, jobs: list[Job]) -> None:
    """One runner for each environment: some variables are read only as torch is imported."""

    def start(tasks: list[list[str]]) -> tuple[JobRecord, list[str], Mapping[str, str]]:
        record = follower.folder.new_job("local", tasks)
        return record, runner.command(follower.folder, record), os.environ

    by_env: dict[str, list[Job]] = {}
    for job in jobs:
        by_env.setdefault(json.dumps(job.env, sort_keys=True), []).append(job)
    for alike in by_env.values():
        run_attached(follower, alike, start)


def run_attached(follower: Follower, jobs: list[Job], start: Start) -> None:
    """Starts runners, each of which ends with the launcher, until every point of the jobs has finished."""
    folder = follower.folder
    while tasks := [ids for job in jobs if (ids := [point.id for point in follower.unfinished([job])])]:
        record, command, env = start(tasks)
        log = folder.job_dir(record.name) / "runner.log"
        follower.watch(point for task in tasks for point in task)
        try:
            code = _supervise(follower, command, env, log)
        except KeyboardInterrupt:
            for point in follower.unfinished(jobs):
                if follower.status(point) == "running":
                    follower.end(point, Ending("cancelled", "interrupted"))
            raise
        if code == runner.DISK_FULL:
            raise OSError(f"the disk that holds {folder.path} is full; make room, then resume the sweep")
        if left := follower.unfinished(jobs):
            # A runner that died in a point may do better with the next. One that started none will not.
            started = [point for point in left if follower.status(point) == "running"]
            reason = f"the job's runner ended with code {code}{last_words(folder, log)}"
            progress = len(left) < sum(map(len, tasks))
            for point in started or ([] if progress else left):
                follower.end(point, Ending("failed", reason))


def _supervise(follower: Follower, command: list[str], env: Mapping[str, str], log: Path) -> int:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,  # its process group holds every rank
        )
    assert process.stdin is not None
    try:
        while process.poll() is None:
            follower.poll()
            time.sleep(0.1)
    finally:
        process.stdin.close()  # the runner then ends all that it started, in its group or not
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    follower.poll()
    return process.returncode
