import json
import statistics
from dataclasses import asdict, replace

import pytest

from workloads.forecast import published
from workloads.forecast.links import PROFILES, Cluster, Curve, Measured, Profile, link_from

FAST, SLOW = Profile("fast", 1000, 0, start_s=0), Profile("slow", 10, 0, start_s=0)
PROBED = Measured(
    "probed",
    [
        Curve("all_reduce", 2, [100, 300], [2, 4], [0, 0]),
        Curve("all_reduce", 8, [100, 300], [14, 20], [0, 0]),
        Curve("send", 2, [100, 300], [1, 3], [0.5, 1.5]),
    ],
)


def test_a_profile_pays_for_each_hop_of_a_ring():
    profile = Profile("", bytes_per_s=10, hop_s=1, start_s=100)
    seconds = [profile.cost(kind, 8, 50).seconds for kind in ("all_to_all", "all_gather", "all_reduce")]
    assert seconds == [106, 112, 119]


@pytest.mark.parametrize(
    ("kind", "ranks", "sent", "cost"),
    [
        ("send", 2, 1, (1, 0.5)),
        ("send", 2, 200, (2, 1)),
        ("send", 2, 3000, (30, 15)),
        ("all_reduce", 8, 200, (17, 0)),
        ("all_reduce", 16, 200, (17 + 16, 0)),  # 16 hops more than among 8, at a second each
    ],
)
def test_a_probe_is_read_between_and_beyond_what_it_timed(kind, ranks, sent, cost):
    assert PROBED.cost(kind, ranks, sent) == pytest.approx(cost)


@pytest.mark.parametrize(
    ("kind", "group", "to", "seconds"),
    [
        ("all_to_all", [0, 1, 2, 3], {1: 100, 2: 100, 3: 100}, 0.3),
        ("all_to_all", [0, 2, 4, 6], {2: 100, 4: 100, 6: 100}, 20),  # two of the three cross
        ("send", [0, 4], {4: 100}, 10),
        ("all_reduce", [0, 1, 2, 3], {1: 100}, 0.1),
        ("all_reduce", list(range(8)), {1: 100}, 2.5),  # four ports share the crossing
        ("all_reduce", [0, 4], {4: 100}, 10),
    ],
)
def test_only_what_leaves_a_node_pays_for_the_network(kind, group, to, seconds):
    assert Cluster(FAST, SLOW, 4).cost(kind, group, 0, to).seconds == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("kind", "group", "senders"),
    [("send", [3, 7], 4), ("shift", [1, 3, 5, 7], 2), ("shift", range(8), 1), ("all_gather", range(8), 1)],
)
def test_the_ranks_that_leave_a_node_at_once_share_its_one_port(kind, group, senders):
    network = Profile("", 10, 0, one_port_a_node=True, start_s=0)
    peer = group[group.index(3) + 1]
    assert Cluster(FAST, network, 4).cost(kind, group, 3, {peer: 100}).seconds == 10 * senders


def test_a_group_that_spans_nodes_meets_the_rate_of_its_members_on_each():
    # 4 s for these bytes between two, and 12 hops more at a second each. Among 8 on one node they take 20 s.
    assert Cluster(PROBED, FAST, 2).cost("all_reduce", range(8), 0, {1: 300}).seconds == 4 + 12


def test_a_cluster_is_named_by_what_a_point_uses():
    assert [Cluster(FAST, SLOW, 4).name(ranks) for ranks in (4, 8)] == ["fast", "fast + slow"]
    assert Cluster(FAST, SLOW, 1).name(2) == Cluster(SLOW, SLOW, 4).name(8) == "slow"


@pytest.mark.parametrize("link", [PROBED, PROFILES["ethernet"], PROFILES["h100"]])
def test_a_link_survives_being_stored(link):
    assert link_from(json.loads(json.dumps(asdict(link)))) == link


@pytest.mark.parametrize(
    ("kind", "ranks", "sent_mib", "microseconds"),
    [  # rows of NVIDIA's table for a buffer of 32 MiB
        ("all_to_all", 8, 28, 124.9),
        ("all_gather", 2, 16, 92.9),
        ("all_reduce", 8, 56, 199.8),
        ("shift", 8, 16, 81.24),
    ],
)
def test_nvlink_is_the_measured_h100(kind, ranks, sent_mib, microseconds):
    for name in ("h100", "nvlink"):
        assert PROFILES[name].cost(kind, ranks, sent_mib << 20).seconds == pytest.approx(microseconds / 1e6)


def errors_of_left_out_sizes(name):
    """Each size from 1 MiB of sent bytes up, priced by a curve that lacks it."""
    for curve in PROFILES[name].curves:
        for n, (sent, seconds) in enumerate(zip(curve.sent, curve.seconds, strict=True)):
            if sent >= 1 << 20 and curve.kind not in ("send", "shift"):
                lists = {key: getattr(curve, key) for key in ("sent", "seconds", "drag_s")}
                without = replace(curve, **{key: xs[:n] + xs[n + 1 :] for key, xs in lists.items()})
                yield abs(without.at(sent).seconds / seconds - 1)


@pytest.mark.parametrize("name", ["a100", "b200", "h100", "h200", "l40s"])
def test_a_size_that_is_left_out_of_a_curve_is_priced_well(name):
    assert statistics.median(errors_of_left_out_sizes(name)) < 0.05


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA L40S", "l40s"),
        *((f"NVIDIA {x}", None) for x in ("H100 PCIe", "H200 NVL", "A100-PCIE-40GB", "GH200 480GB", "GB200")),
    ],
)
def test_only_the_measured_boards_have_a_profile(device, name):
    assert published.name_for(device) == name
