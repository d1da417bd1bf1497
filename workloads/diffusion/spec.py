"""The diffusion workload's keys, and what follows from them before any model is built."""

import math
from dataclasses import dataclass, field
from typing import Any

from parallel.rules import Limits
from workloads.diffusion import checkpoint
from workloads.spec import (
    MANY_PASSES,
    ONE_PASS,
    BadInput,
    Config,
    Work,
    WorkloadSpec,
    fill,
    require_at_least,
)

_AXES = ("ulysses", "ring", "tensor", "patch", "pipefusion", "cfg", "data")
_FULL_SIZE_WIDTH = 1024
_NOISY_SCHEDULERS = ("Ancestral", "SDE", "DDPM", "LCM", "TCD", "SASolver")


@dataclass
class ModelSpec:
    """The schema of `model`. A checkpoint replaces `transformer`, `scheduler` and `vae` with its own."""

    name: str = "???"
    adapter: str = "???"  # the `Adapter` class
    pipelines: list[str] = field(default_factory=list)  # the diffusers pipelines whose checkpoints load
    checkpoint: str | None = None
    revision: str | None = None  # the hub commit that `checkpoint` resolved to
    # diffusers' own configs: `_class_name` and the arguments of that class.
    transformer: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    vae: dict[str, Any] = field(default_factory=dict)
    cfg: bool = True  # whether guidance takes a second, unconditional prediction
    # Defaults for the workload. With no height, it is the transformer's `sample_size`.
    height: int | None = None
    steps: int = 20
    guidance: float = 4.5
    dtype: str = "bfloat16"


@dataclass
class DiffusionSpec(WorkloadSpec):
    name: str = "diffusion"
    target: str = "workloads.diffusion.workload.Diffusion"
    height: int | None = None
    width: int | None = None
    steps: int | None = None
    guidance: float | None = None
    prompt: str = "a red circle above a blue square"
    batch_size: int = 1

    @classmethod
    def describe(cls, config: Config) -> Work:
        model, workload = config["model"], config["workload"]
        if model["checkpoint"] is not None:
            _adopt_checkpoint(model)
        require_at_least(
            config, 1, *(f"workload.{key}" for key in ("height", "width", "steps", "batch_size"))
        )
        require_at_least(config, 0, "workload.guidance")
        net = model["transformer"]
        for key in ("num_layers", "num_attention_heads", "attention_head_dim"):
            if type(net.get(key)) is not int or net[key] < 1:
                raise BadInput(f"model.transformer.{key}={net.get(key)} must be a whole number, 1 or more")

        fill(workload, height=model["height"] or net["sample_size"] * vae_scale(model))
        fill(workload, width=workload["height"], steps=model["steps"], guidance=model["guidance"])
        width = net["num_attention_heads"] * net["attention_head_dim"]
        # Only a rank knows what `device=auto` finds, so a full-size model's `compile` stays null.
        fill(config, **cls.DEFAULTS | {"dtype": model["dtype"], "compile": None})
        if width < _FULL_SIZE_WIDTH or config["device"] == "cpu":
            fill(config, compile=False)

        rows, columns = token_grid(config)
        limits = Limits(
            axes=_AXES,
            heads=net["num_attention_heads"],
            mlp_width=net.get("ffn_dim", 4 * width),
            blocks=net["num_layers"] + net.get("num_single_layers", 0),
            rows=rows,
            columns=columns,
            batch=workload["batch_size"],
            without_cfg=without_cfg(config),
            whole_latent=needs_whole_latent(model["scheduler"]),
        )
        dtype = config["dtype"]
        return Work(
            limits,
            tolerances={"output": MANY_PASSES[dtype], "first_step": ONE_PASS[dtype]},
            steps=workload["steps"],
            always_exact=("first_step",),
            model=model["name"],
            weights=model["checkpoint"] or "random",
        )

    @classmethod
    def modules(cls, config: Config) -> list[str]:
        adapter = config["model"]["adapter"].rpartition(".")[0]
        return super().modules(config) + ([adapter] if adapter.startswith("workloads.") else [])

    @classmethod
    def fetch(cls, config: Config) -> None:
        if config["model"]["checkpoint"]:
            checkpoint.fetch(config["model"]["checkpoint"], config["model"]["revision"])


def _adopt_checkpoint(model: Config) -> None:
    found = checkpoint.read(model["checkpoint"])
    pipeline = found.configs["pipeline"].get("_class_name")
    if pipeline not in model["pipelines"]:
        raise BadInput(
            f"model.checkpoint={model['checkpoint']} is a {pipeline}, "
            f"but model={model['name']} loads a {' or a '.join(model['pipelines'])}"
        )
    model |= {part: found.configs[part] for part in ("transformer", "scheduler", "vae")}
    model |= {"checkpoint": found.name, "revision": found.revision, "pipelines": [pipeline]}


def vae_scale(model: Config) -> int:
    """Pixels to a latent cell, each way."""
    return int(2 ** (len(model["vae"]["block_out_channels"]) - 1))


def token_grid(config: Config) -> tuple[int, int]:
    """Rows and columns of image tokens."""
    model, workload = config["model"], config["workload"]
    side = vae_scale(model) * model["transformer"]["patch_size"]
    for key in ("height", "width"):
        if (pixels := workload[key]) % side:
            near = sorted({max(math.floor(pixels / side), 1) * side, math.ceil(pixels / side) * side})
            raise BadInput(
                f"workload.{key}={pixels} is not a multiple of {side}, the side of a token in "
                f"{model['name']}; try {' or '.join(map(str, near))}"
            )
    return workload["height"] // side, workload["width"] // side


def without_cfg(config: Config) -> str | None:
    """Why a step makes one prediction only, if it does."""
    if not config["model"]["cfg"]:
        return f"{config['model']['name']} has no classifier-free guidance"
    guidance = config["workload"]["guidance"]
    return (
        f"workload.guidance={guidance:g} turns guidance off (it needs more than 1)" if guidance <= 1 else None
    )


def needs_whole_latent(scheduler: Config) -> str | None:
    """Why stepping parts of the latent apart would change the result, if it would."""
    name = scheduler["_class_name"]
    if (
        any(mark in name for mark in _NOISY_SCHEDULERS)
        or str(scheduler.get("algorithm_type")).startswith("sde")
        or scheduler.get("stochastic_sampling")
    ):
        return f"{name} draws noise for the whole latent at each step"
    return f"{name} thresholds the whole latent" if scheduler.get("thresholding") else None
