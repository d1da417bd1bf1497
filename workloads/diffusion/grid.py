"""From pixels and frames to a grid of tokens. No torch."""

from workloads.config import ModelSpec
from workloads.diffusion.keys import DiffusionConfig
from workloads.spec import BadInput


def vae_scale(model: ModelSpec) -> int:
    """Pixels to a latent cell, each way."""
    vae = model.vae
    if "temperal_downsample" in vae:  # a video VAE: one entry a halving, true where it halves time too
        return int(2 ** len(vae["temperal_downsample"]))
    return int(2 ** (len(vae["block_out_channels"]) - 1))


def patch_side(model: ModelSpec) -> int:
    """Latent cells to a token, each way."""
    size = model.transformer["patch_size"]
    return int(model.packing * (size if isinstance(size, int) else size[-1]))


def latent_frames(config: DiffusionConfig) -> int:
    """A video's VAE keeps the first frame alone, and the rest in groups."""
    if (frames := config.workload.frames) is None:
        return 1
    group = int(2 ** sum(config.model.vae["temperal_downsample"]))
    groups, extra = divmod(int(frames) - 1, group)
    if extra:
        raise BadInput(
            f"workload.frames={frames} is not 1 more than a multiple of {group}; "
            f"try {frames - extra} or {frames - extra + group}"
        )
    _require_positions(config, "frames", group, 1 - group)
    return groups + 1


def token_grid(config: DiffusionConfig) -> tuple[int, int]:
    """Rows and columns of image tokens. A video's frames lie one below the other."""
    model, workload = config.model, config.workload
    side = vae_scale(model) * patch_side(model)
    for key in ("height", "width"):
        if extra := (pixels := workload[key]) % side:
            near = sorted({max(pixels - extra, side), pixels - extra + side})
            raise BadInput(
                f"workload.{key}={pixels} is not a multiple of {side}, the side of a token in "
                f"{model.name}; try {' or '.join(map(str, near))}"
            )
        _require_positions(config, key, side)
    return latent_frames(config) * workload.height // side, workload.width // side


def _require_positions(config: DiffusionConfig, key: str, per_token: int, offset: int = 0) -> None:
    """Refuse a size beyond the model's table of positions. Some models look positions up in a table."""
    model, value = config.model, config.workload[key]
    table = model.transformer.get("pos_embed_max_size") or model.transformer.get("rope_max_seq_len")
    if table and value > (most := table * per_token + offset):
        raise BadInput(f"workload.{key}={value} is too large: {model.name} has positions for {most}")
