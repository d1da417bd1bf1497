"""This module sets up a runner: the process that imports torch once, and forks all of a node's ranks."""

import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.config import secrets
from launcher.node import preload, workers
from launcher.node.multiprocessing_internals import make_socket_directory
from results.store import origin
from results.store.folder import FolderGone, SweepFolder
from results.store.records import JobKind, JobRecord, Point
from workloads.config import PointConfig
from workloads.registry import config_of, spec_of
from workloads.runtime import processes
from workloads.spec import allow_imports_from

# A user who submits one of our scripts by hand may give the job any other name.
_GENERATED_JOB_NAME = re.compile(r"-[0-9a-f]{8}(-\d+)?$")


def command(
    folder: SweepFolder, job: JobRecord, python: str | None = None, wrapper: Sequence[str] = ()
) -> list[str]:
    """Return the command that runs a job on a node."""
    return [*entry_point(python, wrapper), "_run", str(folder.path), job.name]


def entry_point(python: str | None = None, wrapper: Sequence[str] = ()) -> list[str]:
    """Return the words that start shardsweep on a node.

    `-P` keeps users' modules from shadowing ours. PYTHONSAFEPATH would do so too, but break their scripts.
    """
    if wrapper:  # in a container, Python and this package have other paths
        return [*wrapper, python or "python3", "-P", "-m", "launcher"]
    return [python or sys.executable, "-P", str(Path(__file__).parents[1] / "__main__.py")]


def prepare(folder: SweepFolder, name: str) -> tuple[JobRecord, list[list[Point]]]:
    """Make this process the runner of a job, and return the job with the tasks that it must run."""
    job = _job_record(folder, name)
    by_id = {point.id: point for point in folder.plan.points}
    tasks = [[by_id[point] for point in task] for task in job.tasks]
    if job.kind == JobKind.BATCH:
        tasks = [tasks[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]]
    secrets.take_from_environment(folder, itertools.chain(*tasks))
    _start_over_with(folder.secrets.reveal(PointConfig.of(tasks[0][0].config).env))
    folder.take_over(job)
    # The user may have checked out another commit while the job was queued.
    os.environ[origin.COMMIT_VARIABLE] = origin.git_commit(folder.plan.directory) or job.commit
    if job.kind != JobKind.BATCH:
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    processes.adopt_orphans()
    with suppress(OSError):  # the folder may have moved to another machine
        os.chdir(folder.plan.directory)
    allow_imports_from(folder.plan.directory)
    _start_forkserver(list(itertools.chain(*tasks)), workers.MODULES if job.side_by_side else [])
    return job, tasks


def _job_record(folder: SweepFolder, name: str) -> JobRecord:
    """Return this job's record. Raise `FolderGone` if another sweep replaced the folder while it waited."""
    folder.require()
    job = next((job for job in folder.jobs() if job.name == name), None)
    queued_as = os.environ.get("SLURM_JOB_NAME", "") if name.endswith(JobKind.BATCH) else ""
    if job is None or (_GENERATED_JOB_NAME.search(queued_as) and queued_as != job.slurm_name):
        raise FolderGone(f"{folder.path} {FolderGone.WORDS}, and another sweep is there now")
    return job


def _start_over_with(env: dict[str, str]) -> None:
    """Restart this process with `env`, because variables such as LD_PRELOAD only count at its start."""
    if env and not os.environ.pop("SHARDSWEEP_ENV_SET", None):
        os.execve(sys.executable, sys.orig_argv, os.environ | env | {"SHARDSWEEP_ENV_SET": "1"})


def _start_forkserver(points: list[Point], more_modules: list[str]) -> None:
    """Start the server from which ranks are forked, and have it import the points' modules."""
    # Asking CUDA itself whether there is a GPU would leave forked ranks unable to use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if "OMP_NUM_THREADS" not in os.environ:  # the second variable lets a rank set each point's count later
        threads = str(max(config_of(point).threads for point in points))
        os.environ |= {"OMP_NUM_THREADS": threads, "SHARDSWEEP_DEFAULT_THREADS": "1"}
    modules = ["torch.distributed.elastic.multiprocessing", "workloads.rank", *more_modules]
    for point in points:
        modules += spec_of(point.config).modules(config_of(point))
    os.environ[preload.VARIABLE] = " ".join(dict.fromkeys(modules))
    multiprocessing.set_forkserver_preload([preload.__name__])

    # Older Pythons do not pass `sys.path` to the server, which matters when we run from a bare checkout.
    root = str(Path(__file__).resolve().parents[2])
    if sys.path[0] == root:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    make_socket_directory()
    multiprocessing.forkserver.ensure_running()  # it imports while this process does
    del os.environ[preload.VARIABLE]


def _end_with_launcher() -> None:
    """Kill this job's ranks when the launcher exits. Standard input closes then, even after SIGKILL."""
    while os.read(0, 1):
        pass
    processes.end_descendants(signal.SIGKILL, 0)
    if os.getpgrp() == os.getpid():  # any other group is that of a shell or a wrapper
        os.killpg(0, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
