"""Rough sizes of a diffusion point from its config alone, for warnings and memory requests. No torch."""

from workloads.diffusion.grid import token_grid
from workloads.diffusion.keys import DiffusionConfig
from workloads.spec import Config

_GIB = 2**30
_RANK_BYTES = {"cpu": 1 * _GIB, "gpu": 4 * _GIB}  # Python, torch and, with a GPU, CUDA's libraries and NCCL
_COMPILER_BYTES = 4 * _GIB
_TEXT_ENCODER_PARAMETERS = 5.7e9  # UMT5-XXL's, the largest that these pipelines have


def flops(config: DiffusionConfig, branches: int) -> float:
    """The arithmetic of one generation: each block's self-attention, its projections and its MLP."""
    net, workload = config.model.transformer, config.workload
    rows, columns = token_grid(config)
    tokens = rows * columns + (workload.text_tokens if "joint_attention_dim" in net else 0)
    width, mlp_width, blocks = sizes(net)
    prediction = blocks * 4 * tokens * width * (2 * width + tokens + mlp_width)
    return float(prediction * branches * workload.steps * workload.batch_size)


def host_memory(config: DiffusionConfig) -> int:
    """What one rank needs at most. With a GPU, weights pass through the host one tensor at a time."""
    compiler = 0 if config.compile is False else _COMPILER_BYTES
    if config.device != "cpu":
        return _RANK_BYTES["gpu"] + compiler
    model, layout = config.model, config.parallel
    width, mlp_width, blocks = sizes(model.transformer)
    # As if every block had two streams, each with its modulation.
    parameters = blocks * 2 * width * (10 * width + 2 * mlp_width) / (layout.tensor * layout.pipefusion)
    if model.checkpoint and config.workload.prompt is not None:
        parameters = max(parameters, _TEXT_ENCODER_PARAMETERS / config.n_gpus)  # rank 0 alone loads it
    return _RANK_BYTES["cpu"] + compiler + int(parameters * (4 if config.dtype == "float32" else 2))


def sizes(net: Config) -> tuple[int, int, int]:
    """A transformer's width, its MLP's width, and its number of blocks."""
    width = net["num_attention_heads"] * net["attention_head_dim"]
    return width, net.get("ffn_dim", 4 * width), net["num_layers"] + net.get("num_single_layers", 0)
