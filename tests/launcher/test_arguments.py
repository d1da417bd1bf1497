"""`append=true` starts from the command that made the sweep."""

from dataclasses import replace

import pytest

from launcher.arguments import with_stored_command
from results.store.folder import SweepFolder
from tests.support import plan


@pytest.fixture(scope="module")
def one_point():
    return plan()


@pytest.mark.parametrize(
    ("stored", "typed", "expected"),
    [
        ("-m model=flux degree=1,2 dry_run=true out=old", "degree=4", "-m model=flux degree=4"),
        ("parallel=ring degree=2", "n_gpus=4", "parallel=ring n_gpus=4"),
        ("degree=2 n_gpus=4", "n_gpus=8", "degree=2 n_gpus=8"),
        ("cache=taylor seed=1", "~cache", "seed=1"),
        ("model=flux model.checkpoint=a/b seed=1", "model=wan", "model=wan seed=1"),
        ("+workload.vars.lr=1", "workload.vars.lr=2", "+workload.vars.lr=2"),
        ("-cn ours -cd conf", "seed=1", "--config-dir={here}/conf --config-name=ours seed=1"),
        ("-m degree=1,2", "-m degree=1,2,4", None),
        ("tune model=flux --max-gpus 8", "degree=2", None),
    ],
)
def test_what_an_append_inherits(stored, typed, expected, one_point, tmp_path):
    (tmp_path / "conf").mkdir()
    SweepFolder.create(tmp_path / "a", replace(one_point, command=stored.split(), directory=str(tmp_path)))
    last = [f"out={tmp_path}/a", "append=true"]
    assert with_stored_command([*typed.split(), *last]) == (
        expected and [*expected.format(here=tmp_path).split(), *last]
    )
