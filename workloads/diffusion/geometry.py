"""The sizes that planning reads from a model's configs, with the help of its `facts`.

A user's model may name a subclass as `model.geometry`. The launcher imports it, so it needs no torch.
"""

from typing import Any

from workloads.config import ModelSpec
from workloads.diffusion import catalog
from workloads.diffusion.keys import DiffusionConfig
from workloads.spec import BadInput, locate


class Geometry:
    """Reads the arguments that have diffusers' usual names, or the names that the model's facts give."""

    def __init__(self, model: ModelSpec) -> None:
        self.model, self.vae, self.facts = model, model.vae, catalog.facts_of(model)
        self.net: dict[str, Any] = model.transformer | self.facts.fixed_sizes
        self.names = self.facts.size_arguments

    @property
    def counts(self) -> tuple[str, ...]:
        """The transformer's arguments that must be whole numbers above zero."""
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
        """How many PipeFusion deals out to its stages."""
        return int(self.net[self.names.layers] + self.net.get(self.names.more_layers, 0))

    @property
    def joint_text(self) -> bool:
        """Whether the text's tokens join the image's attention."""
        return "joint_attention_dim" in self.net if self.facts.joint_text is None else self.facts.joint_text

    @property
    def text_encoder_parameters(self) -> float:
        return self.facts.text_encoder_parameters

    @property
    def patch_side(self) -> int:
        """Latent cells to a token, each way."""
        size = self.net["patch_size"]
        return int(self.model.packing * (size if isinstance(size, int) else size[-1]))

    @property
    def most_positions(self) -> int | None:
        """The most tokens each way, for a model that looks positions up in a table."""
        if self.names.positions:
            return int(min(self.net[self.names.positions][-2:]))
        return self.net.get("pos_embed_max_size") or self.net.get("rope_max_seq_len")

    @property
    def vae_scale(self) -> int:
        """Pixels to a latent cell, each way."""
        if "temperal_downsample" in self.vae:  # one entry a halving, true where it halves time too
            return int(2 ** len(self.vae["temperal_downsample"]) * (self.vae.get("patch_size") or 1))
        if "temporal_compression_ratio" in self.vae:
            return int(self.vae["spatial_compression_ratio"])
        return int(2 ** (len(self.vae["block_out_channels"]) - 1))

    @property
    def frame_group(self) -> int | None:
        """Frames to a latent frame, after the first, which is alone. None if the model makes no video."""
        if self.facts.single_frames:
            return None
        if (halvings := self.vae.get("temperal_downsample")) is not None:
            return int(2 ** sum(halvings))
        return self.vae.get("temporal_compression_ratio")

    def check(self) -> None:
        """Refuse configs from which the sizes cannot be read."""
        tables = ("pos_embed_max_size", "rope_max_seq_len", "num_embeds_ada_norm")
        optional = [key for key in ("sample_size", "ffn_dim", self.names.more_layers) if key in self.net]
        for key in (*self.counts, *optional, *filter(self.net.get, tables)):
            minimum = 0 if key == self.names.more_layers else 1
            listed = key in ("patch_size", self.names.positions)
            _require_count(f"transformer.{key}", self.net.get(key), minimum, listed)
        if (frames := self.net.get("patch_size_t")) not in (None, 1):
            raise BadInput(f"model.transformer.patch_size_t={frames} must be 1: a token lies in one frame")
        if type(ratio := self.net.get("mlp_ratio", 1)) not in (int, float) or ratio <= 0:
            raise BadInput(f"model.transformer.mlp_ratio={ratio} must be a number above 0")
        for key in filter(self.net.get, self.facts.unsupported_arguments):
            raise BadInput(f"model={self.model.name} runs no transformer with {key}={self.net[key]}")
        for key in ("block_out_channels", "temperal_downsample"):
            if not isinstance(value := self.vae.get(key, []), list):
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
    listed = may_be_list and isinstance(value, list) and value
    if any(type(size) is not int or size < minimum for size in (value if listed else [value])):
        raise BadInput(f"model.{key}={value} must be a whole number, {minimum} or more")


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
