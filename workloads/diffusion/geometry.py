"""This module reads a model's sizes from its configs, and works out a point's grid of tokens.

A user's model may name a subclass of `Geometry` as `model.geometry`. The launcher imports it, so it must not
import torch.
"""

from typing import Any

from workloads.config import ModelSpec
from workloads.diffusion import catalog
from workloads.diffusion.keys import DiffusionConfig
from workloads.spec import BadInput, locate


class Geometry:
    """A Geometry reads a model's sizes from the arguments that diffusers' usual names or its facts name."""

    def __init__(self, model: ModelSpec) -> None:
        self.model, self.vae, self.facts = model, model.vae, catalog.facts_of(model)
        self.net: dict[str, Any] = model.transformer | self.facts.fixed_sizes
        self.names = self.facts.size_arguments

    @property
    def counts(self) -> tuple[str, ...]:
        """Return the names of the transformer's arguments that must be whole numbers above zero."""
        names = self.names
        required = names.layers, names.heads, names.width or "attention_head_dim", "patch_size"
        return (*required, names.positions) if names.positions else required

    @property
    def heads(self) -> int:
        return int(self.net[self.names.heads])

    @property
    def width(self) -> int:
        if self.names.width:
            return int(self.net[self.names.width])
        return self.heads * int(self.net["attention_head_dim"])

    @property
    def mlp_width(self) -> int:
        return int(self.net.get("ffn_dim", self.net.get("mlp_ratio", 4) * self.width))

    @property
    def blocks(self) -> int:
        """Return the number of blocks, which PipeFusion divides among its stages."""
        return int(self.net[self.names.layers] + self.net.get(self.names.more_layers, 0))

    @property
    def joint_text(self) -> bool:
        """Return whether the text's tokens join the image's attention."""
        return "joint_attention_dim" in self.net if self.facts.joint_text is None else self.facts.joint_text

    @property
    def text_encoder_parameters(self) -> float:
        return self.facts.text_encoder_parameters

    @property
    def patch_side(self) -> int:
        """Return the side of a token, in latent cells."""
        size = self.net["patch_size"]
        return int(self.model.packing * (size if isinstance(size, int) else size[-1]))

    @property
    def most_positions(self) -> int | None:
        """Return the most tokens along a side, if the model looks its positions up in a table."""
        if self.names.positions:
            return int(min(self.net[self.names.positions][-2:]))
        return self.net.get("pos_embed_max_size") or self.net.get("rope_max_seq_len")

    @property
    def vae_scale(self) -> int:
        """Return the side of a latent cell, in pixels."""
        if "temperal_downsample" in self.vae:  # one entry for each halving; true if it halves time too
            return int(2 ** len(self.vae["temperal_downsample"]) * (self.vae.get("patch_size") or 1))
        if "temporal_compression_ratio" in self.vae:
            return int(self.vae["spatial_compression_ratio"])
        return int(2 ** (len(self.vae["block_out_channels"]) - 1))

    @property
    def frame_group(self) -> int | None:
        """Return how many frames make each latent frame but the first, or None if there is no video."""
        if self.facts.single_frames:
            return None
        halvings = self.vae.get("temperal_downsample")
        if halvings is not None:
            return int(2 ** sum(halvings))
        return self.vae.get("temporal_compression_ratio")

    def check(self) -> None:
        """Raise `BadInput` if the sizes cannot be read from the model's configs."""
        tables = ("pos_embed_max_size", "rope_max_seq_len", "num_embeds_ada_norm")
        optional = [key for key in ("sample_size", "ffn_dim", self.names.more_layers) if key in self.net]
        for key in (*self.counts, *optional, *filter(self.net.get, tables)):
            minimum = 0 if key == self.names.more_layers else 1
            listed = key in ("patch_size", self.names.positions)
            _require_count(f"transformer.{key}", self.net.get(key), minimum, listed)
        frames = self.net.get("patch_size_t")
        if frames not in (None, 1):
            raise BadInput(f"model.transformer.patch_size_t={frames} must be 1: a token lies in one frame")
        ratio = self.net.get("mlp_ratio", 1)
        if type(ratio) not in (int, float) or ratio <= 0:
            raise BadInput(f"model.transformer.mlp_ratio={ratio} must be a number above 0")
        for key in filter(self.net.get, self.facts.unsupported_arguments):
            raise BadInput(f"model={self.model.name} runs no transformer with {key}={self.net[key]}")
        for key in ("block_out_channels", "temperal_downsample"):
            value = self.vae.get(key, [])
            if not isinstance(value, list):
                raise BadInput(f"model.vae.{key}={value} must be a list")
        if "temporal_compression_ratio" in self.vae:
            for key in ("spatial_compression_ratio", "temporal_compression_ratio"):
                _require_count(f"vae.{key}", self.vae.get(key), 1)


def geometry_of(model: ModelSpec) -> Geometry:
    if model.geometry is None:
        return Geometry(model)
    try:
        kind = locate(model.geometry)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"model.geometry={model.geometry} cannot be imported: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Geometry)):
        raise BadInput(f"model.geometry={model.geometry} is no subclass of {__name__}.Geometry")
    return kind(model)


def _require_count(key: str, value: Any, minimum: int, may_be_list: bool = False) -> None:
    sizes = value if may_be_list and isinstance(value, list) and value else [value]
    if any(type(size) is not int or size < minimum for size in sizes):
        raise BadInput(f"model.{key}={value} must be a whole number, {minimum} or more")


def vae_scale(model: ModelSpec) -> int:
    return geometry_of(model).vae_scale


def patch_side(model: ModelSpec) -> int:
    return geometry_of(model).patch_side


def latent_frames(config: DiffusionConfig) -> int:
    """Return the number of frames in the latent. Raise `BadInput` if the model cannot make these frames."""
    frames = config.workload.frames
    if frames is None:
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
    """Return the rows and columns of image tokens. A video's frames are stacked as further rows."""
    model, workload = config.model, config.workload
    side = vae_scale(model) * patch_side(model)
    for key in ("height", "width"):
        pixels = workload[key]
        extra = pixels % side
        if extra:
            near = sorted({max(pixels - extra, side), pixels - extra + side})
            raise BadInput(
                f"workload.{key}={pixels} is not a multiple of {side}, the side of a token in "
                f"{model.name}; try {' or '.join(map(str, near))}"
            )
        _require_positions(config, key, side)
    return latent_frames(config) * workload.height // side, workload.width // side


def _require_positions(config: DiffusionConfig, key: str, per_token: int, offset: int = 0) -> None:
    model, value = config.model, config.workload[key]
    table = geometry_of(model).most_positions
    if not table:
        return
    most = table * per_token + offset
    if value > most:
        raise BadInput(f"workload.{key}={value} is too large: {model.name} has positions for {most}")
