"""This module defines `Adapter`, the interface through which a sweep and `parallelize` run a model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from parallel import fetching, tensor
from parallel.uncompiled import Uncompiled
from workloads.diffusion import catalog, tiles
from workloads.diffusion.geometry import patch_side, token_grid, vae_scale
from workloads.diffusion.keys import DiffusionConfig, DiffusionKeys
from workloads.spec import BadInput

Tensors = dict[str, Tensor]
Arguments = dict[str, Any]  # of one call of the transformer's `forward`, by name
NewAttention = Callable[..., Uncompiled]  # `parallel.attention.Attention.layer`


class Adapter(ABC):
    """An Adapter runs a diffusers transformer as `embed`, `block` and `head`, on any subset of its tokens.

    Hidden states are [batch, token, width]. If a model's text joins the image's attention, the blocks carry
    it as `text`. For other models, `text` is None. docs/extending.md explains each method.
    """

    block_lists: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    # How tensor parallel splits each layer, and which layers are fused. The keys are paths within a block.
    tensor_plan: ClassVar[tensor.Plan]
    fused: ClassVar[dict[str, tuple[str, ...]]] = {}
    # The next two allow optimisations. They are not inherited, because a subclass may make them untrue.
    # The linear layers of a block whose whole input is the SiLU of what `modulate` calls "time".
    modulations: ClassVar[tuple[str, ...]] = ()
    # Whether `torch.vmap` may run `modulate` for all steps at once.
    modulates_at_once: ClassVar[bool] = False
    shifted_latent: ClassVar[bool] = True  # whether the pipeline adds the VAE's `shift_factor`

    # The rest tell `parallelize` how diffusers' pipelines call the transformer's `forward`.
    step_arguments: ClassVar[tuple[str, str]] = ("hidden_states", "timestep")
    # Maps the arguments that carry the prompt to the names that `condition` reads.
    prompt_arguments: ClassVar[dict[str, str]] = {"encoder_hidden_states": "words"}
    other_arguments: ClassVar[tuple[str, ...]] = ()  # those that `read_prompt` or `read_positions` reads
    lora_scale_argument: ClassVar[str] = ""  # the argument whose "scale" key scales the LoRAs
    takes_tokens: ClassVar[bool] = False  # whether the pipeline has cut the latent into tokens already
    timestep_by_token: ClassVar[bool] = False  # whether `modulate` takes one for each token too
    # The names of diffusers' attention processors that compute what those of `attach` do.
    replaces_processors: ClassVar[tuple[str, ...]] = (
        "AttnProcessor",
        "AttnProcessor2_0",
        "FusedAttnProcessor2_0",
    )

    given_shape: torch.Size | None = None  # the latent's shape, if a pipeline's call decides it

    def __init__(self, net: Any, config: DiffusionConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._configure(DiffusionKeys.typed(config))  # a subclass may pass a plain dict
        self._hold(net, device, dtype)

    @classmethod
    def without_net(cls, config: DiffusionConfig) -> Self:
        """Return an adapter that can only `schedule` and `step`. The planner tries a scheduler with it."""
        adapter = cls.__new__(cls)
        adapter._configure(config)
        return adapter

    @classmethod
    def for_latent(cls, net: Any, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Self:
        """Return an adapter for a pipeline's latents of one shape. It has no `config`."""
        adapter = cls.__new__(cls)
        adapter._hold(net, device, dtype)
        adapter.given_shape = shape
        fixed = catalog.facts_of_transformer(type(net).__name__).fixed_sizes
        patch = fixed.get("patch_size") or net.config.patch_size
        side = int(patch[-1] if isinstance(patch, Sequence) else patch)
        adapter.side = side
        if cls.takes_tokens:
            adapter.rows, adapter.columns = shape[1], 1
            return adapter
        height, width = shape[-2:]
        if height % side or width % side:
            raise BadInput(f"a latent of {height} × {width} is not made of whole patches of {side}")
        adapter.rows, adapter.columns = shape[2:-1].numel() // side, width // side
        return adapter

    @cached_property
    def config(self) -> DiffusionConfig:
        """Return the point's config. A sweep sets the attribute, so this runs only under `parallelize`."""
        raise BadInput(
            f"{type(self).__name__} reads self.config, which only a sweep has; read self.net.config"
        )

    @property
    def float32_vae(self) -> bool:
        """Return whether the VAE runs in float32, whatever the transformer's dtype."""
        return catalog.facts_of(self.config.model).float32_vae

    def _configure(self, config: DiffusionConfig) -> None:
        self.config = config
        self.rows, self.columns = token_grid(config)
        self.side = patch_side(config.model)

    def _hold(self, net: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.net, self.device, self.dtype = net, device, dtype
        heads, self.head_size = self.heads_of(net)
        self.width = heads * self.head_size
        self.blocks = self.blocks_of(net)  # `block` calls these, and they may be compiled
        self.modules = list(self.blocks)  # the same blocks, never compiled

    @classmethod
    def heads_of(cls, net: Any) -> tuple[int, int]:
        """Return the number of attention heads, and their size."""
        return net.config.num_attention_heads, net.config.attention_head_dim

    @classmethod
    def tensor_plan_of(cls, block: Any) -> tensor.Plan:
        """Return one block's tensor plan. Override it if blocks differ, or if the plan depends on sizes."""
        return cls.tensor_plan

    @property
    def token_sides(self) -> tuple[int, ...]:
        """Return the sides of the grid of tokens, by which sparse attention finds a token's neighbours."""
        return self.rows, self.columns

    @property
    def channels(self) -> int:
        """Return how many predicted channels `head` keeps. Those beyond the latent's hold a variance."""
        if self.given_shape is not None:  # the pipeline itself drops a variance
            return int(self.net.config.get("out_channels") or self.net.config.in_channels)
        return int(self.net.config.in_channels)

    @classmethod
    def blocks_of(cls, net: Any) -> list[Any]:
        """Return the blocks that this rank holds."""
        return [block for name in cls.block_lists for block in getattr(net, name) if block is not None]

    def each_block(self, indices: Sequence[int] | None = None) -> Iterator[tuple[int, Any]]:
        """Yield each block with its index.

        Under FSDP or `offload`, a block has its weights only until the next is taken.
        """
        indices = range(len(self.modules)) if indices is None else indices
        return zip(indices, fetching.in_turn([self.modules[index] for index in indices]), strict=True)

    @classmethod  # noqa: B027
    def rearrange(cls, net: Any) -> None:
        """Change the model's modules as the adapter needs.

        It is called on the empty model, before the blocks of other PipeFusion stages are dropped.
        """

    def cast(self, x: Tensor) -> Tensor:
        return x.to(self.device, self.dtype if x.is_floating_point() else x.dtype)

    # These methods run outside the timed runs.

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        """Encode the prompt with a pipeline's text encoders. Each tensor is [unconditional, conditional]."""
        raise NotImplementedError(f"{cls.__name__} takes no text, so its config must not set text_tokens")

    @classmethod
    @abstractmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        """Return seeded tensors in place of those of `encode`, for a model that has no text encoder."""

    @abstractmethod
    def attach(self, block: nn.Module, new_attention: NewAttention) -> None:
        """Give `block` attention processors that hand q, k and v to the layout's attention."""

    @abstractmethod
    def positions(self, image_ids: Tensor, text: range) -> Any:
        """Return what `embed` and `block` need to know about where these tokens lie in the whole grid."""

    def joint_text_tokens(self, prompt: Tensors) -> int:
        """Return how many text tokens join the image's attention."""
        return 0

    def text_mask(self, prompt: Tensors) -> Tensor | None:
        """Return a [branch, token] mask of the joint text's tokens that are attended to, or None for all."""
        return None

    def by_sample(self, positions: Any, mask: Tensor) -> Any:
        """Adjust `positions` for a model in which they depend on each sample's `text_mask` (on the CPU)."""
        return positions

    def constants(self) -> Tensors:
        """Return inputs that follow from the config, with a batch of one. `condition` gets them too."""
        return {}

    def noise(self, generator: torch.Generator, batch_size: int) -> Tensor:
        """Draw the first latent on the CPU, in the same way as diffusers' pipeline."""
        channels = self.net.config.in_channels // self.config.model.packing**2
        shape = batch_size, channels, self.rows * self.side, self.columns * self.side
        return torch.randn(shape, generator=generator, dtype=self.dtype)

    def schedule(self) -> dict[str, Any]:
        """Return the arguments of the scheduler's `set_timesteps`."""
        return {"num_inference_steps": self.config.workload.steps}

    @abstractmethod
    def flops(self, prompt: Tensors) -> int:
        """Count the floating-point operations of the blocks' matrix products, for one sample and pass."""

    def decode(self, vae: Any, latent: Tensor, tile: int) -> Tensor:
        """Decode a latent to pixels from -1 to 1. A picture over `tile` pixels is decoded in tiles."""
        cells = tile // vae_scale(self.config.model)
        if latent.ndim == 5:
            tiles.enable_tiling(vae, tile)
        # A tiny VAE would blend tiles even in a picture that fits one, and an asymmetric VAE has none.
        elif hasattr(vae, "tile_latent_min_size"):
            vae.use_tiling = max(latent.shape[-2:]) > cells
            vae.tile_sample_min_size, vae.tile_latent_min_size = tile, cells
        return vae.decode(self.unscale(vae, latent)).sample

    def unscale(self, vae: Any, latent: Tensor) -> Tensor:
        """Undo the scaling that was applied to the VAE's latent for the transformer."""
        shift = vae.config.get("shift_factor") if self.shifted_latent else None
        return latent / vae.config.scaling_factor + (shift or 0)

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        """Predict one sample with the untouched `net`, called as its pipeline calls it.

        `verify` uses this.
        """
        return net(hidden_states=latent, timestep=timestep, encoder_hidden_states=prompt["words"]).sample

    # Under `parallelize`, these read a pipeline's call in place of `encode`, `constants` and `noise`.

    @classmethod
    def fits(cls, net: Any) -> bool:
        """Return whether the adapter supports this variant of the model."""
        unsupported = catalog.facts_of_transformer(type(net).__name__).unsupported_arguments
        return not any(net.config.get(argument) for argument in unsupported)

    @classmethod
    def read_step(cls, given: Arguments) -> tuple[Tensor, Tensor]:
        """Return the latent and the timestep, as the pipeline gives them."""
        latent, timestep = cls.step_arguments
        return given[latent], given[timestep]

    def scheduler_timestep(self, timestep: Tensor) -> Tensor:
        """Convert the timestep that the pipeline gives into the scheduler's, which `modulate` takes."""
        return timestep

    def read_prompt(self, given: Arguments) -> Tensors:
        """Return the whole batch's inputs to `condition`."""
        return {
            ours: given[name] for name, ours in self.prompt_arguments.items() if given.get(name) is not None
        }

    def read_positions(self, image_ids: Tensor, text: range, given: Arguments) -> Any:
        """Return the positions in place of `positions`, if the pipeline decides them, and otherwise None."""
        return None

    def read_token_sides(self, given: Arguments) -> tuple[int, ...]:
        """Return `token_sides` for this call. Override it if the pipeline passes tokens and not a grid."""
        return self.token_sides

    @classmethod
    def returned(cls, prediction: Tensor) -> Any:
        """Put the prediction in the form in which `forward` returns it."""
        return prediction

    # These methods run inside the timed runs.

    def to_tokens(self, latent: Tensor) -> Tensor:
        """Cut a latent into tokens of [batch, token, channel × row × column], as a patch convolution does."""
        patches = latent.unflatten(2, (self.rows, -1)).unflatten(4, (self.columns, -1))
        return patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    def to_latent(self, tokens: Tensor) -> Tensor:
        """Put tokens back together into a latent. This is the inverse of `to_tokens`."""
        patches = tokens.reshape(len(tokens), self.rows, self.columns, -1, self.side, self.side)
        return patches.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)

    @abstractmethod
    def condition(self, prompt: Tensors) -> Tensors:
        """Project the prompt for the blocks, once for each generation. Put joint text under "text"."""

    @abstractmethod
    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        """Embed the timestep, once for each step. The result is added to the context, and may replace "text".

        `timestep` is [batch], or [batch, token] if the pipeline has a timestep for each token.
        """

    @abstractmethod
    def embed(self, tokens: Tensor, positions: Any) -> Tensor:
        """Return the first block's hidden states for these tokens of the latent."""

    @abstractmethod
    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Any, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        """Call `self.blocks[index]`, which may have been compiled."""

    @abstractmethod
    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        """Return the prediction, in the same layout as `to_tokens` gives the latent."""

    def guide(self, unconditional: Tensor, conditional: Tensor, scale: float) -> Tensor:
        """Combine the predictions of the two guidance branches. It may be given only some of the tokens."""
        return unconditional + scale * (conditional - unconditional)

    def step(
        self, scheduler: Any, prediction: Tensor, timestep: Tensor, latent: Tensor, **extra: Any
    ) -> Tensor:
        """Take one step of the scheduler, and return the next latent."""
        return scheduler.step(prediction, timestep, latent, **extra, return_dict=False)[0]


def why_not_deploy(adapter: Any, net: Any) -> Iterator[str]:
    """Yield the reasons why `parallelize` cannot run this transformer through a user's adapter class."""
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        yield f"adapter={adapter!r} must be a subclass of shardsweep.Adapter"
    name = adapter.__name__
    if inspect.isabstract(adapter):
        yield f"the adapter {name} lacks the methods {', '.join(sorted(adapter.__abstractmethods__))}"
    if adapter.__init__ is not Adapter.__init__:
        yield f"{name}.__init__ needs a sweep's config, so it would not run; use a cached_property instead"
    taken = inspect.signature(net.forward).parameters
    has_arguments = all(
        argument in taken for argument in (*adapter.step_arguments, *adapter.prompt_arguments)
    )
    has_blocks = all(hasattr(net, blocks) for blocks in adapter.block_lists)
    if not (has_blocks and has_arguments and adapter.fits(net)):
        yield f"the adapter {name} does not fit this {type(net).__name__}"
    # A subclass that overrides only `positions` would lose to an inherited `read_positions`.
    nearest = next(kind for kind in adapter.__mro__ if vars(kind).keys() & {"positions", "read_positions"})
    if "read_positions" not in vars(nearest) and adapter.read_positions is not Adapter.read_positions:
        yield f"{name}.positions would be dropped for the pipeline's positions; override read_positions too"
