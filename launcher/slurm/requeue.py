"""This module requeues a batch job when it nears its time limit, or is warned of pre-emption.

The batch script does the requeueing, because the runner may be in a container without Slurm's commands. The
warning, a SIGTERM to the tasks alone, may also end the runner at any moment.
"""

import math
import os
import re
import shlex
import time
from pathlib import Path

from launcher.slurm import client
from launcher.slurm.keys import SlurmSchema

IF_DUE = "shardsweep_requeue_if_due"  # this shell function requeues the job and exits, if either is due

_STOP_S = 20  # the job stops this long before its time limit, to end the ranks and requeue
_RETRY_S = 60
_REQUEST = "SHARDSWEEP_REQUEUE_FILE"  # the runner creates the file that this names, to ask for a requeue

# `scontrol requeue` would also revive a cancelled job, so the state is checked first. A pre-empted job that
# cannot be requeued cancels itself, as before Slurm 24.05 it would count as FAILED.
_FUNCTIONS = """\
shardsweep_ask() { SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$shardsweep_job" --Format="$1"; }
shardsweep_requeue_if_due() {
  case $(shardsweep_ask 'State:|,PreemptTime:') in
    SIGNALING*)  # until every node has answered the warning
      sleep 1
      shardsweep_requeue_if_due ;;
    RUNNING\\|[0-9]*)
      echo "Slurm job $shardsweep_job is being pre-empted" >&2
      [ "${SLURM_RESTART_COUNT:-0}" -lt "$shardsweep_max_requeues" ] && scontrol requeue "$shardsweep_job" ||
        scancel "$shardsweep_job"
      exit 1 ;;
    RUNNING*)
      : <"${SHARDSWEEP_REQUEUE_FILE%/*}"  # or NFS may remember that the file was not there
      [ -e "$SHARDSWEEP_REQUEUE_FILE" ] || return 0
      rm -f "$SHARDSWEEP_REQUEUE_FILE"
      answer=$(scontrol requeue "$shardsweep_job" 2>&1) ||
        echo "error: the job is at its time limit, and cannot be requeued: $answer" >&2
      exit 1 ;;
  esac
}"""


def option(site: SlurmSchema) -> dict[str, bool]:
    """Return the `--requeue` option, which overrules a site's JobRequeue=0, unless the user has chosen."""
    chosen = site.sbatch.get("no-requeue") or site.sbatch.get("requeue") is not None
    return {} if chosen or not site.max_requeues else {"requeue": True}


def preamble(directory: Path, site: SlurmSchema, in_array: bool) -> list[str]:
    """Return the lines of a batch script that go before srun. They define the function `IF_DUE`."""
    # In an array, one job's SLURM_JOB_ID also names the whole array.
    job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if in_array else "$SLURM_JOB_ID"
    file = shlex.quote(str(directory)) + "/.requeue-$shardsweep_job.${SLURM_RESTART_COUNT:-0}"
    return [
        f"shardsweep_job={job} shardsweep_max_requeues={site.max_requeues}",
        f"export {_REQUEST}={file}",
        _FUNCTIONS,
        f"{IF_DUE}  # a warning that came during set-up reached no task",
        'export SLURM_JOB_END_TIME="${SLURM_JOB_END_TIME:-$(shardsweep_ask EndTime:)}"  # new in Slurm 23.02',
    ]


def request() -> None:
    """Ask the batch script to requeue the job. The runner must then exit with a status other than 0."""
    file = os.environ.get(_REQUEST)
    if not file:
        raise client.SlurmError(f"{_REQUEST}, which the batch script sets, did not reach the runner")
    Path(file).touch()


class Clock:
    """A Clock returns, when called, whether the job must stop now to be requeued before its time limit.

    Slurm's `--signal` cannot serve, because it may come a minute early and reaches every rank.
    """

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.next_look = 0.0
        self.stopping = False
        end = os.environ.get("SLURM_JOB_END_TIME", "").strip()
        self.end = time.monotonic() + int(end) - time.time() if end.isdecimal() else math.inf

    def __call__(self) -> bool:
        if not self.stopping and time.monotonic() >= self.next_look:
            try:
                # squeue comes first, as the limit may have been raised since the job started.
                self.end = self._seconds_left() + time.monotonic()
                retry = math.inf
            except client.SlurmError:
                retry = time.monotonic() + _RETRY_S if self.end == math.inf else math.inf
            self.next_look = min(self.end - _STOP_S, retry)
            self.stopping = self.next_look - time.monotonic() < 1
        return self.stopping

    def _seconds_left(self) -> float:
        left = client.ask("squeue", "--noheader", "--format=%L", f"--jobs={self.job_id}").strip()
        if not re.fullmatch(r"[\d:-]+", left):  # UNLIMITED, or INVALID once it is overdue
            return 0 if left == "INVALID" else math.inf
        parts = reversed(re.split("[-:]", left))
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
