"""CFG split: one half of the ranks predicts without the prompt, the other half with it."""

import torch
from torch import Tensor

from parallel.comm import Group


def own_branches(group: Group, branches: Tensor) -> Tensor:
    """This rank's part of [branch, batch, ...], as one batch. The unconditional branch is first."""
    return branches.chunk(group.size)[group.rank].flatten(0, 1)


def all_branches(group: Group, prediction: Tensor, batch: int) -> Tensor:
    """The reverse of `own_branches`: every rank gets [branch, batch, ...]."""
    if group.size > 1:
        prediction = torch.cat(group.all_gather(prediction, [batch] * group.size).wait())
    return prediction.unflatten(0, (-1, batch))
