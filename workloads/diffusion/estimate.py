"""This module estimates a diffusion point's arithmetic and host memory from its config, without torch."""

from workloads.diffusion import experts
from workloads.diffusion.geometry import geometry_of, token_grid
from workloads.diffusion.keys import DiffusionConfig

_GIB = 2**30
_RANK_BYTES = {"cpu": 1 * _GIB, "gpu": 4 * _GIB}  # Python, torch and, with a GPU, CUDA's libraries and NCCL
_COMPILER_BYTES = 4 * _GIB
_SMALL_CARD_BYTES = 14 * _GIB  # what a 16 GB card has free


def flops(config: DiffusionConfig, branches: int) -> float:
    """Estimate the floating-point operations of one generation: attention, projections and MLP."""
    sizes, workload = geometry_of(config.model), config.workload
    rows, columns = token_grid(config)
    tokens = rows * columns + (workload.text_tokens if sizes.joint_text else 0)
    prediction = sizes.blocks * 4 * tokens * sizes.width * (2 * sizes.width + tokens + sizes.mlp_width)
    return float(prediction * branches * workload.steps * workload.batch_size)


def host_memory(config: DiffusionConfig) -> int:
    """Estimate the most host memory that one rank needs. With a GPU, weights pass through one at a time."""
    compiler = 0 if config.compile is False else _COMPILER_BYTES
    model, layout = config.model, config.layout
    sizes, item_bytes = geometry_of(model), 4 if config.dtype == "float32" else 2
    encodes = model.checkpoint and config.workload.prompt is not None
    encoder_bytes = sizes.text_encoder_parameters * item_bytes if encodes else 0
    encoder_share = int(encoder_bytes / config.n_gpus)  # rank 0 alone loads it
    if config.device != "cpu":
        # A text encoder that does not fit the card runs on the CPU.
        return _RANK_BYTES["gpu"] + max(compiler, encoder_share if encoder_bytes > _SMALL_CARD_BYTES else 0)
    shares = layout.tensor * layout.pipefusion * layout.weight_shards
    blocks = sizes.blocks * len(experts.transformers(model)) / shares + 2 * layout.shard_weights
    # This is an upper bound: it assumes that every block has two streams, each with its modulation.
    parameters = blocks * 2 * sizes.width * (10 * sizes.width + 2 * sizes.mlp_width)
    return _RANK_BYTES["cpu"] + compiler + max(int(parameters * item_bytes), encoder_share)
