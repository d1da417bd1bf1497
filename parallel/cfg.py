"""This module is the CFG split: one half of the ranks predicts without the prompt, and the other with it."""

import torch
from torch import Tensor

from parallel.comm import Group


def own_branches(group: Group, branches: Tensor) -> Tensor:
    """Return this rank's part of [branch, batch, ...] as one batch. The unconditional branch is first."""
    return branches.chunk(group.size)[group.rank].flatten(0, 1)


def all_branches(group: Group, prediction: Tensor, batch: int) -> Tensor:
    """Undo `own_branches`: return [branch, batch, ...] on every rank."""
    if group.size > 1:
        prediction = torch.cat(group.all_gather(prediction, [batch] * group.size).wait())
    return prediction.unflatten(0, (-1, batch))
