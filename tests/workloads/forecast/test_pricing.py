"""Made-up traces on made-up and published links: each case, and what a rank holds beside its tensors."""

from dataclasses import replace

import pytest

from parallel.layout import Layout
from tests.workloads.forecast.test_simulation import start, trace, wait
from workloads.forecast.links import PROFILES, Cluster, Curve, Measured
from workloads.forecast.overhead import CONTEXT, outside_allocator
from workloads.forecast.pricing import latency_columns
from workloads.forecast.traced import Traced

MIB = 2**20
SHIFT_S = 81.24e-6  # NVIDIA's time for 16 MiB between two H100s


def ring(link, beside_s, **more):
    one = replace(trace([start("ring", 16 * MIB), beside_s, wait("ring")]), **more)
    columns = latency_columns(Traced(Layout(ring=2), [one] * 2, True), Cluster(link, link, 2))
    return [columns[f"forecast_latency{end}_s"] for end in ("_low", "", "_high")]


def test_a_hidden_transfer_is_free_at_best_and_not_hidden_at_worst():
    added = [seconds - 1e-3 for seconds in ring(PROFILES["h100"], 1e-3)]
    assert added == pytest.approx([0, 0.33 * SHIFT_S, 1.25 * SHIFT_S])


def test_a_probes_figures_rule_but_for_the_worst_overlap_and_computing_has_its_own_range():
    curve = Curve("shift", 2, [16 * MIB], [4.0], [1.0], drag_span=(0.5, 1, 2))
    probed = Measured("probed", [curve], crowding={2: (1, 1.5, 2)})
    assert ring(probed, 10, pace=(0.9, 1, 1.1)) == pytest.approx([9 + 0.5, 15 + 1, 22 + 4])


def held(layout, *used, link="h100", per_node=8):
    """Beyond the context, by a rank that uses these collectives."""
    one = trace([start(axis, kind=kind) for axis, kind in used])
    cluster = Cluster(PROFILES[link], PROFILES["infiniband"], min(per_node, layout.world_size))
    return outside_allocator(Traced(layout, [one] * layout.world_size, True), cluster) - CONTEXT


@pytest.mark.parametrize(
    ("axis", "kind", "reported"),
    [("ulysses", "all_to_all", 3.28e9), ("tensor", "all_reduce", 1.6e9)],  # NVIDIA/nccl, issues 1685 and 864
)
def test_one_communicator_takes_what_its_users_have_reported(axis, kind, reported):
    assert held(Layout(**{axis: 8}), (axis, kind)) == pytest.approx(reported, rel=0.1)


def test_buffers_go_by_the_groups_and_by_the_peers_that_nvlink_reaches():
    exchange, shift = ("ulysses", "all_to_all"), ("ring", "shift")
    eight = held(Layout(ulysses=8), exchange)
    assert held(Layout(ring=8), shift) == eight > 2**31
    assert held(Layout(ulysses=2, ring=4), exchange, shift) == eight + (390 - 3 * 32 * 12) * MIB
    assert held(Layout(ulysses=8, shard_weights=True), exchange, ("fsdp", "all_gather")) > eight
    assert held(Layout(ulysses=8, data=2), exchange) > eight
    assert held(Layout(ulysses=8), exchange, per_node=2) < eight / 2
    assert held(Layout(ulysses=8), exchange, link="pcie") < eight / 4
    stages = [held(Layout(pipefusion=n), ("pipefusion", "send")) for n in (2, 4, 8)]
    assert stages[0] < stages[1] == stages[2]


def test_one_rank_holds_only_the_context_and_a_cpu_nothing():
    alone = [outside_allocator(Traced(Layout(), [trace([1])], on_gpu), None) for on_gpu in (True, False)]
    assert alone == [CONTEXT, None]
