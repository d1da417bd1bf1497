"""This module turns a model's LoRAs into changes that are added to each weight as it loads."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor

from results.store.records import one_line
from workloads import hub
from workloads.config import ModelSpec
from workloads.diffusion import experts
from workloads.diffusion.loading import lora_files, lora_formats
from workloads.diffusion.loading.parts import Incomplete
from workloads.spec import BadInput


@dataclass(frozen=True)
class Change:
    """A Change adds `scale` × `up` @ `down` to a weight. A change to a bias has no `down`."""

    scale: float
    up: Tensor
    down: Tensor | None = None

    def added_to(self, weight: Tensor) -> Tensor:
        """Return the changed weight in float32, on the weight's device."""
        change = self.up.to(weight.device).float()
        if self.down is not None:
            change = change.flatten(1) @ self.down.to(weight.device).float().flatten(1)
        return torch.add(weight.float(), change.view(weight.shape), alpha=self.scale)


class Loras:
    """Loras holds the LoRAs of one transformer in host memory. They may change text encoders too."""

    def __init__(self, model: ModelSpec, transformer: str = experts.FIRST) -> None:
        self._read = []
        self.warnings: list[str] = []
        key = f"model.{lora_files.KEYS[transformer][0]}"
        for name, scale in lora_files.scaled(model, transformer):
            path, setting = hub.locate(key, name).local, f"{key}={name}"
            pipeline = next((getattr(diffusers, kind, None) for kind in model.pipelines), None)
            with _blamed_on(setting):
                by_part, left_out = lora_formats.read(path, pipeline)
                if model.checkpoint is None and by_part.keys() != {"transformer"}:
                    raise BadInput("it changes a text encoder too, which needs model.checkpoint")
            if left_out:
                self.warnings.append(
                    f"{setting} runs as in diffusers, without {lora_formats.listed(left_out)}"
                )
            by_part[transformer] = by_part.pop(experts.FIRST, {})  # a file does not say which one it is for
            self._read.append((setting, scale, by_part))
        self.parts = {part for _, _, by_part in self._read for part in by_part}

    def changes(self, part: str, net: Any) -> dict[str, list[Change]]:
        """Return the changes to each parameter of one part of the pipeline, by name. `net` may be empty."""
        shapes = {name: parameter.shape for name, parameter in net.named_parameters()}
        found = defaultdict(list)
        for setting, scale, by_part in self._read:
            for name, layer in by_part.get(part, {}).items():
                if not hasattr(net, "text_model"):  # transformers 5 took this level out of CLIP
                    name = name.removeprefix("text_model.")
                with _blamed_on(setting):
                    _require_fit(name, layer, shapes, type(net).__name__)
                found[f"{name}.weight"].append(Change(scale * layer.strength, layer.up, layer.down))
                if layer.bias is not None:
                    found[f"{name}.bias"].append(Change(scale * layer.strength, layer.bias))
        return dict(found)

    def fuse(self, part: str, net: Any) -> None:
        """Add the changes to a module that has its weights."""
        for name, changes in self.changes(part, net).items():
            parameter = net.get_parameter(name).data
            value = parameter
            for change in changes:
                value = change.added_to(value)
            parameter.copy_(value)


@contextmanager
def _blamed_on(setting: str) -> Iterator[None]:
    try:
        yield
    except (BadInput, Incomplete) as fault:
        raise BadInput(f"{setting} does not load: {fault}") from None
    except Exception as error:  # a converter may raise anything on another model's LoRA
        why = one_line(f"{type(error).__name__}: {error}", 200)
        raise BadInput(f"{setting} is no LoRA that diffusers reads for this model ({why})") from None


def _require_fit(name: str, layer: lora_formats.Layer, shapes: dict[str, torch.Size], kind: str) -> None:
    if f"{name}.weight" not in shapes:
        raise BadInput(f"it is for another model: this {kind} has no layer {name}")
    made, weight = [len(layer.up), *layer.down.shape[1:]], list(shapes[f"{name}.weight"])
    if made != weight:
        raise BadInput(f"it is for another model: its {name} is {made}, and this {kind}'s is {weight}")
    if layer.up[0].numel() != len(layer.down):
        raise BadInput(f"the two factors of its {name} differ in rank")
    if layer.bias is not None and layer.bias.shape != shapes.get(f"{name}.bias"):
        raise BadInput(f"it has a bias for {name} that does not fit the layer")
