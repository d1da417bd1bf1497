"""The points of the one sweep that these tests share."""

import numpy as np
from PIL import Image

from tests.workloads.diffusion.models.pipelines import PROMPT

DECODES = "{name: decodes, target: tests.workloads.pipeline.vaes.Decodes, axes: [data]}"
BROKEN = "tests.workloads.pipeline.broken.Broken"
MINE = "tests.workloads.pipeline.mine"

_TEXT = {"prompt": PROMPT, "num_inference_steps": 2, "max_sequence_length": 8}
IMAGE = _TEXT | {"height": 24, "width": 40, "num_images_per_prompt": 2}
VIDEO = _TEXT | {"height": 32, "width": 48, "num_frames": 5}
FROM_A_PICTURE = VIDEO | {"max_sequence_length": 512}  # its transformer takes no other length
SHOTS = [PROMPT, PROMPT, "fox"]
SHOT = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 5, "max_sequence_length": 8}
EDIT = _TEXT | {"height": 16, "width": 16, "strength": 1.0, "output_type": "pt"}

# The diffusion workload, in tiles of which the last are cut short.
TILED = {"workload.steps": 2, "workload.vae_tile": 64, "parallel.vae": True, "degree": 3}
SCENES = TILED | {"workload.height": 80, "workload.width": 112, "workload.batch_size": 4}
FRAMES = TILED | {"model": "wan_mini", "workload.height": 48, "workload.width": 80, "workload.frames": 5}


def picture(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 16, 3), dtype=np.uint8))


def write_shots(folder):
    """Write a table of prompts, and each one's picture beside it."""
    lines = ["prompt,image"]
    for number, prompt in enumerate(SHOTS):
        picture(number).save(folder / f"{number}.png")
        lines.append(f"{prompt},{number}.png")
    (folder / "shots.csv").write_text("\n".join(lines))
    return folder / "shots.csv"


def pipeline(call, **keys):
    return {"workload": "pipeline", **{f"+workload.call.{k}": v for k, v in call.items()}, **keys}


def factory(name, call=None, **keys):
    return pipeline(call or {}, **keys) | {"workload.factory": f"{MINE}:{name}"}


def grids(checkpoint, start):
    shots = {"workload.prompts": str(write_shots(start.parent)), "parallel": "ulysses", "degree": 2}
    saved = pipeline(IMAGE) | {"model.checkpoint": str(checkpoint)}
    spread = {"parallel.vae": True, "degree": 2}
    return [
        {"workload": "decodes", "parallel": "data", "degree": 3},
        SCENES | {"parallel": ["ring", "pipefusion"], "parallel.num_patches": 1},
        FRAMES | {"parallel": "ring"},
        saved | {"parallel": ["ulysses", "ring", "tensor", "cfg", "pipefusion"], "degree": 2, "repeats": 2},
        saved | spread | {"workload.vae_tile": 16},
        saved | {"workload.target": BROKEN, "parallel": "ring", "degree": 2},
        saved | {"workload.target": BROKEN, "compile": True},
        factory("video", VIDEO) | spread | {"workload.vae_tile": [32, 64]},
        factory("image_to_image", EDIT | {"image": str(start)}, parallel="ulysses", degree=2),
        factory("two_passes", VIDEO, parallel="cfg", degree=2),
        factory("two_whole_passes", FROM_A_PICTURE | {"image": str(start)}, parallel="cfg", degree=2),
        factory("without_adapter", VIDEO, parallel="cfg", degree=2),
        factory("to_quantize", IMAGE, quantize="fp8", parallel="tensor", degree=2),
        factory("image_to_video", SHOT, cache="interval") | shots,
        factory("by_its_plan", SHOT) | shots,
        factory("image_to_image", {"steps": 2}),
        *map(factory, ["raises", "no_pipeline", "in_bfloat16", "absent"]),
    ]
