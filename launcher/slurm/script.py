"""The sbatch script, and its submission. submitit_internals.py says why submitit does not send it."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launcher.config import secrets
from launcher.config.slurm_keys import SlurmSchema
from launcher.node import runner
from launcher.slurm import client, requeue, submitit_internals
from launcher.slurm.arrays import Array, sbatch_options, step_gpus
from results.store.folder import SweepFolder
from results.store.records import JobRecord, one_line
from results.store.secrets import PLACEHOLDER
from workloads.script.spec import PATH_BEFORE_SETUP

FILE = "sbatch.sh"

# A user's standing defaults, which count where the site file is silent.
_DEFAULTS = ("account", "partition", "qos", "reservation")
# Not `set -e`, which would also reach into the scripts of module and conda, and break them.
_CHECK = (
    'shardsweep_check() { [ "$1" = 0 ] && return; '
    """printf 'error: the set-up line "%s" ended with code %s\\n' "$2" "$1" >&2; exit 1; }"""
)
_QUOTED = re.compile(r"""('[^'\n]*')|"(?:\\.|[^"\\])*"|\\.""")  # only single quotes are captured


def commands(folder: SweepFolder, job: JobRecord, site: SlurmSchema, srun_args: list[str]) -> list[str]:
    """Shell lines that start a runner on each node. The last is srun."""
    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", *srun_args]
    srun += ["--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=1", *site.srun_args]
    directory = folder.plan.directory
    return [
        *([f"cd {shlex.quote(directory)}"] if Path(directory).is_dir() else []),
        *_checked(site.setup),
        # Newer releases of srun stop if these two disagree, as they do when a site adds CPUs for memory.
        "unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK",
        _unquote_secrets(shlex.join([*srun, *runner.command(folder, job, site.python, site.wrapper)])),
    ]


def _unquote_secrets(quoted: str) -> str:
    """Take each placeholder out of the single quotes around it, so that the shell fills it in."""
    return PLACEHOLDER.sub(r"""'"\g<0>"'""", quoted)


def _checked(setup: list[str]) -> list[str]:
    """Each check has a line to itself, as an entry may end in a comment or a here-document."""
    lines = [f'export {PATH_BEFORE_SETUP}="$PATH"', _CHECK] if setup else []
    for entry in setup:
        lines += [
            _QUOTED.sub(lambda found: _unquote_secrets(found[0]) if found[1] else found[0], entry),
            f"shardsweep_check $? {shlex.quote(one_line(entry, 120))}",
        ]
    return lines


class Script:
    """One array's script, written to the folder. It needs no Slurm until it is submitted."""

    def __init__(self, folder: SweepFolder, job: JobRecord, array: Array) -> None:
        self.file = folder.job_dir(job.name) / FILE
        self.options: dict[str, Any] = sbatch_options(array.jobs[0]) | {"job-name": job.slurm_name}
        directory = str(self.file.parent).replace("%", "%%")
        self.options["output"] = f"{directory}/task{'%a' if len(array.jobs) > 1 else 0}.log"
        if len(array.jobs) > 1:
            self.options["array"] = f"0-{len(array.jobs) - 1}%{array.at_once}"
        if array.chain is not None:
            self.options["dependency"] = ",".join(filter(None, [self.options.get("dependency"), "singleton"]))

        # srun has not inherited the count since Slurm 22.05. A job with whole nodes keeps all their CPUs.
        cpus = [] if array.site.exclusive is True else [f"--cpus-per-task={array.shape.cpus_per_node}"]
        *setup, srun = commands(folder, job, array.site, cpus)
        if gpus := step_gpus(array.jobs[0]):
            srun = f"srun {gpus} {srun.removeprefix('srun ')}"
        run = requeue.around(srun, self.file.parent, array.site, in_array=len(array.jobs) > 1)
        lines = [*secrets.shell_filter(folder.secrets), *setup, "\n".join(run)]
        self.text = submitit_internals.sbatch_script(self.options, lines)
        self.file.write_text(self.text, encoding="utf-8", errors="surrogateescape")

    def send(self, waiting: Callable[[str], None] = lambda said: None) -> str:
        """Submits the script, and returns the job's id. On a full queue, sbatch keeps trying for minutes."""
        keep = _standing_defaults(self.options)
        said = client.ask("sbatch", str(self.file), keep=keep, timeout_s=None, waiting=waiting)
        if found := re.search(r"Submitted batch job (\d+)", said) or re.search(r"job (\d+)", said):
            return found[1]
        raise client.SlurmError(f"sbatch named no job: {one_line(said)}")


def trial(options: Mapping[str, Any]) -> str:
    """Why sbatch would refuse a job with these options, or nothing. No job is submitted."""
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    try:
        client.ask("sbatch", "--test-only", *flags, "--wrap=true", keep=_standing_defaults(options))
    except client.SlurmError as error:
        return str(error)
    return ""


def _standing_defaults(options: Mapping[str, Any]) -> list[str]:
    return [f"SBATCH_{option.upper()}" for option in _DEFAULTS if option not in options]
