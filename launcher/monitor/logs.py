"""Reads a job's log for why it ended."""

from pathlib import Path

from results.store.folder import SweepFolder
from results.store.records import one_line


def failure_note(folder: SweepFolder, log: Path) -> str:
    """The end of a reason: the line of a job's log that is likeliest to say why it ended, and where it is."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2**13))
            lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    except OSError:
        return f"; it left no log, so check that its nodes can write to {folder.path}"
    # srun's closing lines say only that a task ended.
    causes = [line for line in lines if ": task" not in line and "Terminating StepId" not in line]
    errors = [line for line in causes if "error" in line.lower()]
    said = f": {one_line((errors or causes)[-1], 200)}" if causes else ""
    return f"{said}; see {log.relative_to(folder.path)}"
