"""This module declares and validates the config keys of the text generation workload."""

from typing import Annotated, ClassVar

from parallel.layout import Axis
from parallel.rules import Limits
from results.store.traits import Rate
from workloads.config import INCIDENTAL, NULL, PointConfig
from workloads.generate import checkpoint
from workloads.spec import (
    ONE_PASS,
    BadInput,
    Task,
    WorkloadSpec,
    compile_on_gpu,
    fill,
    require_at_least,
)


class GenerateSpec(WorkloadSpec):
    name: str = "generate"
    target: str = "workloads.generate.workload.Generate"
    checkpoint: str = "openai-community/gpt2"
    """The hub id or the folder of a GPT-2 in safetensors. The launcher downloads it."""
    revision: Annotated[str | None, INCIDENTAL] = None
    """The hub revision to load. Null means the latest. The plan stores the commit that it resolved to."""
    prompt: str = "The quickest way to find out is"
    """The text to continue."""
    max_tokens: int = 100
    """How many tokens to generate. A point is skipped if they and the prompt exceed the model's context."""
    temperature: float = 0.8
    """The sampling temperature, which is applied first. 0 always takes the likeliest token."""
    top_k: int = 50
    """How many of the likeliest tokens to sample from. 0 keeps every token."""
    top_p: float = 0.9
    """The probability mass to sample from, after `top_k`. 1 keeps every token."""
    batch_size: int = 1
    """How many texts to generate from the prompt. Data parallelism needs at least one for each replica."""

    SIZES: ClassVar = {"batch_size": "max_batch"}
    RATE = Rate("tokens_per_s", "tokens/s", "Tokens per second")
    COLUMNS_SHOWN = 0

    @classmethod
    def describe(cls, config: "PointConfig[GenerateSpec]") -> Task:
        workload = config.workload
        require_at_least(config, 1, "workload.max_tokens", "workload.batch_size")
        require_at_least(config, 0, "workload.temperature", "workload.top_k")
        if not 0 < workload.top_p <= 1:
            raise BadInput(f"workload.top_p={workload.top_p} is out of range: it must be in (0, 1]")
        fill(config, **cls.DEFAULTS | {"compile": None})
        compile_on_gpu(config)
        config.model = NULL

        source = checkpoint.resolve(workload.checkpoint, workload.revision)
        workload.checkpoint, workload.revision = source
        net = checkpoint.read_config(checkpoint.folder(*source))
        prompt = len(checkpoint.prompt_ids(checkpoint.folder(*source), workload.prompt))
        too_long = (
            f"the prompt's {prompt} tokens and workload.max_tokens={workload.max_tokens} "
            f"exceed the model's context of {net['n_positions']}"
        )
        return Task(
            Limits(
                axes=(Axis.TENSOR, Axis.DATA),
                heads=net["n_head"],
                mlp_width=net["n_inner"],
                batch=workload.batch_size,
            ),
            # Only logits are compared: rounding can change a sampled token, and then all later ones.
            {"logits": ONE_PASS[config.dtype]},
            model="gpt2",
            weights=workload.checkpoint,
            skipped=too_long if prompt + workload.max_tokens > net["n_positions"] else None,
        )

    @classmethod
    def fetch(cls, config: "PointConfig[GenerateSpec]") -> None:
        checkpoint.fetch(config.workload.checkpoint, config.workload.revision)
