"""The search's decisions, on a made-up machine whose best point is known."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

import shardsweep
from launcher import arguments
from launcher.backends import measured_links
from launcher.cli import main
from launcher.search import trials
from launcher.slurm.backend import Slurm
from tests.launcher.search.machine import Machine, loss, seconds
from tests.support import plan
from workloads.config import PointConfig, Search
from workloads.deploy import recipe

SCENES = "workload.prompts=scenes", "workload.batch_size=1", "compile=false"
CACHES_ONLY = *SCENES, "quantize=none", "sparsity=none"
NEAR_LIMIT = "--max-latency=8.2s", "--max-gpus=1"  # the plain row takes 8 s


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    monkeypatch.setattr(trials, "run", made.run)
    monkeypatch.setattr(measured_links, "gpu_names", lambda device: ["Card"] * made.gpus)
    return made


@pytest.fixture
def tune(machine, tmp_path, capsys):
    def run(*argv):
        status = main(["tune", *argv, f"out={tmp_path / 'out'}"])
        out, error = capsys.readouterr()
        answer = out.rpartition("\n\n")[2]
        assert all(len(line) <= 100 or "/" in line for line in answer.split("\n"))
        file = tmp_path / "out/recipe.yaml"
        found = recipe.read(file) if file.exists() else None
        return SimpleNamespace(status=status, text=" ".join(out.split()), error=error, recipe=found)

    return run


@pytest.mark.long
def test_it_finds_the_grids_best_setting_in_a_fraction_of_the_runs(tune, machine):
    methods = "cache=none,interval,taylor,first_block", "cache.interval=2,3,4,6", "quantize=none,fp8"
    steps = "workload.steps=10,9,8,6", "+reference.workload.steps=10"
    keys = *methods, "cache.threshold=0.03,0.1,0.25", *steps, "sparsity=none", *SCENES
    grid = [point.config for point in plan(*keys).points]
    done = tune(*keys, "--min-psnr=30", "--by=cost")
    assert done.recipe.figures["latency_s"] == pytest.approx(min(seconds(c) for c in grid if loss(c) <= 8))
    assert len(grid) == 96 and len(machine.ran) <= 36
    assert {point.n_gpus for point in machine.ran} == {1}, "more ranks cannot be cheaper"


@pytest.mark.long
def test_every_declared_method_is_searched_and_reaches_the_recipe(tune, machine):
    done = tune(*SCENES, "--min-psnr=30", "--max-gpus=1")
    for key in ("cache", "sparsity"):
        assert len({point.config[key]["name"] for point in machine.ran}) > 1
    assert done.recipe.parallelize["quantize"] == "fp8"
    assert done.recipe.parallelize["cache"] == {
        "name": "taylor",
        "interval": 4,
        "order": 1,
        "warmup_steps": 3,
    }
    assert "Its quality held on 12 prompts that the search did not see" in done.text
    assert re.search(r"rejected: \d+-single \S+.*worst PSNR \S+ dB is under the limit of 30.0 dB", done.text)


def test_only_the_forecasts_finalists_run_on_many_gpus(tune, machine, tmp_path):
    done = tune(*CACHES_ONLY, "--min-psnr=30", "--max-latency=1.2s", "--max-gpus=4")
    assert (done.status, done.recipe.ranks, done.recipe.parallelize["ulysses"]) == (0, 4, 4)
    on_many = [point for point in machine.ran if point.n_gpus > 1]
    assert [point.n_gpus for point in on_many] == [4] * 3 and len(machine.forecast) > 6
    assert done.recipe.measured and done.recipe.point in [point.id for point in on_many]
    table = shardsweep.load(tmp_path / "out").set_index("point")
    assert table.loc[done.recipe.point, "checked"] and len(table) == len(machine.ran)


def test_a_method_that_slows_this_model_rules_out_no_setting_without_it(tune, machine):
    machine.slowdown = lambda config: 1 if config["quantize"] == "none" else 8
    done = tune("cache=none,taylor,interval", "sparsity=none", *SCENES, "--min-psnr=15", "--max-gpus=1")
    assert "quantize" not in done.recipe.parallelize and done.recipe.parallelize["cache"]["interval"] == 6


def test_a_method_that_changes_nothing_does_not_win_by_noise(tune, machine):
    machine.idle = "sparsity"  # its rows are faster all the same
    done = tune("cache=none,interval", "cache.interval=2", "quantize=none", *SCENES, "--min-psnr=15")
    assert "sparsity" not in done.recipe.parallelize and "cache" in done.recipe.parallelize
    assert sum(point.config["sparsity"]["name"] != "none" for point in machine.ran) == 1


def test_a_method_that_gains_next_to_nothing_loses_to_the_plainer_setting(tune, machine):
    machine.slowdown = lambda config: 1 if config["quantize"] == "none" else 0.99 / 0.7
    methods = "cache=none,interval", "cache.interval=2", "quantize=none,fp8", "sparsity=none"
    done = tune(*methods, *SCENES, "--min-psnr=15", "--max-gpus=1")
    assert "cache" in done.recipe.parallelize and "quantize" not in done.recipe.parallelize
    assert re.search(r"quantize=fp8: it gains nothing but noise over the plainer \d+-single", done.text)


def test_a_method_that_the_ranks_refuse_is_tried_once(tune, machine):
    machine.refuses = lambda config: config["cache"]["name"] != "none"
    done = tune(*CACHES_ONLY, "--min-psnr=15", "--max-gpus=1")
    assert done.status == 0 and len(machine.ran) == 4
    assert done.text.count("and 2 more are skipped: this model has no adapter") == 1


def test_close_calls_are_timed_again(tune, machine):
    machine.spread = 0.05
    first, again = {"interval": 0.96, "taylor": 1}, {"interval": 1.04, "taylor": 1}
    machine.slowdown = lambda config: (first if config["repeats"] == 5 else again).get(
        config["cache"]["name"], 1
    )
    done = tune(
        "cache=none,interval,taylor", "cache.interval=2", *CACHES_ONLY, "--min-psnr=15", "--max-gpus=1"
    )
    assert done.recipe.parallelize["cache"]["name"] == "taylor"
    assert [point.id for point in machine.ran if point.config["repeats"] == 15][-1] == done.recipe.point


def test_the_recipe_of_a_row_that_was_timed_again_runs_that_row(tune, machine, tmp_path):
    machine.spread = 0.05
    done = tune(*SCENES, *NEAR_LIMIT)
    [point] = plan(*arguments.with_recipe([f"recipe={tmp_path}/out/recipe.yaml"])).points
    assert [one.id for one in machine.ran if one.config == point.config] == [done.recipe.point]
    assert point.config["repeats"] == 15


def test_a_method_that_changes_nothing_does_not_beat_a_row_that_was_timed_again(tune, machine):
    machine.spread, machine.idle = 0.05, "quantize"  # its rows are faster all the same
    done = tune("cache=none", "quantize=none,fp8", "sparsity=none", *SCENES, "--min-psnr=15", *NEAR_LIMIT)
    assert machine.ran[-1].config["repeats"] == 15 and "quantize" not in done.recipe.parallelize


def test_a_method_that_changes_nothing_does_not_meet_a_limit_that_the_plain_row_misses(tune, machine):
    machine.idle = "quantize"  # its row takes 5.6 s by luck, and the plain row 8 s
    methods = "cache=none", "quantize=none,fp8", "sparsity=none"
    done = tune(*methods, *SCENES, "--min-psnr=15", "--max-latency=6s", "--max-gpus=2")
    assert done.recipe.ranks == 2 and "quantize" not in done.recipe.parallelize


@pytest.mark.parametrize(("first", "again", "ranks"), [(0.98, 1.02, 2), (1.02, 0.98, 1)])
def test_a_row_near_the_latency_limit_is_timed_again(tune, machine, first, again, ranks):
    machine.spread = 0.05
    machine.slowdown = lambda config: first if config["repeats"] == 5 else again
    assert tune(*SCENES, "parallel=ulysses", "--max-latency=8s", "--max-gpus=2").recipe.ranks == ranks


@pytest.mark.parametrize(("slowdown", "compiles"), [(0.8, True), (1.2, False)])
def test_a_model_that_is_not_compiled_by_default_is_if_that_pays(tune, machine, slowdown, compiles):
    machine.slowdown = lambda config: slowdown if config["compile"] else 1
    methods = "cache=none,interval", "cache.interval=2", "quantize=none", "sparsity=none"
    done = tune(*methods, "--min-psnr=15", "--max-gpus=1")
    assert ("compile=true" in done.recipe.overrides) == compiles and "cache" in done.recipe.parallelize


def test_a_setting_that_fails_on_unseen_prompts_does_not_win(tune, machine):
    machine.held_out_loss = lambda config: 20 * (config["cache"]["name"] == "taylor")
    done = tune(*CACHES_ONLY, "--min-psnr=30", "--max-gpus=1")
    assert done.recipe.parallelize["cache"] == {"name": "interval", "interval": 3, "warmup_steps": 3}
    assert re.search(r"cache=taylor \S+: in its confirmation \S+, worst PSNR", done.text)
    prompts = {tuple(point.config["workload"]["prompt_list"]) for point in machine.ran}
    searched, held_out = map(set, prompts)
    assert not searched & held_out


def test_with_one_prompt_another_seed_confirms(tune):
    done = tune(
        "cache=none,interval",
        "cache.interval=2",
        "quantize=none",
        "sparsity=none",
        "--min-psnr=30",
        "--max-gpus=1",
    )
    assert "Its quality held on another seed" in done.text and "has no effect" not in done.text


def test_the_batch_grows_while_it_pays(tune, machine):
    done = tune("--by=cost", "compile=false")
    assert done.recipe.call["num_images_per_prompt"] == 2
    assert [point.config["workload"]["batch_size"] for point in machine.ran] == [1, 2, 4]
    assert "Lossy methods are not searched" in done.text


def test_a_given_layout_is_kept(tune):
    done = tune("parallel=ring", "degree=2", "--by=cost", "workload.batch_size=1")
    assert (done.recipe.ranks, done.recipe.overrides[-1]) == (2, "parallel.ring=2")


@pytest.mark.long
def test_a_model_too_large_for_one_rank_is_searched_on_the_smallest_layout(tune, machine):
    machine.weights_bytes = 120e9
    done = tune(*CACHES_ONLY, "--min-psnr=30", "--by=cost")
    assert done.recipe.ranks == 2 and done.recipe.parallelize["fsdp"] is True
    assert done.recipe.parallelize["cache"]["name"] == "taylor" and "Its quality held" in done.text


def test_a_row_too_large_for_one_rank_is_still_checked_when_it_is_timed_again(tune, machine):
    machine.weights_bytes, machine.spread = 120e9, 0.05
    done = tune(*SCENES, "parallel=ulysses,tensor", "--max-latency=4.7s", "--max-gpus=2")
    assert done.recipe.checked and "repeats=15" in done.recipe.overrides


def test_a_batch_too_large_for_one_rank_is_checked_and_may_win(tune, machine):
    machine.weights_bytes = 120e9
    done = tune("compile=false", "parallel=ulysses,tensor", "--by=cost", "--max-gpus=2")
    assert done.recipe.checked and done.recipe.call["num_images_per_prompt"] == 2


@pytest.mark.parametrize(
    "lossy",
    [
        "cache=taylor cache.interval=2",
        "cache.name=taylor cache.interval=2",
        "cache=none workload.steps=9 +reference.workload.steps=10",
    ],
)
def test_a_model_too_large_for_one_rank_gets_a_reference_if_every_setting_is_lossy(tune, machine, lossy):
    machine.weights_bytes = 120e9
    done = tune(*CACHES_ONLY, *lossy.split(), "parallel=ulysses,tensor", "--min-psnr=30", "--max-gpus=2")
    assert done.status == 0 and "Its quality held" in done.text


def test_a_memory_limit_on_one_rank_brings_the_least_offloading_that_meets_it(tune, machine):
    done = tune(*SCENES, "--max-memory=12GB", "--max-gpus=1")
    assert done.recipe.parallelize["offload"] == 0.5 and "offload=0.5" in done.recipe.overrides


def test_a_vae_that_does_not_fit_beside_the_weights_brings_offloading_and_still_lets_quality_be_measured(
    tune, machine
):
    machine.decoding_bytes = lambda config: 62e9
    assert tune(*SCENES, "--max-gpus=1").recipe.parallelize["offload"] == 0.25
    lossy = tune(*SCENES, "--max-gpus=1", "--min-psnr=25").recipe
    assert lossy.parallelize["offload"] == 0.25 and lossy.figures["worst_psnr_db"] < 100


@pytest.mark.parametrize(
    ("decoding", "why"), [(30e9, "with the text encoders and the VAE"), (90e9, "ran out")]
)
def test_a_vae_that_never_fits_leaves_no_winner_and_names_its_tiles(tune, machine, decoding, why):
    machine.decoding_bytes = lambda config: 5e9 if config["workload"]["vae_tile"] else decoding
    done = tune(*SCENES, "--max-gpus=1", "--max-memory=24GB")
    text = " ".join(done.text.split())
    assert (done.status, done.recipe) == (1, None) and why in text and "lower workload.vae_tile" in text
    assert tune(*SCENES, "--max-gpus=1", "--max-memory=24GB", "workload.vae_tile=32").recipe.vae_tile == 32


@pytest.mark.long
def test_a_memory_limit_brings_layouts_that_shard_the_weights(tune):
    done = tune(*SCENES, "--max-memory=12GB", "--by=cost")
    assert done.recipe.ranks == 2 and done.recipe.figures["peak_memory_bytes"] == 11e9


def test_an_exact_method_that_declares_a_range_is_tried_when_memory_is_short(tune, machine, monkeypatch):
    declared = replace(PointConfig.FIELDS["cuda_graph"], search=Search((False, True)))
    monkeypatch.setitem(PointConfig.FIELDS, "cuda_graph", declared)
    machine.offloaded = lambda config: 0.9 if config["cuda_graph"] else 0
    assert "cuda_graph" not in tune(*SCENES, "--max-gpus=1").recipe.parallelize
    assert tune(*SCENES, "--max-gpus=1", "--max-memory=4GB").recipe.parallelize["cuda_graph"] is True


def test_where_nothing_fits_its_advice_gives_an_answer_with_no_more_runs(tune, machine):
    done = tune(*SCENES, "--max-latency=1s", "--max-gpus=2")
    assert (done.status, done.recipe) == (1, None)
    [relaxed] = re.findall(r"--max-latency (\S+) would admit \d+-ulysses2", done.text)
    ran = len(machine.ran)
    assert tune(*SCENES, f"--max-latency={relaxed}", "--max-gpus=2").recipe.ranks == 2
    assert relaxed == "4.22s" and len(machine.ran) == ran


def test_the_advised_latency_limit_allows_for_noise(tune, machine):
    machine.spread = 0.05
    machine.slowdown = lambda config: 1 if config["repeats"] == 5 else 1.02
    [relaxed] = re.findall(r"--max-latency \S+", tune(*SCENES, "--max-latency=1s", "--max-gpus=1").text)
    assert tune(*SCENES, *relaxed.split(), "--max-gpus=1").status == 0 and len(machine.ran) == 1


def test_nothing_may_fit_where_no_goal_is_given(tune):
    done = tune(*SCENES, "--max-memory=500MB", "--max-gpus=1")
    assert done.status == 1 and "--max-memory 1GB would admit" in done.text


def test_a_search_on_slurm_forecasts_its_layouts(tune, machine, monkeypatch):
    monkeypatch.setattr(trials, "prepare", lambda points, isolate: None)
    monkeypatch.setattr(Slurm, "check", lambda *arguments: None)
    done = tune(*SCENES, "launcher=slurm", "launcher.gpus_per_node=4")
    assert (done.status, done.recipe.ranks) == (0, 4)
    assert {point.launcher for point in machine.forecast} == {"slurm"}


@pytest.mark.long
def test_an_answer_that_is_only_forecast_says_so(tune, machine):
    machine.gpus = 2
    done = tune(*CACHES_ONLY, "--min-psnr=30", "--max-latency=1.2s", "--max-gpus=4", "launcher.price=2")
    assert (done.status, done.recipe.measured, done.recipe.ranks) == (0, False, 4)
    assert "Only a forecast could be had" in done.text and "Its quality held" in done.text


def test_after_an_interruption_it_repeats_no_run(tune, machine):
    command = *CACHES_ONLY, "--min-psnr=30", "--max-gpus=1"
    for machine.interrupt_after in (3, 9):
        assert tune(*command).status == 130
    machine.interrupt_after = None
    done = tune(*command)
    rounds = machine.rounds
    assert done.status == 0 and tune(*command).recipe == done.recipe and machine.rounds == rounds


def test_a_budget_stops_a_round_and_no_unconfirmed_row_wins(tune, machine):
    machine.pause_s = 1.0
    command = *CACHES_ONLY, "--min-psnr=30", "--max-gpus=1"
    done = tune(*command, "--budget=5s")
    assert "The budget of 5s cut it short" in done.text and len(machine.ran) <= 5
    assert done.recipe is None or "cache" not in done.recipe.parallelize or "Its quality held" in done.text
    machine.pause_s = None
    assert "cache" in tune(*command).recipe.parallelize


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("workload.steps=4,8", "+reference.workload.steps=VALUE"),
        ("cache=none,taylor", "needs a limit on quality"),
        ("--budget=30", "as in 30min or 8gpuh"),
        ("--budget=-1gpuh", "as in 30min or 8gpuh"),
        ("launcher=forecast", "runs its winner for real"),
        ("baseline=false", "leave out baseline=false"),
        ("workload=probe", "cannot be tuned"),
        ("--for=sglang", "PixArtAlphaPipeline is not among"),
        ("degree=4 --max-gpus=2", "no layout that the command allows"),
        ("workload.prompts=scenes workload.prompt_range=[3,99]", "stop <= 20"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tune, tmp_path, argv, message):
    done = tune(*argv.split())
    assert done.status == 2 and message in done.error and not (tmp_path / "out").exists()
