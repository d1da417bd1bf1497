"""Run the pipeline in `tiny` as the recipe says. Start as many ranks as the recipe has, with torchrun."""

import os

import torch
from diffusers import DiffusionPipeline

import shardsweep

pipe = DiffusionPipeline.from_pretrained("tiny")
pipe = shardsweep.parallelize(pipe, recipe="sweeps/tuned/recipe.yaml")
if torch.cuda.is_available():
    pipe.to(f"cuda:{os.environ['LOCAL_RANK']}")

image = pipe("a red fox in the snow", generator=torch.Generator().manual_seed(0)).images[0]  # on every rank
if os.environ["RANK"] == "0":
    image.save("fox.png")
