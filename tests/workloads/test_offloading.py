"""`offload` in a plan and in a sweep's ranks. tests/workloads/deploy has it under `parallelize`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli import main
from launcher.planning.jobs import Job
from launcher.slurm.memory import need_mib
from parallel import fetching
from results.store.folder import SweepFolder
from tests import reference
from tests.support import ONCE, plan, rel_error, run_grids
from tests.workloads.diffusion.models.local import config_of, rank_of
from workloads.diffusion.loading import weights
from workloads.diffusion.spec import DiffusionSpec
from workloads.diffusion.workload import Diffusion
from workloads.forecast.tracing import trace_ranks
from workloads.offloading import host, keys
from workloads.runtime import processes
from workloads.spec import BadInput, locate

SMALL = "model.transformer.num_layers=4", "workload.height=32", "workload.width=32", "workload.steps=4"


@given(st.floats(0, 1), st.integers(1, 80))
def test_the_offloaded_blocks_are_the_share_asked_for_and_evenly_spread(share, blocks):
    chosen = sorted(keys.streamed(share, blocks))
    assert len(chosen) - 1 < share * blocks + 1e-5 and share * blocks - 1e-5 <= len(chosen)
    assert all(0 <= index < blocks for index in chosen)
    gaps = [after - before for before, after in zip([-1, *chosen], chosen, strict=False)]
    assert not gaps or max(gaps) - min(gaps) <= 1


@pytest.mark.parametrize("share", ["-0.1", "50", "nan"])
def test_a_share_out_of_range_is_refused(share):
    with pytest.raises(BadInput, match="must be a share of the blocks, from 0 to 1"):
        plan(f"offload={share}")


@pytest.mark.parametrize(
    ("overrides", "word"),
    [
        (["degree=2", "parallel.fsdp=true"], "FSDP"),
        (["cuda_graph=true"], "cuda_graph"),
        (["workload=attention"], "no diffusion"),
    ],
)
def test_what_it_cannot_be_combined_with_is_skipped(overrides, word):
    points = plan("offload=0,1", "baseline=false", *overrides).points
    assert [bool(point.skipped) for point in points] == [False, True]
    assert word in points[1].skipped


@pytest.mark.parametrize("model", ["wan22", "flux", "qwen_image", "hunyuan_video", "pixart", "sd3", "flux2"])
def test_the_estimate_of_host_memory_is_close_to_the_real_blocks(model):
    config = config_of(f"model={model}", "offload=1")
    with torch.device("meta"):
        blocks = locate(config.model.adapter).blocks_of(weights.build(config.model.transformer))
    matrices = [weight for block in blocks for weight in block.parameters() if weight.ndim > 1]
    real = 2 * sum(map(torch.numel, matrices)) * (2 if model == "wan22" else 1)
    assert 0.99 < DiffusionSpec.offloaded_bytes(config) / real < 1.2


def test_the_plan_says_how_much_host_memory_it_needs(tmp_path, capsys):
    assert main(["model=wan22", "offload=0.5", "dry_run=true", f"out={tmp_path}"]) == 0
    assert "offload keeps about 56.2 GB of weights in host memory" in capsys.readouterr().out


def test_slurm_is_asked_for_one_copy_on_a_node():
    def need(*overrides):
        points = plan("model=flux", "launcher=slurm", "baseline=false", "degree=4", *overrides).points
        return need_mib(Job(points), 4) * 2**20

    assert need("offload=1") - need() == pytest.approx(23.7e9, rel=0.01)
    assert need("offload=1", "quantize=fp8") - need() == pytest.approx(11.8e9, rel=0.01)


def test_too_little_host_memory_is_refused_before_any_weight_is_loaded(monkeypatch):
    monkeypatch.setattr(host, "free_host_bytes", lambda: 30 * 10**9)
    monkeypatch.setattr(weights, "materialiser", None)
    config = config_of("model=wan22", "offload=1")
    with pytest.raises(BadInput, match=r"needs 56\.2 GB more of host memory, but only 30\.0 GB is free"):
        Diffusion(config, rank_of(config))


@pytest.mark.parametrize(
    "files",
    [
        {
            "job/step/memory.max": "max",
            "job/memory.max": "1000",
            "job/memory.stat": "anon 100\nfile 900\nshmem 200",
        },
        {
            "memory/job/memory.limit_in_bytes": "1000",
            "memory/job/memory.stat": "total_rss 100\ntotal_shmem 200",
        },
    ],
)
def test_a_cgroups_limit_bounds_the_free_memory(tmp_path, files):
    groups = {"proc/self/cgroup": "4:memory:/job/step\n0::/job/step"}
    for name, text in (groups | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert processes.free_host_bytes(tmp_path) == 700


def test_only_the_running_transformer_keeps_blocks_on_the_device_and_the_rest_arrive_ahead():
    config = config_of("model=wan22_mini", "offload=0.5", *SMALL)
    workload = Diffusion(config, rank_of(config))
    first, second = workload.models

    def kept(model):
        return [fetching.source_of(block).kept is not None for block in model.modules]

    workload.run()
    assert (kept(first), kept(second)) == ([False] * 4, [True, False, True, False])

    fetched = []
    for number, block in enumerate(second.modules):
        source = fetching.source_of(block)
        source.fetch = lambda number=number, fetch=source.fetch: (fetched.append(number), fetch())[1]
    assert [list(fetched) for _ in second.each_block()] == [[1], [1, 3], [1, 3], [1, 3]]


def test_a_forecast_traces_it(quick_traces):
    whole, offloaded = (config_of("degree=2", "baseline=false", f"offload={x}", *SMALL) for x in (0, 1))
    sent = [[role.trace.sent_bytes for role in trace_ranks(x, rank_of(x))] for x in (whole, offloaded)]
    assert sent[0] == sent[1] and sent[0][0] > 0


@pytest.mark.long
def test_real_ranks_give_diffusers_output_under_every_kind_of_split(tmp_path):
    sizes = dict(key.split("=") for key in SMALL)
    grids = [
        {"offload": [0, 0.5, 1]},
        {"offload": 0.5, "parallel": ["ulysses", "tensor", "cfg"], "degree": 2},
        {"offload": 1, "parallel.pipefusion": 2, "parallel.warmup_steps": 4},
    ]
    grids += [grids[2] | {"parallel.cfg": 2}, grids[2] | {"parallel.ulysses": 2}]
    sweep = run_grids(tmp_path, grids, ONCE | {key: int(size) for key, size in sizes.items()})
    rows = sweep.table
    assert list(rows["status"]) == ["ok"] * 9, list(rows["reason"])
    expected = reference.simulate(SweepFolder(sweep.path).plan.points[0].config)
    for _, row in rows.iterrows():
        assert rel_error(sweep.tensors(row)["output"], expected) < 1e-5, row["point"]
    whole, half, none = rows[rows["n_gpus"] == 1]["weight_bytes"]
    assert whole - half == half - none > 0
