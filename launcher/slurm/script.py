"""This module writes and submits sbatch scripts. `submitit_internals` says why submitit does not submit."""

import re
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launcher.config import secrets
from launcher.node import runner
from launcher.slurm import client, requeue, submitit_internals
from launcher.slurm.arrays import Array, sbatch_options, step_gpus
from launcher.slurm.keys import SlurmSchema
from results.store.folder import SweepFolder
from results.store.records import JobRecord, one_line
from results.store.secrets import PLACEHOLDER
from workloads.script.spec import PATH_BEFORE_SETUP

FILE = "sbatch.sh"

# A user's SBATCH_* variables for these options apply when the config does not set the option.
_USER_DEFAULTS = ("account", "partition", "qos", "reservation")
# `set -e` is no substitute: it would also apply inside the scripts of module and conda, and break them.
_CHECK = (
    'shardsweep_check() { [ "$1" = 0 ] && return; '
    """printf 'error: the set-up line "%s" ended with code %s\\n' "$2" "$1" >&2; exit 1; }"""
)
_QUOTED = re.compile(r"""('[^'\n]*')|"(?:\\.|[^"\\])*"|\\.""")  # only single quotes are captured


def commands(folder: SweepFolder, job: JobRecord, site: SlurmSchema, srun_args: list[str]) -> list[str]:
    """Return the shell lines that start a runner on each node. The last line calls srun."""
    srun = ["srun", f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", *srun_args]
    srun += ["--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=1", *site.srun_args]
    directory = folder.plan.directory
    return [
        *([f"cd {shlex.quote(directory)}"] if Path(directory).is_dir() else []),
        *_checked(site.setup),
        # Newer releases of srun stop if these two disagree, as they do when a site adds CPUs for memory.
        "unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK",
        _shell_line([*srun, *runner.command(folder, job, site.python, site.wrapper)]),
    ]


def closing_command(folder: SweepFolder, site: SlurmSchema, *job_name: str) -> str:
    """Return the shell line that runs `closing.after_task` for a named job, or else `closing.after_all`.

    It prefers the launcher's Python to `launcher.wrapper`, because a container may lack Slurm's commands.
    """
    arguments = ["_close", str(folder.path), *job_name]
    outside = shlex.join([*runner.entry_point(), *arguments])
    if not (site.python or site.wrapper):
        return outside
    inside = _shell_line([*runner.entry_point(site.python, site.wrapper), *arguments])
    return f"if [ -x {shlex.quote(sys.executable)} ]; then {outside}; else {inside}; fi"


def _shell_line(words: list[str]) -> str:
    return _unquote_secrets(shlex.join(words))


def _unquote_secrets(quoted: str) -> str:
    """Take each secret's placeholder out of the single quotes around it, so that the shell fills it in."""
    return PLACEHOLDER.sub(r"""'"\g<0>"'""", quoted)


def _checked(setup: list[str]) -> list[str]:
    """Return the user's set-up commands, each followed by a line that ends the job if the command failed."""

    def unquote(found: re.Match[str]) -> str:
        return _unquote_secrets(found[0]) if found[1] else found[0]

    lines = [f'export {PATH_BEFORE_SETUP}="$PATH"', _CHECK] if setup else []
    for entry in setup:
        lines.append(_QUOTED.sub(unquote, entry))
        # The check needs a separate line, as an entry may end in a comment or a here-document.
        lines.append(f"shardsweep_check $? {shlex.quote(one_line(entry, 120))}")
    return lines


class Script:
    """A Script is the sbatch script of one array. Creating it writes the file, and needs no Slurm."""

    def __init__(self, folder: SweepFolder, job: JobRecord, array: Array) -> None:
        self.file = folder.job_dir(job.name) / FILE
        in_array = len(array.jobs) > 1
        self.options: dict[str, Any] = sbatch_options(array.jobs[0]) | {"job-name": job.slurm_name}
        directory = str(self.file.parent).replace("%", "%%")
        self.options["output"] = f"{directory}/task{'%a' if in_array else 0}.log"
        if in_array:
            self.options["array"] = f"0-{len(array.jobs) - 1}%{array.at_once}"
        if array.chain is not None:
            self.options["dependency"] = ",".join(filter(None, [self.options.get("dependency"), "singleton"]))

        # srun has not inherited the count since Slurm 22.05. A job with whole nodes keeps all their CPUs.
        cpus = [] if array.site.exclusive is True else [f"--cpus-per-task={array.shape.cpus_per_node}"]
        *setup, srun = commands(folder, job, array.site, cpus)
        if gpus := step_gpus(array.jobs[0]):
            srun = f"srun {gpus} {srun.removeprefix('srun ')}"
        run = [
            *requeue.preamble(self.file.parent, array.site, in_array),
            '[ -n "$(trap -p TERM)" ] || trap : TERM  # outlive srun when the job is cancelled',
            "shardsweep_status=0",
            f"{srun} || shardsweep_status=$?",  # the user's set-up may have run `set -e`
            f'[ "$shardsweep_status" = 0 ] || {requeue.IF_DUE}',
            closing_command(folder, array.site, job.name) + " || :  # the last job writes the CSV files",
            'exit "$shardsweep_status"',
        ]
        lines = [*secrets.shell_filter(folder.secrets), *setup, "\n".join(run)]
        self.text = submitit_internals.sbatch_script(self.options, lines)
        self.file.write_text(self.text, encoding="utf-8", errors="surrogateescape")


def sbatch(
    file: Path,
    options: Mapping[str, Any],
    timeout_s: float | None = None,
    waiting: Callable[[str], None] = lambda errors: None,
) -> str:
    """Submit a script that has these options, and return the job's id. On a full queue this takes minutes."""
    keep = _user_defaults(options)
    answer = client.ask("sbatch", str(file), keep=keep, timeout_s=timeout_s, waiting=waiting)
    found = re.search(r"Submitted batch job (\d+)", answer) or re.search(r"job (\d+)", answer)
    if not found:
        raise client.SlurmError(f"sbatch named no job: {one_line(answer)}")
    return found[1]


def trial(options: Mapping[str, Any]) -> str:
    """Return why sbatch would refuse a job with these options, or an empty string. Nothing is submitted."""
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    try:
        client.ask("sbatch", "--test-only", *flags, "--wrap=true", keep=_user_defaults(options))
    except client.SlurmError as error:
        return str(error)
    return ""


def _user_defaults(options: Mapping[str, Any]) -> list[str]:
    """Return the names of the SBATCH_* variables that may reach sbatch for a job with these options."""
    return [f"SBATCH_{option.upper()}" for option in _USER_DEFAULTS if option not in options]
