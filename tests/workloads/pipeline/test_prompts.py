"""A file of prompts and input pictures for `workload=pipeline`, held to diffusers' own calls."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from launcher.cli import main
from results.ranking.tasks import task_groups
from results.report.gallery import thumbnails
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from tests.support import plan
from tests.workloads.diffusion.models.pipelines import edit_json
from tests.workloads.pipeline import cases, mine
from tests.workloads.pipeline.test_pipeline import called, made_by
from workloads.spec import BadInput


def frames_of(sweep, row):
    """Return a row's saved frames, as [prompt, frame, row, column, channel]."""
    folders = sorted((sweep.path / "points" / row["point"]).glob("frames*"))
    return np.array([[Image.open(file) for file in sorted(folder.iterdir())] for folder in folders], float)


def frames_by_diffusers(factory):
    torch.manual_seed(0)
    pipe, videos = factory(), []
    for number, prompt in enumerate(cases.SHOTS):
        torch.manual_seed(0)
        videos.append(called(pipe, **cases.SHOT, prompt=prompt, image=cases.picture(number))[0])
    return np.stack(videos) * 255


def test_each_prompt_gets_its_picture_without_an_adapter(sweep):
    row = made_by(sweep, "by_its_plan", parallel="ulysses").iloc[0]
    theirs = frames_by_diffusers(mine.by_its_plan)
    assert row["status"] == "ok" and row["end_to_end_s"] == row["latency_s"], row["reason"]
    assert np.abs(frames_of(sweep, row) - theirs).max() < 0.51
    assert np.abs(theirs[0] - theirs[1]).max() > 10  # these two differ only in their pictures


def test_quality_covers_every_frame_of_every_prompt(sweep):
    row = made_by(sweep, "image_to_video", parallel="ulysses").iloc[0]
    assert row["status"] == "ok" and row["blocks_run"] < 1, row["reason"]
    errors = (frames_of(sweep, row) - frames_by_diffusers(mine.image_to_video).round()) ** 2
    psnr = 10 * np.log10(255**2 / errors.mean(axis=(2, 3, 4)))
    assert row["pictures"] == psnr.size == 15
    assert row["worst_psnr_db"] == pytest.approx(psnr.min(), abs=0.05)
    assert row["reference_psnr_db"] == pytest.approx(psnr.mean(), abs=0.05)

    merge = Merge(SweepFolder(sweep.path))
    shown = {one.row["point"]: one for group in task_groups(merge) for one in thumbnails(merge, group)}
    prompt, frame = np.unravel_index(psnr.argmin(), psnr.shape)
    assert shown[row["point"]].subject == f"“{cases.SHOTS[prompt]}”, frame {frame}"


def planned(folder, name, text, *keys):
    for number, picture in enumerate("ab"):
        cases.picture(number).save(folder / f"{picture}.png")
    (folder / name).write_text(text)
    return plan("workload=pipeline", "workload.factory=a:b", f"workload.prompts={folder / name}", *keys)


TWO = [{"prompt": "x", "image": "a.png"}, {"prompt": "y", "image": "b.png"}]


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("a.csv", "\ufeffImage;Prompt\r\n a.png;x\r\nb.png;\r\n\r\nb.png;y\r\n", []),
        ("a.txt", "prompt\timage\nx\ta.png\ny\tb.png", []),
        (
            "a.csv",
            "file_name,text,edited_image\na.png,x,\nb.png,y,",
            ["workload.picture_fields=[image:file_name]"],
        ),
        ("a.csv", "prompt,image\nw,gone.png\nx,a.png\ny,b.png", ["workload.prompt_range=[1,3]"]),
        ("a.jsonl", "\n".join(map(json.dumps, [{"image": "b.png"}, *TWO])), []),
        ("a.json", json.dumps({"data": dict(enumerate(TWO))}), []),
    ],
)
def test_a_prompt_keeps_the_picture_of_its_record(tmp_path, name, text, keys):
    stored = SweepFolder.create(tmp_path / "sweep", planned(tmp_path, name, text, *keys))
    workload = SweepFolder(stored.path).plan.points[0].config["workload"]
    pictures = [{"image": str(tmp_path / file)} for file in ("a.png", "b.png")]
    assert (workload["prompt_list"], workload["picture_list"]) == (["x", "y"], pictures)
    assert workload["call"] == {"prompt": "x"} | pictures[0]


def test_a_prompt_may_have_several_pictures_or_share_one(tmp_path):
    record = {"prompt": "x", "image": ["a.png", "b.png"], "mask_image": "b.png"}
    a, b = (str(tmp_path / file) for file in record["image"])
    workload = planned(tmp_path, "a.json", json.dumps(record)).points[0].config["workload"]
    assert workload["picture_list"] == [{"image": [a, b], "mask_image": b}]
    keys = "workload.picture_fields=[]", f"+workload.call.image={b}"
    workload = planned(tmp_path, "a.json", json.dumps(TWO), *keys).points[0].config["workload"]
    assert (workload["call"]["image"], workload["picture_list"]) == (b, None)


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        ("prompt,image\nx,a.png\ny,", [], "the prompt 'y' has no image"),
        ("prompt,image\nx,a.png\ny,c.png", [], "c.png: no such file"),
        ("prompt,image\nx,set.txt", [], "cannot be read as a picture"),
        ("prompt,image\nx,a.png", ["workload.picture_fields=[image:path]"], "its fields are: prompt, image"),
        ("prompt,image\nx,a.png", ["workload.picture_fields=[path]"], "path is no argument for a picture"),
        ('{"prompt": ["x", "y"], "image": ["a.png", "b.png"]}', [], "several prompts and several of image"),
        ("x", ["+workload.call.prompt=y"], "leave out workload.call.prompt"),
        ("x", ["+workload.call.output_type=latent"], "compares pictures"),
        ("x\ny", ["max_prompts=1"], "raise it with max_prompts=2"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, text, keys, cause):
    with pytest.raises(BadInput, match=cause):
        planned(tmp_path, "set.txt", text, *keys)


@pytest.mark.parametrize(
    ("pipeline", "text", "cause"),
    [
        ("StableDiffusion3Pipeline", "prompt,image\nx,a.png", "StableDiffusion3Pipeline takes no image"),
        ("WanImageToVideoPipeline", "prompt,path\nx,a.png", "WanImageToVideoPipeline needs a picture"),
    ],
)
def test_the_file_must_fit_the_pipeline_before_any_job(checkpoint, tmp_path, capsys, pipeline, text, cause):
    planned(tmp_path, "a.csv", text)
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    edit_json(folder / "model_index.json", _class_name=pipeline)
    keys = [f"model.checkpoint={folder}", f"workload.prompts={tmp_path / 'a.csv'}", f"out={tmp_path / 'out'}"]
    assert main(["workload=pipeline", *keys]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
