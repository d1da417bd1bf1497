import os
import shutil
from types import SimpleNamespace

import pytest

from parallel.layout import AXES
from results.keys import flatten
from results.store.folder import SweepFolder
from tests.support import ONCE, run_grids
from tests.workloads.diffusion.models import cases, loras, pipelines


def pytest_itemcollected(item):
    """Mark a test as long if it reads the row of a case in `cases.LONG`."""
    if "row_of" in item.fixturenames and hasattr(item, "callspec"):
        given = item.callspec.params
        if given.get("case", (given.get("name"), given.get("split"))) in cases.LONG:
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    made = pipelines.save_all(root)
    for name in cases.WITH_LORA:
        loras.save(root / f"{name}.safetensors", loras.everywhere(made[name].transformer))
    return SimpleNamespace(root=root, pipelines=made)


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved.root / name, tmp_path / name)


@pytest.fixture(scope="session")
def sweep(tmp_path_factory, saved, long_run):
    common = ONCE | {"dtype": "float32", "workload.steps": cases.STEPS, "workload.decode": False}
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    grids = cases.everything(saved.root, long_run)
    return run_grids(tmp_path_factory.mktemp("models"), grids, common, env=env)


@pytest.fixture(scope="session")
def row_of(sweep):
    """Finds a case's row."""
    assert len(sweep.table)
    configs = {point.id: flatten(point.config) for point in SweepFolder(sweep.path).plan.points}
    unset = {f"parallel.{axis}": 1 for axis in AXES} | {
        "workload.decode": False,
        "parallel.shard_weights": False,
        "cache.name": "none",
        "quantize": "none",
        "sparsity.name": "none",
    }

    def find(case):
        wanted = unset | {
            f"{key}.name" if key in ("model", "cache", "sparsity") else key: value
            for key, value in case.items()
        }
        # The first match, as variants of a case come after it. A key that the model does not take is null.
        matches = (
            point
            for point, config in configs.items()
            if all(
                config[key] == value or (config[key] is None and "workload." in key)
                for key, value in wanted.items()
            )
        )
        return sweep.row(point=next(matches))

    return find
