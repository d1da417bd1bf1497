"""One process's traces of the later models, of sharded weights and of step caches, against real ranks."""

import pytest

from results.store.folder import SweepFolder
from tests.workloads.diffusion.models import cases
from tests.workloads.diffusion.models.local import rank_of
from workloads.forecast.tracing import trace_ranks
from workloads.registry import config_of


@pytest.fixture(scope="module")
def folder(sweep):
    return SweepFolder(sweep.path)


# Each model is among the first; the second have both kinds of cache, and a model that changes transformer.
@pytest.mark.parametrize("case", cases.SHARDED[: len(cases.MINI)] + cases.CACHED[:6], ids=cases.label)
def test_a_forecast_has_each_ranks_bytes_and_the_blocks_that_ran(case, row_of, folder, quick_traces):
    row = row_of(case)
    config = next(config_of(point) for point in folder.plan.points if point.id == row["point"])
    roles = trace_ranks(config, rank_of(config))
    counted = [folder.record(row["point"], rank).sent_bytes for rank in range(row["n_gpus"])]
    assert [role.trace.sent_bytes for role in roles] == counted
    assert roles[0].columns.get("forecast_blocks_run", 1) == pytest.approx(row["blocks_run"])
