"""Made-up traces, whose outcome can be worked out on paper."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel.schedule import passes, program
from workloads.forecast.links import Cost
from workloads.forecast.simulation import Conditions, simulate
from workloads.forecast.trace import Boundary, Start, Trace, Wait


def trace(*steps, stands_for=None):
    """A step is a list of events, with seconds of computing between them."""
    events, compute_s = [Boundary()], [0.0]
    for step in steps:
        seconds = 0.0
        for item in [*step, Boundary()]:
            if isinstance(item, tuple):
                events, compute_s, seconds = [*events, item], [*compute_s, seconds], 0.0
            else:
                seconds += item
    return Trace(events, compute_s, stands_for or [1] * len(steps))


def start(axis, size=1, kind="shift"):
    return Start(axis, kind, ((1, size),))


def wait(axis, back=1, kind="shift"):
    return Wait(axis, kind, back)


def a_second_a_byte(kind, group, rank, to):
    return Cost(sum(to.values()))


@pytest.mark.parametrize(
    ("step", "seconds"),
    [
        ([2, start("ring", 3), wait("ring"), 4], 9),
        ([2, start("ring", 3), 4, wait("ring")], 6),  # hidden
        ([2, start("ring", 7), 4, wait("ring")], 9),  # partly hidden
        ([start("ring", 3), start("ring", 4), 1, wait("ring")], 7),  # the second queues behind the first
        ([start("ring", 3), start("ring", 4), wait("ring", back=2)], 3),
    ],
)
def test_a_transfer_costs_what_computing_does_not_hide(step, seconds):
    assert simulate([trace(step)] * 2, {"ring": 2}, a_second_a_byte).latency_s == seconds


@pytest.mark.parametrize(("beside", "seconds"), [(0, 3), (4, 5)])
def test_a_transfer_drags_on_the_computing_beside_it(beside, seconds):
    step = [start("ring"), beside, wait("ring")]
    assert simulate([trace(step)] * 2, {"ring": 2}, lambda *_: Cost(3, drag_s=1)).latency_s == seconds


@pytest.mark.parametrize(("axis", "seconds"), [("ring", 11), ("cfg", 6)])
def test_a_collective_waits_for_the_slowest_of_its_own_group(axis, seconds):
    # Ranks 0 and 1 are one ring. Rank 0 is slow before the collective, and rank 1 after it.
    traces = [trace([a, start(axis), wait(axis), b]) for a, b in [(5, 0), (0, 5), (0, 0), (0, 0)]]
    outcome = simulate(traces, {"cfg": 2, "ring": 2}, a_second_a_byte)
    assert (outcome.latency_s, outcome.busiest_s) == (seconds, 5)


@pytest.mark.parametrize(("ranks", "sigmas"), [(1, 0), (2, 1 / math.sqrt(math.pi)), (8, 1.4236)])
def test_uneven_ranks_wait_for_the_expected_largest_of_so_many_normal_draws(ranks, sigmas):
    steady = trace([10, start("ring"), wait("ring")], stands_for=[2000])
    uneven = replace(steady, jitter_s=[0, 1, 0, 0])
    outcome = simulate([uneven] * ranks, {"ring": ranks}, lambda *_: Cost(), Conditions(uneven=True))
    assert outcome.latency_s / 2000 - 10 == pytest.approx(sigmas, abs=0.04)
    assert simulate([uneven] * ranks, {"ring": ranks}, lambda *_: Cost()).latency_s == 20000


def test_a_receive_that_is_posted_ahead_slows_only_the_computing_until_it_is_waited_for():
    first = trace([start("pipefusion", 0, "send")])
    second = trace([1, Start("pipefusion", "receive", ()), 2, wait("pipefusion", kind="receive"), 4])
    outcome = simulate([first, second], {"pipefusion": 2}, a_second_a_byte, Conditions(listening=1.5))
    assert outcome.latency_s == 1 + 2 * 1.5 + 4


def test_a_price_is_asked_for_with_the_ranks_of_the_whole_world():
    asked = []
    traces = [trace([start("ring", 9), wait("ring")])] * 12
    simulate(traces, {"cfg": 2, "ring": 3, "ulysses": 2}, lambda *what: asked.append(what) or Cost())
    assert asked[11] == ("shift", [7, 9, 11], 11, {7: 9})


def test_a_step_counts_as_often_as_it_stands_for():
    steps = [[seconds, start("ring", 10), wait("ring")] for seconds in (1, 2, 3)]
    abridged = trace(*steps, stands_for=[1, 18, 1])
    assert simulate([abridged] * 2, {"ring": 2}, a_second_a_byte).latency_s == 1 + 18 * 2 + 3 + 200
    assert abridged.sent_bytes == 200


def stage(index, stages, patches, steps, whole_s):
    """What PipeFusion's own schedule makes a stage do, with one warm-up step."""
    items, asked = [], []
    for verb, work in program(index, stages, passes(steps, 1, patches)):
        if verb == "receive":
            asked.append(work)
            items.append(Start("pipefusion", "receive", ()))
        elif verb == "send":
            items.append(start("pipefusion", kind="send"))
        else:
            needed = [work] if index else [(work.step - 1, None), (work.step - 1, work.patch)]
            items += [
                wait("pipefusion", len(asked) - asked.index(n), "receive") for n in needed if n in asked
            ]
            items.append(whole_s if work.patch is None else whole_s / patches)
    return trace(items)


@given(st.integers(2, 6), st.integers(2, 9), st.integers(2, 6))
def test_the_bubble_follows_from_the_schedule(stages, patches, steps):
    traces = [stage(index, stages, patches, steps, 1 / stages) for index in range(stages)]
    outcome = simulate(traces, {"pipefusion": stages}, lambda *_: Cost())
    fill = (min(stages, patches) - 1) / stages / patches
    assert outcome.latency_s == pytest.approx(1 + (steps - 1) * max(1 / stages, 1 / patches) + fill)
    assert outcome.busiest_s == pytest.approx(steps / stages)


def test_stages_that_wait_for_each_other_are_an_error():
    stuck = trace([Start("pipefusion", "receive", ()), wait("pipefusion", kind="receive")])
    with pytest.raises(RuntimeError, match="never finish"):
        simulate([stuck] * 2, {"pipefusion": 2}, a_second_a_byte)


def test_sharded_weights_travel_among_all_ranks_of_the_sequence_split_beside_its_own_transfers():
    groups = set()

    def price(kind, group, rank, to):
        groups.add((kind, tuple(group)))
        return Cost(sum(to.values()))

    step = [start("fsdp", 5, "all_gather"), start("ring", 3), wait("ring"), wait("fsdp", kind="all_gather")]
    shape = {"cfg": 2, "ring": 2, "ulysses": 2, "tensor": 2}
    assert simulate([trace(step)] * 16, shape, price).latency_s == 5
    gathering = {group for kind, group in groups if kind == "all_gather"}
    assert gathering == {(0, 2, 4, 6), (1, 3, 5, 7), (8, 10, 12, 14), (9, 11, 13, 15)}
