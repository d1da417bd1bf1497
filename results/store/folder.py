"""This module names the files of a sweep folder, and stores the plan and the records in them."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from results.store import files, validation
from results.store.fence import Fence, Replaced, job_number
from results.store.files import DiskReserve, FolderError, atomically, read_json, reading, write_json
from results.store.plan_file import read_plan, write_plan
from results.store.records import Ending, JobKind, JobRecord, Plan, RankRecord, Status
from results.store.secrets import Secrets

T = TypeVar("T")


class FolderGone(OSError):
    """The folder was moved or deleted while its sweep ran."""

    WORDS = "was moved or deleted while the sweep ran"


class SweepFolder:
    """A SweepFolder gives access to the files of one sweep. docs/sweep-folder.md describes them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.plan_file = self.path / "plan.json"
        self.results_csv = self.path / "results.csv"
        self.summary_csv = self.path / "summary.csv"
        self.ranks_csv = self.path / "ranks.csv"
        self.links_file = self.path / "links.json"
        self.memo_file = self.path / ".memo"
        self.probe_dir = self.path / "probe"
        self.earlier = self.path / "earlier"
        self.lock_file = self.path / ".lock"
        self.cancel_request = self.path / ".cancel"
        self.reserve = DiskReserve(self.path / ".reserve")
        self.secrets = Secrets(os.environ)
        self.locked = False  # whether this process holds the lock file
        self._fence = Fence.inherited(self.path / "jobs")
        self._made_directory = False

    @classmethod
    def create(cls, path: str | os.PathLike[str], plan: Plan, made: bool = False) -> "SweepFolder":
        """Store a plan in a new or empty directory. If that fails, the directory is left as it was.

        `made` says that the caller created the directory, so that `discard` removes it too.
        """
        folder = cls(path)
        try:
            folder._made_directory = made or not folder.path.exists()
            folder.path.mkdir(parents=True, exist_ok=True)
            if any(folder.path.iterdir()):
                raise FileExistsError
            (folder.path / "points").mkdir()  # if two launchers get this far, one of them fails here
            try:
                write_plan(folder.plan_file, plan)
            except BaseException:
                folder.discard()
                raise
        except FileExistsError:
            if folder.plan_file.exists():
                raise FolderError(
                    f"out={path} holds another sweep; name a new one, resume it, or add append=true"
                ) from None
            raise FolderError(f"out={path} is not an empty folder; name a new one") from None
        except OSError as error:
            raise FolderError(f"out={path} cannot be written: {error.strerror}") from None
        return folder

    def discard(self) -> None:
        """Undo `create`. The caller must be sure that no point has started."""
        for directory in (self.path / "points", self.path / "jobs", self.probe_dir):
            shutil.rmtree(directory, ignore_errors=True)
        tables = (self.results_csv, self.summary_csv, self.ranks_csv)
        hidden = (self.lock_file, self.cancel_request, self.reserve.file, self.memo_file)
        for file in (self.plan_file, self.links_file, *tables, *hidden):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            if self._made_directory:
                self.path.rmdir()

    @cached_property
    def plan(self) -> Plan:
        return read_plan(self.plan_file, self.secrets)

    @contextmanager
    def growing(self, plan: Plan, undo_on: type[Exception]) -> Iterator[None]:
        """Store a plan that has more points, and restore the previous plan if the block raises `undo_on`."""
        with reading(self.plan_file, "with the new points, "):
            validation.check_plan(plan)
        previous_plan = self.plan_file.read_bytes()
        previous_jobs = self._job_dirs()
        write_plan(self.plan_file, plan)
        self.plan = plan
        try:
            yield
        except undo_on:
            # The new jobs go first, because they name points that the previous plan lacks.
            for directory in set(self._job_dirs()).difference(previous_jobs):
                shutil.rmtree(directory)
            with atomically(self.plan_file) as scratch:
                scratch.write_bytes(previous_plan)
            del self.plan
            raise

    def require(self) -> None:
        """Raise `FolderGone` unless the folder is still there."""
        if not self.plan_file.exists():
            raise FolderGone(f"{self.path} {FolderGone.WORDS}; if it was moved, resume it where it is now")

    def take_over(self, job: JobRecord) -> None:
        """Make this process the job's current runner, so that earlier runners can write no more rows."""
        self._fence = Fence.take_over(self.job_dir(job.name), job, self.reserve)

    def require_runner_of(self, point: str) -> None:
        """Raise `Replaced` in a runner or a rank if the point was ended or given to another runner."""
        if self._fence is None:
            return
        self.require()
        ended = self.started(point) and files.exists(self.point_dir(point) / "ending.json")
        if ended or not self._fence.allows(point, self._job_dirs()):
            raise Replaced(f"{point} was ended, or given to another runner, so this runner stops")

    def _ensure(self, directory: Path) -> Path:
        """Create a point's or a job's directory. A sweep folder that has gone is not created again."""
        self.require()
        directory.parent.mkdir(exist_ok=True)
        directory.mkdir(exist_ok=True)
        return directory

    def home(self, point: str) -> str:
        """Return the path of a point's directory, relative to the sweep folder."""
        return f"points/{point}"

    def shows_earlier_result(self, point: str) -> bool:
        """Return whether the point is read from earlier/, as it is while a retry has not replaced it."""
        return not self.home(point).startswith("points/")

    def point_dir(self, point: str) -> Path:
        return self.path / self.home(point)

    def started(self, point: str) -> bool:
        """Return whether the point has a directory, which it gets with its first record or its ending."""
        return files.exists(f"{self.path}/points") and files.exists(f"{self.path}/{self.home(point)}")

    def set_aside(self, point: str) -> Path | None:
        """Make a point pending again by moving its directory to attempts/, and return the new path."""
        if not self.started(point):
            return None
        return self.point_dir(point).rename(self.next_attempt(point))

    def next_attempt(self, point: str) -> Path:
        """Return the first unused path in attempts/ for this point."""
        (self.path / "attempts").mkdir(exist_ok=True)
        paths = (self.path / "attempts" / f"{point}.{number}" for number in count(1))
        return next(path for path in paths if not path.exists())

    def put_back(self, point: str, attempt: Path) -> None:
        """Undo `set_aside` for a point that has not started again."""
        attempt.rename(self.point_dir(point))

    def job_dir(self, job: str) -> Path:
        return self.path / "jobs" / job

    def job_log(self, job: JobRecord, task: int = 0) -> Path:
        """Return the log of a job's runner. Each task of a batch array has a separate log."""
        return self.job_dir(job.name) / (f"task{task}.log" if job.kind == JobKind.BATCH else "runner.log")

    def log(self, point: str, rank: int) -> Path:
        return self.point_dir(point) / f"rank{rank}.log"

    def output(self, point: str) -> Path:
        self.require_runner_of(point)  # a rank asks for this path in order to write to it
        return self.point_dir(point) / "output.safetensors"

    def traces(self, point: str) -> Path:
        return self.point_dir(point) / "traces.json"

    def write_record(self, point: str, record: RankRecord) -> None:
        self.require_runner_of(point)
        file = self._ensure(self.point_dir(point)) / f"rank{record.rank}.json"
        write_json(file, self.secrets.mask(vars(record)))

    def record(self, point: str, rank: int) -> RankRecord | None:
        # The path is a string, because building a `Path` takes as long as reading the file.
        file = f"{self.path}/{self.home(point)}/rank{rank}.json"
        return _read(RankRecord, file, validation.check_record, rank, mask=self.secrets.mask)

    def write_ending(self, point: str, ending: Ending) -> None:
        self.require_runner_of(point)
        data = self.secrets.mask(vars(ending))
        self.reserve.write(lambda: write_json(self._ensure(self.point_dir(point)) / "ending.json", data))

    def ending(self, point: str) -> Ending | None:
        file = f"{self.path}/{self.home(point)}/ending.json"
        return _read(Ending, file, validation.check_ending, mask=self.secrets.mask)

    def new_job(self, kind: JobKind, tasks: list[list[str]], **details: Any) -> JobRecord:
        """Store and return the record of a new job, which takes these points from any earlier job."""
        number = max(map(job_number, self._job_dirs()), default=0) + 1
        job = JobRecord(f"{number:03}-{kind}", kind, tasks, folder=str(self.path.resolve()), **details)
        self.write_job(job)
        return job

    def write_job(self, job: JobRecord) -> None:
        write_json(self._ensure(self.job_dir(job.name)) / "job.json", vars(job))

    def jobs(self) -> list[JobRecord]:
        """Return the stored jobs, oldest first."""
        try:
            return self._read_jobs()
        except FolderError:  # a job may name points that were appended since the plan was read
            vars(self).pop("plan", None)
            return self._read_jobs()

    def _read_jobs(self) -> list[JobRecord]:
        points = {point.id for point in self.plan.points}
        jobs = []
        for directory in self._job_dirs():
            job = _read(JobRecord, directory / "job.json", validation.check_job, directory.name, points)
            if job:
                jobs.append(job)
        return jobs

    def owners(self) -> dict[str, tuple[JobRecord, int]]:
        """Map each point to the job that it was last given to, and to the index of its task in that job."""
        owners: dict[str, tuple[JobRecord, int]] = {}
        for job in self.jobs():
            for index, task in enumerate(job.tasks):
                owners |= dict.fromkeys(task, (job, index))
        return owners

    def _job_dirs(self) -> list[Path]:
        return sorted(self.path.glob("jobs/[0-9]*-*"), key=job_number)


class CachedFolder(SweepFolder):
    """A CachedFolder reads each finished rank's record only once. It suits a command that runs no points."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._finished: dict[tuple[str, int], RankRecord] = {}

    def record(self, point: str, rank: int) -> RankRecord | None:
        record = self._finished.get((point, rank)) or super().record(point, rank)
        if record and record.status == Status.OK:
            self._finished[point, rank] = record
        return record


def _read(
    record_type: type[T],
    path: str | Path,
    check: Callable[..., None],
    *expected: object,
    mask: Callable[[Any], Any] = lambda data: data,
) -> T | None:
    """Return the record in a file once `check(record, *expected)` has passed, or None if there is no file."""
    data = read_json(path)
    if data is None:
        return None
    with reading(path):
        record = msgspec.convert(mask(data), record_type, strict=False)
        check(record, *expected)
    return record
