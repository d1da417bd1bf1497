"""Planning FSDP, and when a block has its weights. test_strategies.py runs it on real ranks."""

import pytest
import torch
from torch import nn

from launcher.cli import main
from parallel import fetching, fsdp
from parallel.layout import Axis, Layout
from tests.support import plan
from workloads.forecast.fake_mesh import FakeMesh
from workloads.spec import BadInput


@pytest.mark.parametrize("key", ["parallel.fsdp", "parallel.shard_weights"])
def test_it_adds_no_rank_and_one_rank_has_nothing_to_shard(key):
    points = plan("parallel=ring,tensor", "degree=1,2", f"{key}=false,true").points
    assert {point.id[3:]: (point.n_gpus, point.labels["parallel.shard_weights"]) for point in points} == {
        "single": (1, False),
        "ring2": (2, False),
        "ring2-fsdp": (2, True),
        "tensor2": (2, False),
    }
    assert len(points) == 4 and {point.baseline for point in points} == {points[0].id}


def test_without_a_sequence_split_it_is_said_to_have_no_effect(tmp_path, capsys):
    assert main(["parallel=tensor", "degree=2", "parallel.fsdp=true", "dry_run=true", f"out={tmp_path}"]) == 0
    assert "parallel.fsdp has no effect" in capsys.readouterr().out


def test_a_degree_may_be_given_as_text_and_nothing_else_may():
    assert plan("workload=audio_train", "parallel.fsdp='2'").points[-1].n_gpus == 2
    with pytest.raises(BadInput, match=r"parallel\.fsdp=some must be true, false or a whole number"):
        plan("parallel.fsdp=some")


def test_one_block_is_whole_while_the_next_travels():
    mesh = FakeMesh(Layout(ring=3, shard_weights=True), {Axis.RING: 0}, torch.device("cpu"))
    blocks = nn.ModuleList(nn.ModuleDict({"layer": nn.Linear(40, 30)}) for _ in range(3))
    for block in blocks:
        fsdp.shard(block, mesh.fsdp)
    fsdp.connect(blocks, mesh.fsdp)

    def whole():
        return [index for index, block in enumerate(blocks) if block.layer.weight is not None]

    seen = [(whole(), len(mesh.traffic.in_flight)) for _ in fetching.in_turn(blocks)]
    assert seen == [([0], 1), ([1], 1), ([2], 0)]
    assert whole() == []
