"""The real commands, in this process, with made-up records in place of ranks."""

import os
import shutil
from pathlib import Path

import pytest

from launcher.cli import main
from tests.results.made_up import MadeUp


class Ranks:
    """Stands in for the local backend. One rank takes `seconds`."""

    def __init__(self):
        self.ran, self.seconds, self.fields = [], 1.0, {}

    def __call__(self, monitor, jobs):
        sweep = MadeUp.of(monitor.folder)
        for point in (point for job in jobs for point in job.points):
            self.ran.append(point.id)
            sweep.finish(point.id, self.seconds / point.n_gpus, picture=[[[9, 9, 9]]], **self.fields)


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr("launcher.backends.local.run", stand_in := Ranks())
    return stand_in


@pytest.fixture
def run(ranks, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*argv):
        ranks.ran.clear()
        status = main(list(map(str, argv)))
        return status, "".join(capsys.readouterr())

    return command


@pytest.fixture
def contents():
    def read(folder):
        files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock")
        return {file: file.read_bytes() for file in files}

    return read


@pytest.fixture
def stops(run, tmp_path_factory, monkeypatch):
    """Runs a command, and copies the working directory as a kill at each of its renames would leave it."""

    def copies(*argv):
        found = []

        def copying_first(move):
            def step(*args, **options):
                found.append(shutil.copytree(Path.cwd(), tmp_path_factory.mktemp("stop"), dirs_exist_ok=True))
                return move(*args, **options)

            return step

        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, copying_first(getattr(os, name)))
            assert run(*argv)[0] == 0
        return found

    return copies
