import os

import pytest

from tests.launcher.slurm import cluster as private


def pytest_configure(config):
    config.addinivalue_line("markers", "slurm_slow: waits on Slurm for minutes; runs under -m slurm_slow")


def pytest_collection_modifyitems(config, items):
    if "slurm_slow" not in config.option.markexpr:
        slow = [item for item in items if item.get_closest_marker("slurm_slow")]
        items[:] = [item for item in items if item not in slow]
        config.hook.pytest_deselected(items=slow)


@pytest.fixture(scope="session")
def start_cluster():
    def start(accounting=False, **options):
        if reason := private.why_not(accounting):
            (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
        return private.start(accounting, **options)

    return start


@pytest.fixture(scope="module")
def cluster(start_cluster):
    """Without accounting."""
    with start_cluster() as running:
        yield running


@pytest.fixture
def slurm(cluster):
    """The cluster, with its queue emptied after the test."""
    yield cluster
    cluster.clear()
