"""The sbatch script, and its submission, by submitit.

Jobs run a command on a stored plan, not a pickled function. submitit's job side is therefore left out: it
would ignore SIGTERM, requeue without end, and fail in a folder whose name holds `%j`.
"""

import io
import shlex
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import CommandFunction, FailedJobError, FailedSubmissionError

from launcher import runner
from launcher.slurm import client
from launcher.slurm.arrays import Array, sbatch_options
from results.folder import SweepFolder
from results.records import JobRecord, one_line
from workloads.spec import Config

# A user's standing defaults, which count where the site file is silent.
_DEFAULTS = ("account", "partition", "qos", "reservation")
# Not `set -e`, which would also reach into the scripts of module and conda, and break them.
_CHECK = (
    'shardsweep_check() { [ "$1" = 0 ] && return; '
    """printf 'error: the set-up line "%s" ended with code %s\\n' "$2" "$1" >&2; exit 1; }"""
)


def log(folder: SweepFolder, job: JobRecord, task: int) -> Path:
    return folder.job_dir(job.name) / f"task{task}.log"


def commands(folder: SweepFolder, job: JobRecord, site: Config, srun_args: list[str]) -> list[str]:
    """Shell lines that start a runner on each node. The last is srun, so its exit status is theirs."""
    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", *srun_args]
    srun += ["--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=1", *site["srun_args"]]
    directory = folder.plan.directory
    return [
        *([f"cd {shlex.quote(directory)}"] if Path(directory).is_dir() else []),
        *_checked(site["setup"]),
        # Newer releases of srun stop if these two disagree, as they do when a site adds CPUs for memory.
        "unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK",
        "exec " + shlex.join([*srun, *runner.command(folder, job, site["python"])]),
    ]


def _checked(setup: list[str]) -> list[str]:
    """Each check has a line to itself, as an entry may end in a comment or a here-document."""
    lines = [_CHECK] if setup else []
    for entry in setup:
        lines += [entry, f"shardsweep_check $? {shlex.quote(one_line(entry, 120))}"]
    return lines


class Script(SlurmExecutor):
    """Needs no Slurm until it is submitted."""

    def __init__(self, folder: SweepFolder, job: JobRecord, array: Array) -> None:
        self.file = folder.job_dir(job.name) / "sbatch.sh"
        super().__init__(self.file.parent)
        self.options: dict[str, Any] = sbatch_options(array.jobs[0]) | {"job-name": job.slurm_name}
        directory = str(self.file.parent).replace("%", "%%")
        self.options["output"] = f"{directory}/task{'%a' if len(array.jobs) > 1 else 0}.log"
        if len(array.jobs) > 1:
            self.options["array"] = f"0-{len(array.jobs) - 1}%{array.at_once}"
        if array.lane is not None:
            self.options["dependency"] = ",".join(filter(None, [self.options.get("dependency"), "singleton"]))

        # srun has not inherited the count since Slurm 22.05. A job with whole nodes keeps all their CPUs.
        cpus = [] if array.site["exclusive"] is True else [f"--cpus-per-task={array.shape.cpus_per_node}"]
        *setup, srun = commands(folder, job, array.site, cpus)
        self.update_parameters(
            job_name=None,
            wckey=None,
            stderr_to_stdout=True,
            use_srun=False,
            setup=setup,
            additional_parameters=self.options,
        )
        self.text = self._make_submission_file_text(srun, job.name)
        if "signal" not in self.options:  # the runner watches the clock itself
            lines = self.text.splitlines(keepends=True)
            lines.remove(next(line for line in lines if line.startswith("#SBATCH --signal=")))
            self.text = "".join(lines)
        self.file.write_text(self.text, encoding="utf-8", errors="surrogateescape")

    @classmethod
    def affinity(cls) -> int:
        return 1

    def send(self) -> str:
        """Returns the job's id."""
        keep = [f"SBATCH_{option.upper()}" for option in _DEFAULTS if option not in self.options]
        command = self._make_submission_command(self.file)
        try:
            with redirect_stderr(io.StringIO()):  # it would print sbatch's message as well as raise it
                said = CommandFunction(command, verbose=False, env=client.environment(keep))()
            return self._get_job_id_from_submission_command(said)
        except (FailedJobError, FailedSubmissionError, OSError) as error:
            raise client.SlurmError(one_line(str(error))) from None
