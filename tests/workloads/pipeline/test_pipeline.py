"""`workload=pipeline`, on real ranks and at planning."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from launcher.cli import main
from launcher.planning import host_memory
from results.ranking.tasks import task_groups
from results.report.gallery import thumbnails
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from tests.support import plan, rel_error
from tests.workloads.diffusion.models.pipelines import edit_json, flux2, sd3, wan
from tests.workloads.pipeline import cases, mine
from workloads.diffusion.estimate import GPU_RANK_BYTES
from workloads.pipeline import arguments, loading
from workloads.registry import config_of
from workloads.spec import BadInput

SAVED = {"model": "StableDiffusion3Pipeline", "workload.target": "workloads.pipeline.workload.Pipeline"}
WHOLE = SAVED | {"parallel.vae": False}


def called(pipe, **call):
    pipe.set_progress_bar_config(disable=True)
    return torch.as_tensor(
        pipe(**{"output_type": "np"} | call, generator=torch.Generator().manual_seed(0))[0]
    )


def made_by(sweep, name, **columns):
    return sweep.rows({"workload.factory": f"{cases.MINE}:{name}"}, **columns)


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return diffusers.DiffusionPipeline.from_pretrained(checkpoint, variant="fp16")


@pytest.mark.parametrize("parallel", ["single", "ulysses", "ring", "tensor", "cfg"])
def test_a_checkpoint_gives_what_diffusers_does(sweep, loaded, parallel):
    row = sweep.row(WHOLE, parallel=parallel)
    assert row["status"] == "ok" and row["checked"], row["reason"]
    theirs = called(loaded, **cases.IMAGE)
    assert rel_error(sweep.tensors(row)["output"], theirs) < 1e-5
    assert (row["sent_bytes"] > 0) == (parallel != "single") and row["baseline_psnr_db"] > 60
    for name, sample in zip(["image.png", "image-1.png"], theirs, strict=True):
        ours = Image.open(sweep.path / "points" / row["point"] / name)
        assert np.abs(np.asarray(ours) - sample.numpy() * 255).max() < 0.51


@pytest.mark.parametrize("parallel", ["single", "ulysses"])
def test_the_parts_are_timed_within_the_run(sweep, parallel):
    row = sweep.row(WHOLE, parallel=parallel)
    parts = row[["text_encoder_s", "denoiser_s", "vae_s"]]
    assert (parts > 0).all() and parts.sum() < row["latency_s"]


def test_spread_decoding_gives_the_pipelines_own_tiles(sweep, checkpoint):
    row = sweep.row(SAVED | {"parallel.vae": True}, n_gpus=2)
    pipe = diffusers.DiffusionPipeline.from_pretrained(checkpoint, variant="fp16")
    pipe.vae.enable_tiling()
    pipe.vae.tile_sample_min_size, pipe.vae.tile_latent_min_size = 16, 8
    assert row["status"] == "ok" and row["vae_tiles"] == 2 * 8
    assert rel_error(sweep.tensors(row)["output"], called(pipe, **cases.IMAGE)) < 1e-5
    assert row["sent_bytes"] > sweep.row(WHOLE, parallel="ulysses")["sent_bytes"]


def test_fp8_is_checked_against_one_rank_in_fp8_and_priced_against_the_untouched_pipeline(sweep):
    untouched, _, row = (row for _, row in made_by(sweep, "to_quantize").iterrows())
    assert row["status"] == "ok" and row["unrounded_step_rel_error"] < 1e-5, row["reason"]
    assert row["fp8_emulated"] and row["reference"] == untouched["point"] and row["reference_error"] > 1e-3


def test_the_device_gets_only_a_ranks_share_of_the_transformer(sweep):
    logs = [SweepFolder(sweep.path).log(point, 0) for point in made_by(sweep, "to_quantize")["point"]]
    whole, in_fp8, split = (int(re.search(r"moved (\d+) bytes", log.read_text())[1]) for log in logs)
    assert whole > in_fp8 > split


def test_a_factory_makes_a_video(sweep):
    row, one_tile = (row for _, row in made_by(sweep, "video", n_gpus=2).iterrows())
    assert one_tile["status"] == "ok" and "spread nothing" in one_tile["reason"]
    torch.manual_seed(0)
    pipe = wan()
    pipe.vae.enable_tiling(32, 32, 24, 24)
    assert row["status"] == "ok" and row["vae_tiles"] == 4, row["reason"]
    assert rel_error(sweep.tensors(row)["output"], called(pipe, **cases.VIDEO)) < 1e-5
    assert row["image"].endswith("frames/0002.png") and row["baseline_psnr_db"] > 60


def test_a_picture_is_given_by_its_path(sweep):
    row = made_by(sweep, "image_to_image", parallel="ulysses").iloc[0]
    torch.manual_seed(0)
    theirs = called(mine.image_to_image("cpu", torch.float32), **cases.EDIT, image=cases.picture())
    assert rel_error(sweep.tensors(row)["output"], theirs) < 1e-5
    ours = np.asarray(Image.open(sweep.path / row["image"]))
    assert np.abs(ours - theirs[0].movedim(0, -1).numpy() * 255).max() < 0.51


def test_the_gallery_sets_each_picture_beside_the_baselines(sweep):
    merge, row = Merge(SweepFolder(sweep.path)), sweep.row(WHOLE, parallel="ring")
    shown = {one.row["point"]: one for group in task_groups(merge) for one in thumbnails(merge, group)}
    assert shown[row["point"]].baseline == row["baseline"] and shown[row["point"]].difference


def test_a_broken_twin_is_wrong_on_two_ranks_and_on_one(sweep):
    rows = sweep.rows({"workload.target": cases.BROKEN})
    assert sorted(zip(rows["n_gpus"], rows["compile"], rows["status"], strict=True)) == [
        (1, False, "ok"),
        (1, True, "wrong"),
        (2, False, "wrong"),
    ]
    baseline, sound = rows[rows["status"] == "ok"].iloc[0], sweep.row(WHOLE, parallel="single")
    assert torch.equal(sweep.tensors(baseline)["output"], sweep.tensors(sound)["output"])


def test_a_layout_that_only_the_ranks_can_refuse_is_skipped(sweep):
    row = made_by(sweep, "without_adapter", parallel="cfg").iloc[0]
    assert row["status"] == "skipped" and "cfg" in row["reason"]


@pytest.mark.parametrize("factory", ["two_passes", "two_whole_passes"])
def test_the_guidance_split_survives_the_workloads_hooks(sweep, factory):
    row = made_by(sweep, factory, parallel="cfg").iloc[0]
    assert row["status"] == "ok" and row["checked"], row["reason"]
    assert row["sent_bytes"] > 0 and 0 < row["denoiser_s"] < row["latency_s"]
    logs = "".join(file.read_text() for file in sweep.path.rglob("*.log"))
    assert logs and "saved no time" not in logs


@pytest.mark.parametrize(
    ("transformer", "call", "why"),
    [
        ("Wan", "", None),
        ("Flux", "guidance_scale=1 true_cfg_scale=3 negative_prompt=fox", None),
        ("Flux", "guidance_scale=3", "without workload.call.true_cfg_scale"),
        ("HunyuanVideo", "true_cfg_scale=3", "without workload.call.negative_prompt"),
        ("QwenImage", "guidance_scale=1 negative_prompt=fox", None),
        ("QwenImage", "true_cfg_scale=1 negative_prompt=fox", "true_cfg_scale=1 turns guidance off"),
    ],
)
def test_the_guidance_split_is_planned_if_the_call_has_two_branches(
    checkpoint, tmp_path, transformer, call, why
):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    name = f"{transformer}Transformer{3 if transformer in ('Wan', 'HunyuanVideo') else 2}DModel"
    edit_json(folder / "model_index.json", transformer=["diffusers", name])
    keys = [f"+workload.call.{argument}" for argument in call.split()]
    point = plan("workload=pipeline", f"model.checkpoint={folder}", "parallel.cfg=2", *keys).points[-1]
    assert why in point.skipped if why else not point.skipped


@pytest.mark.parametrize(
    ("klein", "distilled", "splits"), [(False, False, False), (True, True, False), (True, False, True)]
)
def test_the_guidance_split_is_planned_only_for_a_variant_that_guides(tmp_path, klein, distilled, splits):
    flux2(klein, distilled).save_pretrained(tmp_path)
    point = plan("workload=pipeline", f"model.checkpoint={tmp_path}", "parallel.cfg=2").points[-1]
    assert not point.skipped if splits else "no classifier-free guidance" in point.skipped


def test_host_memory_goes_by_the_rows_dtype_and_counts_each_ranks_converted_copy(tmp_path):
    pipe = wan()
    pipe.save_pretrained(tmp_path)
    weights = sum(map(torch.numel, pipe.transformer.parameters()))
    encoder = sum(map(torch.numel, pipe.text_encoder.parameters()))

    def bytes_a_weight(ranks, item_bytes, *keys):
        keys = f"model.checkpoint={tmp_path}", "offload=1", f"degree={ranks}", *keys
        point = plan("workload=pipeline", *keys).points[-1]
        need = host_memory.of_node(point, ranks) - ranks * (GPU_RANK_BYTES + item_bytes * encoder)
        return round(need / weights, 2)

    assert bytes_a_weight(1, 4) == bytes_a_weight(4, 4) == 4  # the ranks map the same file
    assert bytes_a_weight(1, 4, "quantize=fp8") == 1
    assert [bytes_a_weight(ranks, 2, "dtype=bfloat16") for ranks in (1, 4)] == [2, 8]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "mine:raises raised RuntimeError: no weights here"),
        ("no_pipeline", "returned AutoencoderKL, not a diffusers pipeline"),
        ("absent", "mine:absent cannot be imported"),
        ("in_bfloat16", "set dtype=bfloat16"),
        (
            "image_to_image",
            "call.steps is no argument of FluxImg2ImgPipeline; did you mean num_inference_steps?",
        ),
    ],
)
def test_a_bad_factory_or_call_fails_in_one_line(sweep, name, cause):
    (reason,) = made_by(sweep, name, status="failed")["reason"]
    assert cause in reason


@pytest.mark.parametrize(
    ("layout", "why"),
    [
        (["parallel=pipefusion", "degree=2"], "no pipefusion axis"),
        (["parallel=ulysses", "degree=3"], "3 does not divide 4"),
        (["parallel=cfg", "degree=2", "+workload.call.guidance_scale=1"], "turns guidance off"),
        (["launcher=forecast"], "takes the diffusion workload only"),
    ],
)
def test_planning_skips_what_cannot_run(checkpoint, layout, why):
    (point,) = plan("workload=pipeline", f"model.checkpoint={checkpoint}", *layout).points
    assert why in point.skipped


@pytest.mark.parametrize(
    ("transformer", "axes"),
    [
        ("FluxTransformer2DModel", {"ulysses", "ring", "tensor"}),
        ("LTXVideoTransformer3DModel", {"ulysses", "ring", "cfg"}),
        ("ChromaTransformer2DModel", {"cfg"}),
        (None, set()),
    ],
)
def test_the_class_of_transformer_decides_the_axes(checkpoint, tmp_path, transformer, axes):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    edit_json(folder / "model_index.json", transformer=[transformer and "diffusers", transformer])
    points = plan("workload=pipeline", f"model.checkpoint={folder}", "parallel=all", "n_gpus=2").points
    assert {point.labels["parallel"] for point in points if not point.skipped} - {"single"} == axes


@pytest.mark.parametrize("transformer", ["LTXVideoTransformer3DModel", None])
def test_tune_leaves_out_the_methods_that_need_an_adapter(checkpoint, tmp_path, capsys, transformer):
    def searched(folder):
        keys = ["workload=pipeline", f"model.checkpoint={folder}", "dry_run=true", f"out={tmp_path / 'out'}"]
        assert main(["tune", *keys, "--min-psnr", "30"]) == 0
        return capsys.readouterr().out

    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    edit_json(folder / "model_index.json", transformer=[transformer and "diffusers", transformer])
    assert "taylor" in searched(checkpoint) and "Searching 1 setting." in searched(folder)


def test_a_pipeline_that_was_saved_without_a_text_encoder_loads(tmp_path):
    sd3(three_five=True).save_pretrained(tmp_path)
    (point,) = plan("workload=pipeline", f"model.checkpoint={tmp_path}").points
    pipe = loading.from_checkpoint(config_of(point).model, torch.float32)
    assert pipe.text_encoder_2 is not None and pipe.text_encoder_3 is None


def test_points_can_be_appended_to_a_checkpoints_sweep(checkpoint, tmp_path):
    keys = ["workload=pipeline", f"model.checkpoint={checkpoint}", "dry_run=true", f"out={tmp_path}"]
    assert main(keys) == 0
    assert main([*keys, "degree=2", "append=true"]) == 0


@pytest.mark.parametrize(("tile", "lossy"), [("null", ["parallel.vae"]), (16, [])])
def test_tiling_is_priced_against_the_untouched_pipeline(tile, lossy):
    keys = ["workload.factory=a:b", "compile=true", "parallel.vae=false,true", f"workload.vae_tile={tile}"]
    points = {point.id: point for point in plan("workload=pipeline", "degree=2", *keys).points}
    plain, spread = (point for point in points.values() if point.n_gpus == 2)
    assert (plain.lossy, spread.lossy) == ([], lossy)
    assert plain.reference == spread.reference == plain.baseline != spread.baseline
    assert not any(points[point.baseline].config["compile"] for point in (plain, spread))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([], "needs model.checkpoint or workload.factory"),
        (["workload.factory=a:b", "model.checkpoint=owner/name"], "not both"),
        (["workload.factory=make.py"], "must be module:function"),
        (["workload.factory=a:b", "model.lora=ink"], "does not take model.lora"),
        (["workload.factory=a:b", "+workload.call.generator=1"], "seed= makes the generator"),
        (["workload.factory=a:b", "+workload.call.output_type=pil"], "not one of: np, pt, latent"),
        (["workload.factory=a:b", "+workload.call.mask_image=no.png"], "mask_image=no.png: no such file"),
    ],
)
def test_planning_refuses_bad_input(keys, cause):
    with pytest.raises(BadInput, match=cause):
        plan("workload=pipeline", *keys)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: None, "call.hight is no argument of StableDiffusion3Pipeline; did you mean height?"),
        (lambda folder: (folder / "model_index.json").unlink(), "no model_index.json"),
        (lambda folder: edit_json(folder / "model_index.json", _class_name="Mine"), "is a Mine, which"),
        (lambda folder: shutil.rmtree(folder / "vae"), "not a whole diffusers pipeline: no vae/config.json"),
    ],
)
def test_a_checkpoint_and_its_call_are_checked_before_any_job(checkpoint, tmp_path, capsys, damage, cause):
    damage(folder := shutil.copytree(checkpoint, tmp_path / "copy"))
    call = f"+workload.call.{'hight' if 'hight' in cause else 'height'}=8"
    assert main(["workload=pipeline", f"model.checkpoint={folder}", call, f"out={tmp_path / 'out'}"]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_misspelt_argument_is_not_lost_in_kwargs():
    class Wrapped(diffusers.PixArtAlphaPipeline):
        def __call__(self, style=None, **options):
            return super().__call__(**options)

    arguments.require_known({"style": 1, "height": 8}, Wrapped)
    with pytest.raises(BadInput, match="did you mean height"):
        arguments.require_known({"hight": 8}, Wrapped)


@pytest.mark.parametrize("text", ["2024", "1.10", "no", "true"])
def test_a_prompt_stays_text(text):
    (point,) = plan("workload=pipeline", "workload.factory=a:b", f"+workload.call.prompt={text}").points
    assert point.config["workload"]["call"] == {"prompt": text}
