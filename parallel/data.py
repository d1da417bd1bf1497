"""This module is data parallelism: each replica takes a share of the batch's samples."""

import torch
from torch import Tensor

from parallel.comm import Group
from parallel.layout import shares


def own_samples(group: Group, batch: Tensor, dim: int = 0) -> Tensor:
    return batch.split(shares(batch.shape[dim], group.size), dim)[group.rank]


def all_samples(group: Group, samples: Tensor, batch_size: int, dim: int = 0) -> Tensor:
    return torch.cat(group.all_gather(samples, shares(batch_size, group.size), dim).wait(), dim)
