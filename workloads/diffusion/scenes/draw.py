"""This module draws training scenes of one or two coloured shapes, each with a prompt that describes it."""

from itertools import product

import torch
from torch import Tensor

COLOURS = {
    "red": (0.88, 0.16, 0.14),
    "green": (0.15, 0.65, 0.25),
    "blue": (0.15, 0.30, 0.88),
    "yellow": (0.97, 0.82, 0.10),
    "purple": (0.55, 0.20, 0.72),
    "black": (0.10, 0.10, 0.12),
}
SHAPES = ("circle", "square", "triangle")
# Where the first shape lies, as (x, y) with y downwards. The second lies opposite.
RELATIONS = {"above": (0, -1), "below": (0, 1), "left of": (-1, 0), "right of": (1, 0)}


class Scenes:
    def __init__(self, device: torch.device) -> None:
        things = list(product(COLOURS, SHAPES))
        self.prompts: list[str] = []
        rows = []

        def add(prompt: str, first: tuple[str, str], second: tuple[str, str], side: tuple[int, int]) -> None:
            self.prompts.append(prompt)
            pair = zip((first, second), (1, -1), strict=True)
            rows.append(
                [[*COLOURS[c], SHAPES.index(s), sign * side[0], sign * side[1]] for (c, s), sign in pair]
            )

        for first, (relation, side), second in product(things, RELATIONS.items(), things):
            add(f"a {' '.join(first)} {relation} a {' '.join(second)}", first, second, side)
        for thing in things * 8:  # repeated, to make a tenth of the scenes
            add(f"a {' '.join(thing)}", thing, thing, (0, 0))
        self._things = torch.tensor(rows, device=device)  # [prompt, thing, (r, g, b, shape, x, y)]

    def sample(self, count: int, *sizes: int) -> tuple[Tensor, list[Tensor]]:
        """Draw random scenes. Return their indices into `prompts`, and their pictures at each size.

        A picture's channels are red, green, blue and the shapes' cover, each from -1 to 1.
        """
        device = self._things.device
        chosen = torch.randint(len(self.prompts), (count,), device=device)
        colour, shape, side = self._things[chosen].split([3, 1, 2], dim=-1)
        jitter = 2 * torch.rand(count, 2, 3, device=device) - 1
        alone = side.abs().sum(-1, keepdim=True) == 0
        jitter = torch.where(alone, jitter[:, :1], jitter)  # a lone shape is drawn twice in one place
        centre = 0.48 * side + jitter[..., :2] * (0.3 - 0.22 * side.abs())
        radius = 0.33 + 0.05 * jitter[..., 2:] + 0.17 * alone
        backdrop = 0.78 + 0.18 * torch.rand(count, 2, 3, device=device)
        return chosen, [_paint(size, backdrop, colour, shape, centre, radius) for size in sizes]


def _paint(
    size: int, backdrop: Tensor, colour: Tensor, shape: Tensor, centre: Tensor, radius: Tensor
) -> Tensor:
    backdrop, colour, shape, centre, radius = (
        x[..., None, None] for x in (backdrop, colour, shape, centre, radius)
    )
    axis = (torch.arange(size, device=colour.device) + 0.5) * 2 / size - 1
    x, y = axis - centre[:, :, :1], axis[:, None] - centre[:, :, 1:]
    circle = torch.hypot(x, y) - radius
    square = torch.maximum(x.abs(), y.abs()) - 0.9 * radius
    triangle = torch.maximum(0.866 * x.abs() - 0.5 * (y + radius), y - 0.85 * radius)
    distance = torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))
    cover = (0.5 - distance * size / 2).clamp(0, 1)  # an edge one pixel wide

    image = torch.lerp(backdrop[:, 0], backdrop[:, 1], (axis[:, None] + 1) / 2)
    for thing in range(2):
        image = torch.lerp(image, colour[:, thing], cover[:, thing])
    return 2 * torch.cat([image, cover.amax(dim=1)], dim=1) - 1
