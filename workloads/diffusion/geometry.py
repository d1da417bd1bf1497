"""The sizes that planning reads from a model's configs. A model names its class as `model.geometry`.

No torch: a user's subclass is imported by the launcher too.
"""

from typing import Any, ClassVar

from workloads.config import ModelSpec
from workloads.spec import BadInput, locate


class Geometry:
    """For a transformer and a VAE whose arguments have diffusers' usual names."""

    # The transformer's arguments that are read as counts: always, and if it has them.
    counts: ClassVar[tuple[str, ...]] = (
        "num_layers",
        "num_attention_heads",
        "attention_head_dim",
        "patch_size",
    )
    optional_counts: ClassVar[tuple[str, ...]] = ("sample_size", "ffn_dim")
    may_be_zero: ClassVar[tuple[str, ...]] = ("num_single_layers",)
    unsupported: ClassVar[tuple[str, ...]] = ()  # arguments that the adapter needs unset
    text_encoder_parameters: float = 5.7e9  # at most; this is UMT5-XXL

    def __init__(self, model: ModelSpec) -> None:
        self.model, self.net, self.vae = model, model.transformer, model.vae

    @property
    def heads(self) -> int:
        return int(self.net["num_attention_heads"])

    @property
    def width(self) -> int:
        return self.heads * int(self.net["attention_head_dim"])

    @property
    def mlp_width(self) -> int:
        return int(self.net.get("ffn_dim", self.net.get("mlp_ratio", 4) * self.width))

    @property
    def blocks(self) -> int:
        """How many PipeFusion deals out to its stages."""
        return int(self.net["num_layers"] + self.net.get("num_single_layers", 0))

    @property
    def joint_text(self) -> bool:
        """Whether the text's tokens join the image's attention."""
        return "joint_attention_dim" in self.net

    @property
    def patch_side(self) -> int:
        """Latent cells to a token, each way."""
        size = self.net["patch_size"]
        return int(self.model.packing * (size if isinstance(size, int) else size[-1]))

    @property
    def most_positions(self) -> int | None:
        """The most tokens each way, for a model that looks positions up in a table."""
        return self.net.get("pos_embed_max_size") or self.net.get("rope_max_seq_len")

    @property
    def vae_scale(self) -> int:
        """Pixels to a latent cell, each way."""
        if "temperal_downsample" in self.vae:  # one entry a halving, true where it halves time too
            return int(2 ** len(self.vae["temperal_downsample"]) * (self.vae.get("patch_size") or 1))
        return int(2 ** (len(self.vae["block_out_channels"]) - 1))

    @property
    def frame_group(self) -> int | None:
        """Frames to a latent frame, after the first, which is alone. None if the model makes no video."""
        halvings = self.vae.get("temperal_downsample")
        return None if halvings is None else int(2 ** sum(halvings))

    def check(self) -> None:
        """Refuse configs from which the sizes cannot be read."""
        tables = ("pos_embed_max_size", "rope_max_seq_len", "num_embeds_ada_norm")
        present = [key for key in (*self.optional_counts, *self.may_be_zero) if key in self.net]
        for key in (*self.counts, *present, *filter(self.net.get, tables)):
            _require_count(f"transformer.{key}", self.net.get(key), int(key not in self.may_be_zero))
        if type(ratio := self.net.get("mlp_ratio", 1)) not in (int, float) or ratio <= 0:
            raise BadInput(f"model.transformer.mlp_ratio={ratio} must be a number above 0")
        for key in filter(self.net.get, self.unsupported):
            raise BadInput(f"model={self.model.name} runs no transformer with {key}={self.net[key]}")
        for key in ("block_out_channels", "temperal_downsample"):
            if not isinstance(value := self.vae.get(key, []), list):
                raise BadInput(f"model.vae.{key}={value} must be a list")


class Flux2(Geometry):
    def __init__(self, model: ModelSpec) -> None:
        super().__init__(model)
        self.text_encoder_parameters = 24e9 if "Flux2Pipeline" in model.pipelines else 8.2e9  # or klein's


class QwenImage(Geometry):
    """Its VAE is one for videos, and is given single frames."""

    unsupported = ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope")
    text_encoder_parameters = 8.3e9
    frame_group = None


class HunyuanVideo(Geometry):
    unsupported = ("image_condition_type",)
    text_encoder_parameters = 7.6e9
    joint_text = True

    @property
    def vae_scale(self) -> int:
        return int(self.vae["spatial_compression_ratio"])

    @property
    def frame_group(self) -> int:
        return int(self.vae["temporal_compression_ratio"])

    def check(self) -> None:
        super().check()
        for key in ("spatial_compression_ratio", "temporal_compression_ratio"):
            _require_count(f"vae.{key}", self.vae.get(key), 1)
        if (frames := self.net.get("patch_size_t", 1)) != 1:
            raise BadInput(f"model.transformer.patch_size_t={frames} must be 1: a token lies in one frame")


class ZImage(Geometry):
    counts = ("dim", "n_heads", "n_layers", "n_refiner_layers", "axes_lens")
    may_be_zero = ("n_refiner_layers",)
    joint_text = True
    patch_side = 2  # its pipeline takes no other

    @property
    def heads(self) -> int:
        return int(self.net["n_heads"])

    @property
    def width(self) -> int:
        return int(self.net["dim"])

    @property
    def mlp_width(self) -> int:
        return int(self.width / 3 * 8)

    @property
    def blocks(self) -> int:
        return int(self.net["n_layers"] + self.net["n_refiner_layers"])

    @property
    def most_positions(self) -> int:
        return int(min(self.net["axes_lens"][-2:]))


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


def _require_count(key: str, value: Any, minimum: int) -> None:
    listed = key.endswith(("patch_size", "axes_lens")) and isinstance(value, list) and value
    if any(type(size) is not int or size < minimum for size in (value if listed else [value])):
        raise BadInput(f"model.{key}={value} must be a whole number, {minimum} or more")
