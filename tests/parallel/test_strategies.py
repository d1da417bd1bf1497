"""Every strategy and hybrid on real ranks. The many layouts of four and eight ranks are a long sweep."""

from functools import cache
from json import dumps, loads

import pytest

from results.store.folder import SweepFolder
from tests import reference
from tests.support import ONCE, long, plan, rel_error, run_grids
from tests.workloads.diffusion.models.local import rank_of
from workloads.forecast.tracing import trace_ranks
from workloads.registry import config_of

STEPS, BLOCKS, WIDTH = 3, 11, 48

# 11 × 5 tokens, 11 blocks and 11 samples: 2, 3, 4 and 8 divide none of them.
UNEVEN = {
    "model.transformer.attention_head_dim": 6,
    "model.transformer.num_layers": BLOCKS,
    "workload.height": 176,
    "workload.width": 80,
    "workload.batch_size": 11,
    "workload.steps": STEPS,
}
EVERY_LAYOUT = {"parallel": "all", "parallel.num_patches": 3, "parallel.warmup_steps": [1, STEPS]}
SIX_HEADS = {"model.transformer.num_attention_heads": 6, "model.transformer.attention_head_dim": 8}
# 16 × 2 tokens, for the byte formulas.
EVEN = {"workload.height": 256, "workload.width": 32, "workload.batch_size": 1}
INSPECTED = EVEN | {"workload.target": "tests.workloads.fakes.Inspected", "repeats": 2, "degree": 2}
SHARDED = {"workload.height": 128, "workload.width": 32, "workload.batch_size": 1, "parallel.fsdp": True}

GRIDS = [
    EVERY_LAYOUT | {"n_gpus": 2},
    {"parallel": "patch", "degree": 2, "parallel.cfg": 2},
    {"parallel.ulysses": 2, "parallel.tensor": 2},
    EVERY_LAYOUT | {"n_gpus": 3} | SIX_HEADS,
    {"parallel": "patch", "degree": [2, 3], "parallel.sync_mode": ["full_sync", "no_sync"]},
    {
        "parallel": "patch",
        "degree": 3,
        "parallel.sync_mode": ["no_sync", "async_gn"],
        "parallel.warmup_steps": 2,
    },
    {"parallel": "pipefusion", "degree": [2, 4], "parallel.num_patches": [1, 2, 11]},
    {"parallel": "pipefusion", "degree": 2, "parallel.num_patches": 5, "parallel.warmup_steps": 2},
    EVEN | {"parallel": ["ulysses", "ring", "tensor", "pipefusion", "cfg"], "degree": [2, 4]},
    EVEN | {"parallel": "patch", "degree": 4, "parallel.sync_mode": ["full_sync", "no_sync", "async_gn"]},
    EVEN | {"n_gpus": 8, "degree": [2, 4]},
    EVEN | {"parallel": "pipefusion", "degree": 2, "parallel.ulysses": 2, "parallel.ring": 2},
    INSPECTED | {"parallel": ["ulysses", "ring", "patch", "pipefusion"], "parallel.num_patches": 4},
    SHARDED | {"parallel.ulysses": 2, "parallel.ring": 2, "parallel.fsdp": [False, True]},
    SHARDED | {"parallel.patch": 3},
    # Messages far past any socket's buffer: a send that waits for the wrong receive would hang.
    {"parallel": "pipefusion", "degree": 3, "parallel.num_patches": 16, "model.transformer.num_layers": 3}
    | {"workload.height": 256, "workload.width": 16, "workload.batch_size": 256, "workload.steps": 2},
]
SWEPT = {"workload.target": "workloads.diffusion.workload.Diffusion"}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return run_grids(tmp_path_factory.mktemp("strategies"), GRIDS, ONCE | UNEVEN)


@pytest.fixture(scope="module", params=["2,3", long("4,8")])
def sizes(request):
    return request.param


@pytest.fixture(scope="module")
def every(request, sizes, tmp_path_factory):
    """A sweep that has every layout of these numbers of ranks."""
    if sizes == "2,3":
        return request.getfixturevalue("sweep")
    return run_grids(tmp_path_factory.mktemp("eight"), [EVERY_LAYOUT | {"n_gpus": [4, 8]}], ONCE | UNEVEN)


def configs_of(sweep):
    return {point.id: config_of(point) for point in SweepFolder(sweep.path).plan.points}


@pytest.fixture(scope="module")
def configs(sweep):
    return configs_of(sweep)


def even(sweep, **columns):
    return sweep.row(SWEPT | EVEN | columns.pop("where", {}), **columns)


@cache
def simulated(config_json):
    return reference.simulate(loads(config_json))


def simulation(config):
    """The stale result may depend on the patches and the warm-up, but not on the stages or other axes."""
    layout = {key: config["parallel"][key] for key in ("patch", "sync_mode", "num_patches", "warmup_steps")}
    layout["pipefusion"] = min(config["parallel"]["pipefusion"], 2)
    return simulated(
        dumps({key: config[key] for key in ("model", "workload", "seed")} | {"parallel": layout})
    )


def test_every_point_finishes(sweep):
    others = sweep.table[sweep.table["status"] != "ok"]
    assert list(others["cfg"]) == [4], list(others["reason"])
    assert sweep.process.returncode == 0


def test_every_exact_layout_equals_one_rank(every, sizes):
    assert every.process.returncode == 0, every.process.stdout
    rows = every.rows({"workload.height": 176}, exact=True)
    roomy = ["model.transformer.num_attention_heads=24", "workload.batch_size=8"]
    layouts = plan(*roomy, "parallel=all", f"n_gpus={sizes}").points
    axes = ["ulysses", "ring", "tensor", "patch", "pipefusion", "cfg", "data"]
    assert len(layouts) > 10
    assert set(rows[axes].itertuples(index=False, name=None)) >= {
        tuple(point.labels[axis] for axis in axes) for point in layouts
    }
    assert rows["checked"].all()
    assert (rows["rel_error"] < 1e-5).all()
    assert (rows["first_step_rel_error"] < 1e-5).all()


def test_one_rank_equals_diffusers(sweep, configs):
    row = sweep.row({"workload.height": 176, "model.transformer.attention_head_dim": 6}, n_gpus=1)
    assert rel_error(sweep.tensors(row)["output"], simulation(configs[row["point"]])) < 1e-5


def test_stale_modes_equal_their_simulation_and_differ_from_the_exact_result(every, sizes):
    rows, configs = every.rows(exact=False), configs_of(every)
    assert {"ulysses+ring+pipefusion", "patch+cfg"} <= set(rows["parallel"])
    if sizes == "4,8":
        assert "pipefusion+cfg+data" in set(rows["parallel"])
    else:
        assert set(rows["parallel.sync_mode"].dropna()) == {"corrected_async_gn", "no_sync"}
    for _, row in rows.iterrows():
        error = rel_error(every.tensors(row)["output"], simulation(configs[row["point"]]))
        assert error < 5e-6, row["point"]
        assert row["rel_error"] > 10 * error, row["point"]
        assert row["first_step_rel_error"] < 1e-5, row["point"]


def test_a_stale_layout_is_exact_when_every_step_is_warm_up_or_there_is_one_patch(sweep):
    for where in ({"parallel.warmup_steps": STEPS}, {"parallel.num_patches": 1}):
        rows = sweep.rows(where)
        assert len(rows) >= 2
        assert rows["exact"].all()
        assert (rows["rel_error"] < 1e-5).all()


def test_a_forecast_gives_each_ranks_bytes_exactly(every, quick_traces):
    folder, configs = SweepFolder(every.path), configs_of(every)
    rows = every.rows({"workload.height": 176}, status="ok")
    rows = rows[rows["parallel.warmup_steps"].ne(STEPS).fillna(True) & (rows["data"] == 1)]
    for point in rows.drop_duplicates(["parallel", "parallel.sync_mode"])["point"]:
        roles = trace_ranks(configs[point], rank_of(configs[point]))
        counted = [folder.record(point, rank).sent_bytes for rank in range(len(roles))]
        assert [role.trace.sent_bytes for role in roles] == counted, point


A = 2 * 32 * WIDTH * 4  # one activation: both branches, 32 tokens, float32
PREDICTION = 2 * 32 * 16 * 4


def gathered(ranks):
    return STEPS * PREDICTION * (ranks - 1) / ranks


@pytest.mark.parametrize(("u", "r"), [(2, 1), (4, 1), (1, 2), (1, 4), (4, 2), (2, 4)])
def test_bytes_of_ulysses_and_ring(sweep, u, r):
    row = even(sweep, ulysses=u, ring=r, n_gpus=u * r)
    per_step = BLOCKS * A / (u * r) * (4 * (u - 1) / u + 2 * (r - 1))
    assert row["sent_bytes"] == STEPS * per_step + gathered(u * r)


@pytest.mark.parametrize("n", [2, 4])
def test_bytes_and_weights_of_tensor(sweep, n):
    row, whole = even(sweep, tensor=n), even(sweep, n_gpus=1)["weight_bytes"]
    assert row["sent_bytes"] == STEPS * 2 * 3 * BLOCKS * A * (n - 1) / n
    split = 4 * BLOCKS * (16 * WIDTH**2 + 10 * WIDTH)  # all but the row layers' biases and the table
    assert row["weight_bytes"] == whole - split + split / n


@pytest.mark.parametrize(
    ("mode", "sending"), [("full_sync", STEPS), ("corrected_async_gn", STEPS - 1), ("no_sync", 1)]
)
def test_bytes_of_patch(sweep, mode, sending):
    row = even(sweep, where={"parallel.sync_mode": mode}, patch=4)
    assert row["sent_bytes"] == sending * 2 * BLOCKS * A * 3 / 4 + gathered(4)


@pytest.mark.parametrize(("stages", "most_blocks"), [(2, 6), (4, 3)])
def test_bytes_and_weights_of_pipefusion(sweep, stages, most_blocks):
    row, whole = even(sweep, parallel="pipefusion", pipefusion=stages), even(sweep, n_gpus=1)["weight_bytes"]
    assert row["sent_bytes"] == STEPS * A
    block = 4 * (16 * WIDTH**2 + 19 * WIDTH)
    assert row["weight_bytes"] == whole - (BLOCKS - most_blocks) * block


def test_under_pipefusion_the_ring_circulates_its_whole_buffer_for_each_patch(sweep):
    row = even(sweep, parallel="ulysses+ring+pipefusion")
    passes = 1 + (STEPS - 1) * 2
    assert row["sent_bytes"] == A / 4 * (STEPS + 6 * (STEPS * 2 + passes * 2))


def test_fsdp_leaves_a_rank_its_share_of_each_block_and_changes_no_bit(sweep):
    where = {"workload.height": 128, "n_gpus": 4}
    whole, sharded = (sweep.row(where | {"parallel.shard_weights": on}) for on in (False, True))
    assert sweep.tensors(sharded)["output"].equal(sweep.tensors(whole)["output"])
    matrices = 4 * BLOCKS * 16 * WIDTH**2
    assert sharded["weight_bytes"] == whole["weight_bytes"] - matrices * 3 / 4
    # PixArt's blocks also project the text, once a generation.
    assert sharded["sent_bytes"] == whole["sent_bytes"] + (STEPS + 1) * matrices * 3 / 4


def test_a_forecast_counts_the_weights_that_fsdp_sends(sweep, configs, quick_traces):
    points = sweep.rows({"parallel.shard_weights": True})["point"]
    assert len(points) == 2
    for point in points:
        roles = trace_ranks(configs[point], rank_of(configs[point]))
        counted = [SweepFolder(sweep.path).record(point, rank).sent_bytes for rank in range(len(roles))]
        assert [role.trace.sent_bytes for role in roles] == counted


def test_bytes_of_cfg_and_data(sweep):
    assert even(sweep, cfg=2)["sent_bytes"] == STEPS * PREDICTION / 2
    assert set(sweep.rows(parallel="data")["sent_bytes"]) == {0}


def inspected(sweep, strategy):
    return sweep.row({"workload.target": INSPECTED["workload.target"]}, parallel=strategy)


@pytest.mark.parametrize("strategy", ["ring", "patch", "pipefusion"])
def test_no_buffer_outlives_a_generation(sweep, strategy):
    row = inspected(sweep, strategy)
    assert row["left_behind"] == 0
    assert row["replays"]


def test_transfers_are_under_way_while_attention_is_computed(sweep):
    in_flight = {name: inspected(sweep, name)["most_in_flight"] for name in ("ulysses", "ring", "patch")}
    assert in_flight == {"ulysses": 0, "ring": 1, "patch": BLOCKS}
    assert inspected(sweep, "pipefusion")["most_in_flight"] >= 4
    assert inspected(sweep, "pipefusion")["blocks_held"] == "[6, 5]"
