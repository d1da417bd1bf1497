"""Made-up traces on made-up and published links: each case, and what a rank holds beside its tensors."""

import math
from dataclasses import replace

import pytest

from parallel.layout import Layout
from tests.workloads.forecast.test_simulation import start, trace, wait
from workloads.forecast.cases import LONG_RUN, Case
from workloads.forecast.links import PROFILES, Cluster, Correction, Curve, Measured, Profile
from workloads.forecast.overhead import CONTEXT, outside_allocator
from workloads.forecast.pricing import latency_columns, latency_s
from workloads.forecast.trace import Traced

MIB = 2**20
SHIFT_S = 81.24e-6  # NVIDIA's time for 16 MiB between two H100s


def ring(link, beside_s, **more):
    one = replace(trace([start("ring", 16 * MIB), beside_s, wait("ring")]), **more)
    columns = latency_columns(Traced(Layout(ring=2), [one] * 2, True), Cluster(link, link, 2))
    return [columns[f"forecast_latency{end}_s"] for end in ("_low", "", "_high")]


def test_a_hidden_transfer_is_free_at_best_and_not_hidden_at_worst():
    added = [
        seconds - 1e-3 * pace for seconds, pace in zip(ring(PROFILES["h100"], 1e-3), LONG_RUN, strict=True)
    ]
    assert added == pytest.approx([0, 0.33 * SHIFT_S, 1.25 * SHIFT_S])


def test_a_probes_figures_rule_but_for_the_worst_overlap_and_computing_has_its_own_range():
    curve = Curve("shift", 2, [16 * MIB], [4.0], [1.0], drag_span=(0.5, 1, 2))
    probed = Measured("probed", [curve], crowding={2: (1, 1.5, 2)})
    assert ring(probed, 10, pace=(0.9, 1, 1.1)) == pytest.approx([9 / 1.08 + 0.5, 15 + 1, 22 * 1.08 + 4])


def test_ranks_wait_for_the_slowest_but_in_the_best_case():
    one = trace([1, start("ring", 1), wait("ring")], stands_for=[400])
    traced = Traced(Layout(ring=2), [replace(one, jitter_s=[0.1 * s for s in one.compute_s])] * 2, True)
    columns = latency_columns(traced, Cluster(PROFILES["h100"], PROFILES["h100"], 2))
    slowest = 0.1 / math.sqrt(math.pi)  # the mean of the larger of two normal draws
    assert columns["forecast_latency_low_s"] == pytest.approx(400 / 1.08, rel=1e-4)
    assert columns["forecast_latency_s"] - 400 == pytest.approx(400 * slowest, rel=0.1)
    assert columns["forecast_wait_s"] == pytest.approx(400 * slowest, rel=0.1)


@pytest.mark.parametrize(
    ("on_gpu", "best", "worst"), [(True, 2 / 1.08, 1.08 * (1 + 1 / 0.67)), (False, 2, 2)]
)
def test_a_receive_that_is_posted_ahead_may_slow_a_gpu(on_gpu, best, worst):
    first = trace([1, start("pipefusion", kind="send")])
    second = trace([1, start("pipefusion", kind="receive"), 1, wait("pipefusion", kind="receive")])
    cluster = Cluster(PROFILES["h100"], PROFILES["h100"], 2)
    traced = Traced(Layout(pipefusion=2), [first, second], on_gpu)
    assert [latency_s(traced, cluster, case) for case in Case] == pytest.approx([best, 2, worst])


def test_one_repeat_on_a_gpu_still_leaves_room_for_a_card_that_slows():
    columns = latency_columns(Traced(Layout(), [trace([1])], True), None)
    assert columns["forecast_latency_low_s"] < 0.99 and columns["forecast_latency_high_s"] > 1.04


def test_each_learned_factor_scales_its_own_part():
    link = Profile("", bytes_per_s=1, hop_s=0, start_s=0)
    one = trace([100, start("ulysses", 10), wait("ulysses")])
    traced, by = Traced(Layout(ulysses=2), [one] * 2, True), Correction(link=2, network=3, computing=1.5)
    assert [latency_s(traced, Cluster(link, link, per_node, by)) for per_node in (2, 1)] == [170, 180]


def held(layout, *used, link="h100", per_node=8):
    """Beyond the context, by a rank that uses these collectives."""
    one = trace([start(axis, kind=kind) for axis, kind in used])
    cluster = Cluster(
        replace(PROFILES[link], name="probed"), PROFILES["infiniband"], min(per_node, layout.world_size)
    )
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


@pytest.mark.parametrize("link", PROFILES)
def test_nvlink_is_known_by_its_rate(link):
    ring_and_tree = 3 * 4 * 12 if link in ("l40s", "pcie", "infiniband", "ethernet") else 3 * 24 * 12 + 8 * 32
    assert held(Layout(tensor=8), ("tensor", "all_reduce"), link=link) == (104 + 390 + ring_and_tree) * MIB


@pytest.mark.parametrize(("degrees", "mib"), [({"ulysses": 4}, 288), ({"ulysses": 2, "cfg": 2}, 390 + 288)])
def test_spread_decoding_gathers_among_all_ranks(degrees, mib):
    spread, plain = (held(Layout(**degrees, vae=vae), ("ulysses", "all_to_all")) for vae in (True, False))
    assert spread - plain == mib * MIB


def test_a_data_split_tries_no_link():
    one = trace([1, start("data", kind="all_reduce"), wait("data", kind="all_reduce")])
    assert Traced(Layout(data=2), [one] * 2, True).traffic is None


def test_one_rank_holds_only_the_context_and_a_cpu_nothing():
    alone = [outside_allocator(Traced(Layout(), [trace([1])], on_gpu), None) for on_gpu in (True, False)]
    assert alone == [CONTEXT, None]
