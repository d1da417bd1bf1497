"""The one owner of a sweep folder's file names. Files appear by rename, so none is ever seen half-written."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from results.errors import ShardsweepError
from results.store import migrations, nfs, prompt_lists, validation
from results.store.records import FORMAT, Ending, JobKind, JobRecord, Plan, RankRecord, Status, one_line
from results.store.secrets import Secrets
from results.store.traits import Traits

T = TypeVar("T")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
RUNNER_VARIABLE = (
    "SHARDSWEEP_RUNNER"  # in a runner and its ranks: the mark that makes it its job's current one
)


class FolderError(ShardsweepError):
    """The folder, or a file in it, cannot be used. The message says why."""


class FolderGone(OSError):
    """The folder is no longer where a running sweep had it."""

    WORDS = "was moved or deleted while the sweep ran"


class Replaced(OSError):
    """This runner may write no more rows, as its points are no longer its own."""


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.plan_file = self.path / "plan.json"
        self.results_csv = self.path / "results.csv"
        self.ranks_csv = self.path / "ranks.csv"
        self.links_file = self.path / "links.json"
        self.memo_file = self.path / ".memo"
        self.own_probe = self.path / "probe"
        self.earlier = self.path / "earlier"
        self.lock_file = self.path / ".lock"
        self.cancel_request = self.path / ".cancel"
        self.reserve = self.path / ".reserve"
        self.secrets = Secrets(os.environ)
        self.locked = False  # whether this process holds the lock file
        mark = Path(os.environ.get(RUNNER_VARIABLE, ""))
        self.runner_mark = mark if mark.parent.parent == self.path / "jobs" else None
        self._later_jobs: dict[Path, set[str]] = {}
        self._made_directory = False

    @classmethod
    def create(cls, path: str | os.PathLike[str], plan: Plan, made: bool = False) -> "SweepFolder":
        """Make a sweep in a new or empty directory, or leave that as it was. `made`: the caller made it."""
        folder = cls(path)
        try:
            folder._made_directory = made or not folder.path.exists()
            folder.path.mkdir(parents=True, exist_ok=True)
            if any(folder.path.iterdir()):
                raise FileExistsError
            (folder.path / "points").mkdir()  # of two launchers that got this far, one fails here
            try:
                _write_plan(folder.plan_file, plan)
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
        """Undoes `create`, for a sweep of which nothing has started."""
        for directory in (self.path / "points", self.path / "jobs", self.own_probe):
            shutil.rmtree(directory, ignore_errors=True)
        hidden = (self.lock_file, self.cancel_request, self.reserve, self.memo_file)
        for file in (self.plan_file, self.results_csv, self.ranks_csv, self.links_file, *hidden):
            file.unlink(missing_ok=True)
        with suppress(OSError):
            if self._made_directory:
                self.path.rmdir()

    @cached_property
    def plan(self) -> Plan:
        data = read_json(self.plan_file)
        if data is None:
            raise FolderError(f"{self.path} is not a sweep folder: it has no plan.json")
        with reading(self.plan_file):
            plan = msgspec.convert(data, Plan, strict=False)
            traits = msgspec.convert(data.get("traits", {}), dict[str, Traits])
            points = list(prompt_lists.put_back(plan.points, data.get("prompt_lists", [])))
            plan = replace(plan, points=migrations.with_traits(points, traits))
            validation.check_plan(plan)
            return migrations.upgraded(plan, data, self.secrets)

    @contextmanager
    def growing(self, plan: Plan, undo_on: type[Exception]) -> Iterator[None]:
        """Store a plan that has more points. If the block raises `undo_on`, none of them has started."""
        with reading(self.plan_file, "with the new points, "):
            validation.check_plan(plan)
        before, jobs = self.plan_file.read_bytes(), self._job_dirs()
        _write_plan(self.plan_file, plan)
        self.plan = plan
        try:
            yield
        except undo_on:
            for directory in set(self._job_dirs()).difference(jobs):  # first, as they name the new points
                shutil.rmtree(directory)
            with atomically(self.plan_file) as scratch:
                scratch.write_bytes(before)
            del self.plan
            raise

    def require(self) -> None:
        """Raise `FolderGone` unless the folder is still there."""
        if not self.plan_file.exists():
            raise FolderGone(f"{self.path} {FolderGone.WORDS}; if it was moved, resume it where it is now")

    def require_runner_of(self, point: str) -> None:
        """In a runner or its ranks, raise `Replaced` unless the point is still theirs to write.

        It is not once their job has started again, a later job lists it, or someone has ended it.
        """
        if self.runner_mark is None:
            return
        self.require()
        for directory in self._job_dirs():
            later = _job_number(directory) > _job_number(self.runner_mark.parent)
            if later and directory not in self._later_jobs and (job := read_json(directory / "job.json")):
                self._later_jobs[directory] = set(chain(*job["tasks"]))
        taken = any(point in points for points in self._later_jobs.values())
        ended = self.started(point) and nfs.exists(self.point_dir(point) / "ending.json")
        if taken or ended or not nfs.exists(self.runner_mark):
            raise Replaced(f"{point} was ended, or given to another runner, so this runner stops")

    def _made(self, directory: Path) -> Path:
        """Make a point's or a job's directory, but never the folder itself."""
        self.require()
        directory.parent.mkdir(exist_ok=True)
        directory.mkdir(exist_ok=True)
        return directory

    def home(self, point: str) -> str:
        """A point's directory, within the folder."""
        return f"points/{point}"

    def point_dir(self, point: str) -> Path:
        return self.path / self.home(point)

    def started(self, point: str) -> bool:
        """Whether a point has a folder."""
        return nfs.exists(f"{self.path}/points") and nfs.exists(f"{self.path}/{self.home(point)}")

    def set_aside(self, point: str) -> Path | None:
        """Makes a point pending again. What its last attempt left, logs included, moves to attempts/."""
        return self.point_dir(point).rename(self.next_attempt(point)) if self.started(point) else None

    def next_attempt(self, point: str) -> Path:
        (self.path / "attempts").mkdir(exist_ok=True)
        names = (self.path / "attempts" / f"{point}.{number}" for number in count(1))
        return next(name for name in names if not name.exists())

    def put_back(self, point: str, attempt: Path) -> None:
        """Undoes `set_aside`, for a point that has not started again."""
        attempt.rename(self.point_dir(point))

    def job_dir(self, job: str) -> Path:
        return self.path / "jobs" / job

    def log(self, point: str, rank: int) -> Path:
        return self.point_dir(point) / f"rank{rank}.log"

    def output(self, point: str) -> Path:
        self.require_runner_of(point)  # a rank asks for it in order to write it
        return self.point_dir(point) / "output.safetensors"

    def traces(self, point: str) -> Path:
        return self.point_dir(point) / "traces.json"

    def write_record(self, point: str, record: RankRecord) -> None:
        self.require_runner_of(point)
        file = self._made(self.point_dir(point)) / f"rank{record.rank}.json"
        write_json(file, self.secrets.mask(vars(record)))

    def record(self, point: str, rank: int) -> RankRecord | None:
        # As text, since building a `Path` takes as long as reading the file.
        file = f"{self.path}/{self.home(point)}/rank{rank}.json"
        return _read(RankRecord, file, validation.check_record, rank, mask=self.secrets.mask)

    def write_ending(self, point: str, ending: Ending) -> None:
        self.require_runner_of(point)
        data = self.secrets.mask(vars(ending))
        self.write_with_reserve(lambda: write_json(self._made(self.point_dir(point)) / "ending.json", data))

    def ending(self, point: str) -> Ending | None:
        file = f"{self.path}/{self.home(point)}/ending.json"
        return _read(Ending, file, validation.check_ending, mask=self.secrets.mask)

    def new_job(self, kind: JobKind, tasks: list[list[str]], **details: Any) -> JobRecord:
        number = max((_job_number(path) for path in self._job_dirs()), default=0) + 1
        job = JobRecord(f"{number:03}-{kind}", kind, tasks, folder=str(self.path.resolve()), **details)
        self.write_job(job)
        return job

    def write_job(self, job: JobRecord) -> None:
        write_json(self._made(self.job_dir(job.name)) / "job.json", vars(job))

    def jobs(self) -> list[JobRecord]:
        """The stored jobs, oldest first."""
        try:
            return self._jobs()
        except FolderError:  # a job may name points that were appended since the plan was read
            vars(self).pop("plan", None)
            return self._jobs()

    def _jobs(self) -> list[JobRecord]:
        points = {point.id for point in self.plan.points}
        jobs = (
            _read(JobRecord, d / "job.json", validation.check_job, d.name, points) for d in self._job_dirs()
        )
        return [job for job in jobs if job]

    def owners(self) -> dict[str, tuple[JobRecord, int]]:
        """The job and the task that each point was last given to."""
        return {p: (job, n) for job in self.jobs() for n, task in enumerate(job.tasks) for p in task}

    def _job_dirs(self) -> list[Path]:
        return sorted(self.path.glob("jobs/[0-9]*-*"), key=_job_number)

    def keep_reserve(self) -> None:
        """Holds back enough room to say, once the disk is full, that it is."""
        with suppress(OSError), atomically(self.reserve) as scratch:
            scratch.write_bytes(os.urandom(2**18 + 2**10 * len(self.plan.points)))  # zeros might compress

    def write_with_reserve(self, write: Callable[[], None]) -> None:
        """Call `write`. If the disk is full, free the reserve and call it again."""
        try:
            write()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.reserve.unlink(missing_ok=True)
            write()

    def has_room(self) -> bool:
        """Whether a little more can be written. Only trying tells, where there are quotas."""
        probe = self.path / f".probe.{uuid.uuid4().hex[:8]}"
        try:
            probe.write_bytes(os.urandom(2**16))
        except OSError as error:
            return error.errno not in DISK_FULL
        finally:
            probe.unlink(missing_ok=True)
        return True


class Glance(SweepFolder):
    """A folder for a command that looks and leaves. It reads the record of a finished rank only once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._finished: dict[tuple[str, int], RankRecord] = {}

    def record(self, point: str, rank: int) -> RankRecord | None:
        record = self._finished.get((point, rank)) or super().record(point, rank)
        if record and record.status == Status.OK:
            self._finished[point, rank] = record
        return record


def _write_plan(path: Path, plan: Plan) -> None:
    """The points of a workload have the same traits, which are stored once."""
    traits = {point.labels.get("workload"): point.traits for point in plan.points}
    bare, lists = prompt_lists.take_out(plan.points)
    points = [{name: value for name, value in vars(point).items() if name != "traits"} for point in bare]
    shared = {"traits": {str(name): asdict(one) for name, one in traits.items()}, "prompt_lists": lists}
    # Indenting takes json's slow encoder: a fifth of the time to plan a large sweep.
    write_json(path, vars(plan) | shared | {"points": points}, indent=1 if len(points) <= 100 else None)


def _job_number(directory: Path) -> int:
    return int(directory.name.partition("-")[0])


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block succeeds. Its directory must exist."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any], indent: int | None = 1) -> None:
    with atomically(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT} | data, indent=indent) + "\n", encoding="utf-8")


@contextmanager
def reading(path: str | Path, part: str = "") -> Iterator[None]:
    """Turns what msgspec or a check raises into one line that names the file."""
    try:
        yield
    except validation.INVALID as error:
        raise FolderError(f"{path} is damaged: {one_line(f'{part}{error}', 200)}") from None


def read_json(path: str | Path) -> dict[str, Any] | None:
    """Read a stored file. None if there is no such file."""
    try:
        # msgspec's parser refuses the NaN that a column may hold.
        data = json.loads(nfs.read_bytes(path))
        version = msgspec.convert(data, _Versioned).format
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FolderError(f"{path} cannot be read: {error.strerror}") from None
    except validation.INVALID:
        raise FolderError(f"{path} is damaged or cut short") from None
    if version > FORMAT:
        raise FolderError(
            f"{path} has format {version}, and this shardsweep reads up to {FORMAT}; upgrade it"
        )
    return cast(dict[str, Any], data)


class _Versioned(msgspec.Struct):
    format: int


def _read(
    kind: type[T],
    path: str | Path,
    check: Callable[..., None],
    *expected: object,
    mask: Callable[[Any], Any] = lambda data: data,
) -> T | None:
    if (data := read_json(path)) is None:
        return None
    with reading(path):
        check(found := msgspec.convert(mask(data), kind, strict=False), *expected)
    return found
