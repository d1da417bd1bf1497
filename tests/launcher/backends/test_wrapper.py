"""Ranks behind `launcher.wrapper`."""

import pytest

import shardsweep
from launcher.cli import main
from tests.launcher.harness import container, faults
from tests.support import launcher


def test_ranks_run_where_the_package_lies_at_another_path(tmp_path):
    wrapper, inside = container(tmp_path)
    done = launcher(*faults(tmp_path, "none", "error"), wrapper, cwd=tmp_path)
    table = shardsweep.load(tmp_path / "sweep")
    assert list(table["status"]) == ["ok", "failed"], done.stdout + done.stderr
    assert table["file"][0] == f"{inside}/tests/launcher/faulty.py"
    assert table["reason"][1] == "rank 1: ValueError: the real cause"


@pytest.mark.parametrize(
    ("wrapper", "status", "message"),
    [
        ("['apptainer exec']", 2, "launcher.wrapper starts with 'apptainer exec', which is not a program"),
        ("[sh,-c,'echo FATAL: no such image; exit 255']", 1, "code 255: FATAL: no such image"),
    ],
)
def test_a_wrapper_that_cannot_start_says_why(wrapper, status, message, tmp_path, capsys):
    assert main([f"launcher.wrapper={wrapper}", f"out={tmp_path}"]) == status
    assert message in "".join(capsys.readouterr())
