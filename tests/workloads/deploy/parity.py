"""A case gives its outputs, and on rank 0 the untouched model's beside them."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from parallel.comm import Group
from tests.support import rel_error
from workloads.deploy.checksums import Checksums

TOLERANCE = 2e-5


def layout(text):
    """From "ulysses2+ring2" to the arguments of `parallelize`."""
    return {part[:-1]: int(part[-1]) for part in text.split("+")}


def on_first_rank(make):
    return make() if dist.get_rank() == 0 else None


@contextmanager
def broken_exchange():
    """Each rank's heads come from the wrong peer, the ring passes nothing on, and sums stay partial."""
    trade = Group._trade

    def mistrade(self, kind, *args, **kwargs):
        transfer = trade(self, kind, *args, **kwargs)
        out = transfer.wait()
        if out.is_floating_point():  # and not the shards' lengths
            out.copy_(out.roll(1, 0) if kind == "all_to_all" else 0 * out)
        return transfer

    # The checksums would refuse some twins before their outputs could be compared.
    unchecked = mock.patch.object(Checksums, "add")
    with mock.patch.multiple(Group, _trade=mistrade, all_reduce=lambda self, x: x), unchecked:
        yield


def errors(ranks):
    """Of each output of rank 0 from the untouched model's."""
    for result in ranks:
        assert not isinstance(result, str), result
    return [rel_error(*pair) for pair in zip(ranks[0]["ours"], ranks[0]["untouched"], strict=True)]


def assert_equal_to_untouched(ranks):
    assert max(errors(ranks)) < TOLERANCE
    for result in ranks[1:]:
        assert all(torch.equal(*pair) for pair in zip(result["ours"], ranks[0]["ours"], strict=True))


def assert_refused(ranks, *words):
    for result in ranks:
        assert isinstance(result, str) and result.startswith("refused: "), result
        assert all(word in result for word in words), result
