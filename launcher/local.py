"""Runs a sweep on this machine, one job at a time: two timed points never share a device."""

import json
import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

from launcher import runner
from launcher.follow import Follower
from launcher.jobs import Job
from results.records import Ending, Point
from workloads.spec import BadInput

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def check_machine(points: list[Point]) -> None:
    if any(point.config["device"] == "cuda" for point in points) and not any(
        map(os.path.exists, _GPU_DRIVERS)
    ):
        raise BadInput("device=cuda, but this machine has no GPU; use device=cpu, or launcher=slurm")


def run(follower: Follower, jobs: list[Job]) -> None:
    """One runner for each environment: some variables are read only as torch is imported."""
    by_env: dict[str, list[Job]] = {}
    for job in jobs:
        by_env.setdefault(json.dumps(job.env, sort_keys=True), []).append(job)
    try:
        for alike in by_env.values():
            _run_alike(follower, alike)
    except KeyboardInterrupt:
        for point in follower.unfinished(jobs):
            if follower.status(point) == "running":
                follower.end(point, Ending("cancelled", "interrupted"))
        raise


def _run_alike(follower: Follower, jobs: list[Job]) -> None:
    folder = follower.folder
    while remaining := [ids for job in jobs if (ids := [point.id for point in follower.unfinished([job])])]:
        log = folder.job_dir(f"local-{uuid.uuid4().hex[:8]}") / "runner.log"
        code = _supervise(follower, remaining, jobs[0].env, log)
        if left := follower.unfinished(jobs):
            # A runner that died in a point may do better with the next. One that started none will not.
            started = [point for point in left if follower.status(point) == "running"]
            reason = f"the job's runner ended with code {code}; see {log.relative_to(folder.path)}"
            for point in started or left:
                follower.end(point, Ending("failed", reason))


def _supervise(follower: Follower, jobs: list[list[str]], env: dict[str, str], log: Path) -> int:
    log.parent.mkdir(parents=True)
    with log.open("wb") as output:
        process = subprocess.Popen(
            runner.command(follower.folder),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | env,
            start_new_session=True,  # its process group holds every rank
        )
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(jobs).encode() + b"\n")
            process.stdin.flush()
        follower.watch([point for job in jobs for point in job])
        while process.poll() is None:
            follower.poll()
            time.sleep(0.1)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with suppress(BrokenPipeError):
            process.stdin.close()
    follower.poll()
    return process.returncode
