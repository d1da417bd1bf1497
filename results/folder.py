"""The one owner of a sweep folder's file names. Files appear by rename, so none is ever seen half-written."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from results.records import FORMAT, Ending, Plan, Point, RankRecord

T = TypeVar("T")


class FolderError(Exception):
    """The folder, or a file in it, cannot be used. The message says why."""


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.plan_file = self.path / "plan.json"
        self.results_csv = self.path / "results.csv"
        self.ranks_csv = self.path / "ranks.csv"

    @classmethod
    def create(cls, path: str | os.PathLike[str], plan: Plan) -> "SweepFolder":
        folder = cls(path)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            if any(folder.path.iterdir()):
                raise FileExistsError
            (folder.path / "points").mkdir()  # of two launchers that got this far, one fails here
            write_json(folder.plan_file, vars(plan) | {"points": [vars(point) for point in plan.points]})
        except FileExistsError:
            holds = "holds another sweep" if folder.plan_file.exists() else "is not an empty folder"
            raise FolderError(f"out={path} {holds}; name a new one") from None
        except OSError as error:
            raise FolderError(f"out={path} cannot be written: {error.strerror}") from None
        return folder

    @cached_property
    def plan(self) -> Plan:
        data = read_json(self.plan_file)
        if data is None:
            raise FolderError(f"{self.path} is not a sweep folder: it has no plan.json")
        points = [_build(Point, point, self.plan_file) for point in data.get("points", [])]
        return _build(Plan, data | {"points": points}, self.plan_file)

    def point_dir(self, point: str) -> Path:
        return self.path / "points" / point

    def job_dir(self, job: str) -> Path:
        return self.path / "jobs" / job

    def log(self, point: str, rank: int) -> Path:
        return self.point_dir(point) / f"rank{rank}.log"

    def output(self, point: str) -> Path:
        return self.point_dir(point) / "output.safetensors"

    def write_record(self, point: str, record: RankRecord) -> None:
        write_json(self.point_dir(point) / f"rank{record.rank}.json", vars(record))

    def record(self, point: str, rank: int) -> RankRecord | None:
        return _read(RankRecord, self.point_dir(point) / f"rank{rank}.json")

    def write_ending(self, point: str, ending: Ending) -> None:
        write_json(self.point_dir(point) / "ending.json", vars(ending))

    def ending(self, point: str) -> Ending | None:
        return _read(Ending, self.point_dir(point) / "ending.json")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any]) -> None:
    with atomically(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT} | data, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    try:
        data = json.loads(path.read_bytes())
        newer = data["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FolderError(f"{path.name} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise FolderError(f"{path.name} is damaged or cut short") from None
    if newer:
        raise FolderError(
            f"{path.name} has format {data['format']}, and this shardsweep reads up to {FORMAT}; upgrade it"
        )
    return data


def _read(kind: type[T], path: Path) -> T | None:
    data = read_json(path)
    return None if data is None else _build(kind, data, path)


def _build(kind: Any, data: dict[str, Any], path: Path) -> Any:
    try:
        return kind(**{field.name: data[field.name] for field in fields(kind) if field.name in data})
    except TypeError:
        raise FolderError(f"{path.name} is damaged: a required field is missing") from None
