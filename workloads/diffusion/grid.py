"""From pixels and frames to a grid of tokens. No torch."""

from workloads.config import ModelSpec
from workloads.diffusion.geometry import geometry_of
from workloads.diffusion.keys import DiffusionConfig
from workloads.spec import BadInput


def vae_scale(model: ModelSpec) -> int:
    return geometry_of(model).vae_scale


def patch_side(model: ModelSpec) -> int:
    return geometry_of(model).patch_side


def latent_frames(config: DiffusionConfig) -> int:
    if (frames := config.workload.frames) is None:
        return 1
    group = geometry_of(config.model).frame_group or 1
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
    model, value = config.model, config.workload[key]
    if (table := geometry_of(model).most_positions) and value > (most := table * per_token + offset):
        raise BadInput(f"workload.{key}={value} is too large: {model.name} has positions for {most}")
