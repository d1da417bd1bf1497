"""This module estimates a diffusion point's arithmetic and host memory from its config, without torch."""

from workloads.diffusion import experts
from workloads.diffusion.geometry import Geometry, geometry_of, token_grid
from workloads.diffusion.keys import DiffusionConfig
from workloads.offloading.keys import on_host

_GIB = 2**30
_CPU_RANK_BYTES = 1 * _GIB  # Python and torch
GPU_RANK_BYTES = 4 * _GIB  # also CUDA's libraries and NCCL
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
        encoder_on_host = config.offload or encoder_bytes > _SMALL_CARD_BYTES
        return GPU_RANK_BYTES + max(compiler, encoder_share if encoder_on_host else 0)
    blocks = _block_parameters(sizes)
    shares = layout.tensor * layout.pipefusion * layout.weight_shards
    parameters = sum(blocks) * len(experts.transformers(model)) / shares
    parameters += 2 * max(blocks) * layout.shard_weights
    return _CPU_RANK_BYTES + compiler + max(int(parameters * item_bytes), encoder_share)


def offloaded_bytes(config: DiffusionConfig) -> int:
    """Estimate the bytes of the blocks that `offload` keeps in host memory."""
    blocks, transformers = (
        _block_parameters(geometry_of(config.model)),
        len(experts.transformers(config.model)),
    )
    parameters = sum(blocks[index] for index in on_host(config.offload, len(blocks), transformers))
    item_bytes = 1 if config.quantize != "none" else 4 if config.dtype == "float32" else 2
    return parameters * transformers * item_bytes


def _block_parameters(sizes: Geometry) -> list[int]:
    """Estimate the parameters of each block. A model that shares its modulation has fewer."""
    square = sizes.width**2
    attention, mlp, modulation = 4 * square, 2 * sizes.width * sizes.mlp_width, 6 * square
    if not sizes.joint_text:
        conditioning = modulation if sizes.model.text_tokens is None else attention
        return [attention + mlp + conditioning] * sizes.blocks
    single = sizes.net.get(sizes.names.more_layers, 0)
    two_streams, one_stream = 2 * (attention + mlp + modulation), attention + mlp + modulation // 2
    return [two_streams] * (sizes.blocks - single) + [one_stream] * single
