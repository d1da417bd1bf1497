"""Sweeps of the faulty workload, and launchers that a test can interrupt."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from results.store.folder import SweepFolder
from results.store.state import read_state
from tests.support import ROOT, write_experiment

FAULTY = ("--config-dir", str(Path(__file__).with_name("conf")), "workload=faulty")
QUICK = ("warmup_runs=0", "repeats=1", "baseline=false")


def faults(folder, *points, out="sweep"):
    """Arguments for a sweep of these points in this order. A point is a fault's name, or a grid."""
    grids = [{"workload.fault": point} if isinstance(point, str) else point for point in points]
    grids = [{"workload.tag": tag} | grid for tag, grid in enumerate(grids)]
    common = {"workload": "faulty", "workload.notes": str(folder), "n_gpus": 2, "device": "cpu"}
    write_experiment(folder / "conf", grids, common)
    path = str(folder / out).replace("'", "\\'")
    return (*FAULTY, "--config-dir", folder / "conf", "experiment=test", *QUICK, f"out='{path}'")


@contextmanager
def background(*args, env=None):
    command = [sys.executable, "-m", "launcher", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return result


def statuses(path):
    folder = SweepFolder(path)
    return [read_state(folder, point).status for point in folder.plan.points]


def pids(folder, fault):
    """The processes that were noted, by the ids that they have here. A line is `ID [PID NAMESPACE]`."""
    file = folder / f"{fault}.pids"
    return [_seen_here(*line.split()) for line in file.read_text().splitlines()] if file.exists() else []


def _seen_here(pid, namespace=None):
    """None for a process of another namespace that has ended."""
    if namespace in (None, str(Path("/proc/self/ns/pid").readlink())):
        return int(pid)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str((process / "ns/pid").readlink()) == namespace:
                ids = re.search(r"^NSpid:(.*)", (process / "status").read_text(), re.M)[1].split()
                if ids[-1] == pid:
                    return int(process.name)
    return None


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return pid is not None and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def container(folder):
    """Overrides for ranks in a mount namespace, where shardsweep lies at another path and not at its own."""
    inside, unshare = folder / "opt", ["unshare", "--map-root-user", "--mount"]
    inside.mkdir()
    if subprocess.run([*unshare, "mount", "--bind", ROOT, inside]).returncode:
        pytest.skip("cannot make a mount namespace")
    python = Path(sys.executable)
    python = inside / python.relative_to(ROOT) if python.is_relative_to(ROOT) else python
    (script := folder / "enter it.sh").write_text(
        f'mount --bind "{ROOT}" "{inside}" && mount -t tmpfs none "{ROOT}" || exit\n'
        f'PATH="{python.parent}:$PATH" PYTHONPATH="{inside}" exec "$@"\n'
    )
    return f"launcher.wrapper={[*unshare, 'sh', str(script)]}", inside
