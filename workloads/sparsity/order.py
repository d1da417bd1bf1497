"""This module orders the tokens of a picture or video so that each block of them is compact."""

import math
from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=8)
def compact_order(sides: tuple[int, ...], block_size: int) -> Tensor:
    """Return the indices of a grid's tokens in an order in which every `block_size` form a near-cube.

    The grid is halved along its longest side again and again. Each first half gets a whole number of blocks,
    so only the last block of all is short, whatever the sides are.
    """
    tokens = torch.arange(math.prod(sides), device="cpu")
    coordinates = torch.stack(torch.unravel_index(tokens, sides), dim=1)

    def halved(part: Tensor) -> list[Tensor]:
        blocks = math.ceil(len(part) / block_size)
        if blocks <= 1:
            return [part]
        places = coordinates[part]
        longest = (places.amax(0) - places.amin(0)).argmax()
        part = part[places[:, longest].argsort(stable=True)]
        middle = blocks // 2 * block_size
        return halved(part[:middle]) + halved(part[middle:])

    return torch.cat(halved(tokens))
