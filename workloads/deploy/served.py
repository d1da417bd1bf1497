"""An adapter whose sizes and prompt come from the arguments of diffusers' `forward`."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from workloads.deploy.calls import Arguments
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.spec import BadInput


class Served(Adapter):
    """An adapter for latents of one shape. It has no sweep's config, so only its timed methods work."""

    step_names: ClassVar[tuple[str, str]] = ("hidden_states", "timestep")
    timestep_by_token: ClassVar[bool] = False  # whether `modulate` takes one for each token too
    # From `forward`'s arguments to the names that `condition` reads.
    prompt_names: ClassVar[dict[str, str]]
    also_read: ClassVar[tuple[str, ...]] = ()
    lora_scale_in: ClassVar[str] = ""  # the argument whose "scale" is the LoRAs'
    batches_branches: ClassVar[bool] = True  # whether its pipelines put both CFG branches in one batch

    def __init__(self, net: Any, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> None:
        self._hold(net, device, dtype)
        self.shape, self.side = shape, self._patch_side()
        self.rows, self.columns = self._grid()
        self._positions: Any = None

    @classmethod
    def fits(cls, net: Any) -> bool:
        """Whether the adapter covers this variant of the model."""
        return True

    @classmethod
    def step_inputs(cls, given: Arguments) -> tuple[Tensor, Tensor]:
        """The latent and the timestep."""
        latent, timestep = cls.step_names
        return given[latent], given[timestep]

    @classmethod
    def returned(cls, prediction: Tensor) -> Any:
        """In the form in which `forward` returns it."""
        return prediction

    @property
    def channels(self) -> int:
        return int(self.net.config.get("out_channels") or self.net.config.in_channels)

    def _patch_side(self) -> int:
        size = self.net.config.patch_size
        return int(size if isinstance(size, int) else size[-1])

    def _grid(self) -> tuple[int, int]:
        height, width = self.shape[-2:]
        if height % self.side or width % self.side:
            raise BadInput(f"a latent of {height} × {width} is not made of whole patches of {self.side}")
        return self.shape[2:-1].numel() // self.side, width // self.side

    def prompt(self, given: Arguments) -> Tensors:
        """The whole batch's inputs to `condition`."""
        return {ours: given[name] for name, ours in self.prompt_names.items() if given.get(name) is not None}

    def locate(self, image_ids: Tensor, text: range, given: Arguments) -> Any:
        """As `positions`, which some pipelines decide."""
        if self._positions is None:
            self._positions = self.positions(image_ids, text)
        return self._positions
