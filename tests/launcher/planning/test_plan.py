"""From a command line to points. Nothing here starts a rank."""

import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.config.compose import CONF, Composer
from launcher.planning import durations, jobs
from parallel.layout import Layout
from tests.support import ROOT, long, plan


def layouts(*overrides):
    return [str(Layout(**point.config["parallel"])) for point in plan(*overrides).points]


def only_reason(*overrides):
    (point,) = plan(*overrides).points
    return point.skipped


def test_the_baseline_is_added_before_the_points_that_need_it():
    points = plan("degree=2,4", "workload.height=64,128").points
    assert [(p.n_gpus, p.config["workload"]["height"], p.added) for p in points] == [
        (1, 64, True),
        (2, 64, False),
        (1, 128, True),
        (2, 128, False),
        (4, 64, False),
        (4, 128, False),
    ]
    assert [point.baseline[:2] for point in points] == ["00", "00", "02", "02", "00", "02"]
    assert [point.baseline for point in plan("degree=2,4", "baseline=false").points] == [None, None]


def test_equal_points_merge():
    assert layouts("parallel=ulysses,pipefusion", "degree=1,2", "parallel.num_patches=4,8") == [
        "one rank",
        "ulysses=2",
        "pipefusion=2 num_patches=4 warmup_steps=1",
        "pipefusion=2 num_patches=8 warmup_steps=1",
    ]
    modes = "parallel.sync_mode=corrected_async_gn,async_gn,separate_gn,sync_gn"
    assert len(layouts("parallel=patch", "degree=2", modes)) == 2
    assert len(layouts("workload.width=null,256", "dtype=null,float32")) == 1


@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        ("parallel=ring n_gpus=4", "ring=4"),
        ("n_gpus=8 degree=2", "ulysses=2 ring=4"),
        ("n_gpus=8 degree=1", "ring=8"),
        ("n_gpus=8 parallel.cfg=2", "ulysses=4 cfg=2"),
        ("parallel=tensor degree=2 parallel.ring=2", "ring=2 tensor=2"),
        ("parallel.ulysses=2 parallel.cfg=2", "ulysses=2 cfg=2"),
    ],
)
def test_degree_and_n_gpus_give_the_layout(overrides, layout):
    assert layouts(*overrides.split()) == ["one rank", layout]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("n_gpus=2 parallel.ulysses=2 parallel.cfg=2", ["2 × 2 = 4", "fit 2: ulysses=2, cfg=2"]),
        ("parallel=ring n_gpus=8 degree=2", ["2 ranks, but n_gpus=8", "ring=8"]),
        ("degree=4 parallel.ulysses=2", ["disagree"]),
        ("degree=3", ["3 does not divide 8", "ulysses=2, ulysses=4, ring=3"]),
        (
            "model.transformer.num_attention_heads=6 parallel.tensor=2 degree=2",
            ["2 does not divide 6 / 2 = 3"],
        ),
        ("parallel=cfg degree=2 workload.guidance=1", ["workload.guidance=1 turns guidance off"]),
        ("parallel=cfg degree=2 model.cfg=false", ["has no classifier-free guidance"]),
        ("parallel=cfg degree=4", ["1 or 2, not 4", "cfg=2"]),
        ("parallel=pipefusion degree=9", ["9 stages for 8 blocks", "pipefusion=8, "]),
        ("parallel=pipefusion degree=2 parallel.num_patches=17", ["17 patches for 16 rows"]),
        ("parallel=pipefusion degree=2 parallel.num_patches=64", ["pipefusion=2 num_patches=2"]),
        ("parallel=pipefusion degree=2 parallel.tensor=2", ["tensor cannot be combined with pipefusion"]),
        ("parallel=data degree=2", ["2 replicas for a batch of 1", "workload.batch_size=2"]),
        ("parallel=fsdp degree=2", ["no fsdp axis", "parallel.fsdp=true"]),
        ("workload=audio_train degree=2 parallel.fsdp=true", ["cannot shard", "a number of ranks"]),
        ("parallel=ring degree=8 workload.height=32", ["8 ranks for 4 tokens"]),
        ("parallel=ring degree=128", ["launcher.max_ranks=64"]),
    ],
)
def test_a_layout_that_cannot_run_gives_the_rule_and_its_numbers(overrides, said):
    reason = only_reason(*overrides.split())
    for part in said:
        assert part in reason


def test_all_is_every_valid_layout_and_keeps_an_axis_that_is_given():
    every = plan("parallel=all", "n_gpus=8", "baseline=false").points
    assert len(every) == len({point.id[3:] for point in every}) == 27
    assert not any(point.skipped or point.n_gpus != 8 for point in every)
    pinned = plan("parallel=all", "n_gpus=8", "parallel.cfg=2", "baseline=false").points
    assert [p.config for p in pinned] == [p.config for p in every if p.labels["cfg"] == 2]


@pytest.mark.parametrize("key", ["n_gpus", "degree"])
def test_all_sees_a_batch_that_grows_with_the_ranks(key):
    assert "data=2" in layouts("parallel=all", f"{key}=2", "workload.batch_size=${n_gpus}")


def test_in_16_bits_the_final_latent_is_judged_on_random_weights_only():
    points = plan("model.trained=true,false", "dtype=float32,float16,bfloat16", "degree=2").points
    unjudged = {(p.weights, p.config["dtype"]) for p in points if p.tolerances["output"] is None}
    assert unjudged == {("scenes", "float16"), ("scenes", "bfloat16")}
    assert all(point.tolerances["first_step"] for point in points)


def test_the_xdit_benchmark_leaves_its_largest_baseline_time_to_finish():
    largest = "experiment=xdit_pixart", "workload.height=8192"
    assert durations.timeout_warnings(plan(*largest).points) == []
    assert durations.timeout_warnings(plan(*largest, "timeout=1800").points)


def test_interpolations_see_the_layout_that_will_run_and_the_baseline_does_the_same_work():
    points = plan("n_gpus=8", "degree=2", "workload.batch_size=${parallel.ring}").points
    assert [(point.n_gpus, point.config["workload"]["batch_size"]) for point in points] == [(1, 4), (8, 4)]


def test_swept_keys_are_columns_by_their_full_name():
    point = plan("degree=2,4", "workload.steps=2,3", "+env.NCCL_ALGO=Ring,Tree", "seed=5").points[1]
    swept = {key: point.labels.get(key) for key in ("degree", "workload.steps", "env.NCCL_ALGO", "seed")}
    assert swept == {"degree": 2, "workload.steps": 2, "env.NCCL_ALGO": "Ring", "seed": None}


def test_points_share_a_job_when_their_ranks_and_environment_agree():
    points = plan("parallel=ulysses,ring", "degree=2,4", "+env.A=1,2").points
    assert [(job.n_gpus, len(job.points)) for job in jobs.group(points, isolate=False)] == [
        *[(1, 1)] * 2,
        *[(2, 2)] * 2,
        *[(4, 2)] * 2,
    ]
    assert len(jobs.group(points, isolate=True)) == len(points)


def test_full_size_models_leave_compile_to_the_device_and_mini_ones_turn_it_off():
    compile_of = {p.labels["model"]: p.config["compile"] for p in plan("model=pixart,pixart_mini").points}
    assert compile_of == {"pixart": None, "pixart_mini": False}


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.download] * path.match("experiment/generate*"))
        for path in sorted(CONF.glob("*/*.yaml"))
    ],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_every_shipped_config_composes(path):
    group, name = path.parent.name, path.stem
    if group == "experiment":
        assert plan(f"experiment={name}").points
    else:
        slurm = ["launcher=slurm"] if group == "site" else []
        assert Composer().compose([*slurm, f"{group}={name}"]).parallel


VALUES = {
    "model": ["pixart", "pixart_mini"],
    "parallel": ["ring", "all", "pipefusion"],
    "degree": ["2", "null", "${n_gpus}"],
    "workload.prompt": ["'a, b'", "12", "a\\,b", "'it\\'s'"],
    "workload.guidance": ["3", "1e1"],
    "model.transformer": ["{num_layers:2}", "{patch_size:4}"],
    "+model.scheduler.solver_order": ["1", "3"],
    "++env.A": ["1", "x"],
}
overrides = st.fixed_dictionaries({}, optional={key: st.sampled_from(v) for key, v in VALUES.items()})


def without_hydra(config):
    return {key: value for key, value in config.items() if key != "hydra"}


@settings(max_examples=6)
@given(st.lists(overrides, min_size=2, max_size=2))
def test_points_are_the_configs_that_hydra_composes(points):
    composer = Composer()
    for point in points:
        lines = [f"{key}={value}" for key, value in point.items()]
        ours = composer.compose(lines)
        with initialize_config_dir(str(CONF), version_base="1.3"):
            theirs = compose("config", lines)
        assert without_hydra(OmegaConf.to_container(ours)) == OmegaConf.to_container(theirs)


def test_points_that_share_a_template_resolve_as_in_hydra():
    composer = Composer()
    fixed = ["workload.prompt='${seed} of ${model.transformer.cross_attention_dim}'", "+env.ALL=${model.vae}"]
    for heads, seed, guidance in [(2, 1, "3"), (4, "'2'", "1e1"), (4, "${threads}", "2.5"), (6, 3, "null")]:
        lines = [f"model.transformer.num_attention_heads={heads}", f"seed={seed}", *fixed]
        lines.append(f"workload.guidance={guidance}")
        with initialize_config_dir(str(CONF), version_base="1.3"):
            theirs = OmegaConf.to_container(compose("config", lines), resolve=True)
        assert without_hydra(composer.point(lines).resolve({})) == theirs


@pytest.mark.parametrize("sweep", [long("experiment=xdit_pixart"), "model=glob(*)"])
def test_a_dry_run_imports_no_torch(sweep, tmp_path):
    code = "import sys, launcher.cli as cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["-m", sweep, "dry_run=true", f"out={tmp_path}"]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, check=True, capture_output=True)
