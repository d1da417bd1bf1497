"""The short cuts of tracing change nothing. tests/parallel sets its bytes against real ranks'."""

import itertools
from dataclasses import replace

import pytest

from parallel.layout import Layout
from parallel.mesh import shape_of
from tests.support import long, plan
from tests.workloads.diffusion.models.local import rank_of
from workloads.base import Unavailable
from workloads.forecast import recorder, tracing
from workloads.forecast.cases import Case
from workloads.forecast.links import PROFILES, Cluster
from workloads.forecast.pricing import latency_s
from workloads.forecast.trace import Start, Traced, Wait

pytestmark = pytest.mark.usefixtures("quick_traces")

SMALL = "device=cpu", "repeats=1", "baseline=false", "workload.height=176", "workload.width=80"


def roles_of(*overrides):
    [point] = plan(*SMALL, "model.transformer.num_layers=3", *overrides).points
    return point.config, tracing.trace_ranks(point.config, rank_of(point.config))


def transfers(trace):
    """Up to the last start: what is still under way after that is waited for in any order."""
    events = [trace.events[index] for index in trace.order()]
    last = max(index for index, event in enumerate(events) if isinstance(event, Start))
    return [event for event in events[: last + 1] if isinstance(event, Start | Wait)]


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.ulysses=2 parallel.ring=2 parallel.cfg=2",
        "parallel.patch=2",
        "parallel.patch=2 parallel.warmup_steps=5",
        long("parallel.patch=2 parallel.warmup_steps=8"),
        "parallel.patch=2 parallel.sync_mode=no_sync parallel.warmup_steps=2",
        "parallel.pipefusion=2 parallel.num_patches=1",
        "parallel.pipefusion=3 parallel.num_patches=2 parallel.warmup_steps=4",
        long("parallel.pipefusion=3"),
        long("parallel.pipefusion=2 parallel.num_patches=4 parallel.cfg=2"),
        "parallel.tensor=2 model.scheduler._class_name=HeunDiscreteScheduler ~model.scheduler.algorithm_type",
    ],
)
def test_a_few_steps_stand_for_all_of_them(layout, monkeypatch):
    _, abridged = roles_of("workload.steps=9", *layout.split())
    monkeypatch.setattr(tracing, "abridge", lambda steps: [1] * steps)
    _, whole = roles_of("workload.steps=9", *layout.split())
    for short, full in zip(abridged, whole, strict=True):
        assert len(short.trace.stands_for) <= 6 < len(full.trace.stands_for)
        assert transfers(short.trace) == transfers(full.trace)


def test_a_cache_that_decides_by_the_data_needs_room_for_one_rank():
    with pytest.raises(Unavailable, match="takes its skips from a one-rank run"):
        roles_of("cache=first_block", "degree=2", "workload.target=tests.workloads.fakes.TooLarge")


@pytest.mark.parametrize("layout", ["patch", "pipefusion"])
def test_a_second_transformer_warms_up_again(layout, monkeypatch):
    keys = "model=wan22_mini", "workload.steps=12", "workload.frames=1", f"parallel.{layout}=2"
    _, abridged = roles_of(*keys)
    monkeypatch.setattr(tracing, "_shorten", lambda denoiser, _: [1] * denoiser.steps)
    _, whole = roles_of(*keys)
    for short, full in zip(abridged, whole, strict=True):
        assert len(short.trace.stands_for) < 12 and transfers(short.trace) == transfers(full.trace)


@pytest.mark.parametrize(
    ("layout", "distinct"),
    [
        ("workload.width=64 parallel.ulysses=2 parallel.ring=2 parallel.tensor=2 parallel.cfg=2", 1),
        ("parallel.ulysses=4", 2),  # 55 tokens are 14, 14, 14 and 13
        ("parallel.ring=4", 4),  # and each rank of a ring passes on other blocks
        long("parallel.patch=3 parallel.data=2 workload.batch_size=3", 4),
        ("workload.width=64 parallel.pipefusion=3 parallel.ulysses=2", 3),
        ("model=sd3_mini workload.width=64 workload.text_tokens=7 parallel.ulysses=2 parallel.ring=2", 3),
    ],
)
def test_a_role_is_run_once_and_sends_what_each_of_its_ranks_would(layout, distinct):
    config, roles = roles_of("workload.steps=2", *layout.split())
    assert len({id(role) for role in roles}) == distinct
    shape = shape_of(Layout(**config["parallel"]))
    for role, place in zip(roles, itertools.product(*map(range, shape.values())), strict=True):
        traced_alone = tracing._play(config, rank_of(config), dict(zip(shape, place, strict=True)))
        assert role.trace.sent_bytes == traced_alone.trace.sent_bytes > 0


def test_what_stands_in_for_a_peer_is_not_taken_for_computing(monkeypatch):
    clock = [0.0]

    def slow_fill(*_):
        clock[0] += 100

    monkeypatch.setattr("workloads.forecast.fake_mesh._FakeGroup._fill", slow_fill)
    monkeypatch.setattr(
        "workloads.forecast.recorder.Recorder._now", lambda _: clock.append(0) or clock[0] + len(clock)
    )
    _, (role, _) = roles_of("workload.steps=1", "workload.width=64", "parallel.ring=2")
    assert clock[0] > 0 and set(role.trace.compute_s) == {0, 1}


def test_a_core_that_changes_speed_changes_no_forecast(monkeypatch):
    probed = replace(PROFILES["h100"], yardstick_s={2: (2.7, 3.0, 3.3)})

    def forecast(*slowdowns):
        """Each interval and the calibration kernel take a second, times that repeat's slowdown."""
        slowdown, ticks, coming, time_once = [1], [], iter(slowdowns), tracing.time_once
        with monkeypatch.context() as patch:
            patch.setattr(tracing, "time_once", lambda *a: slowdown.append(next(coming)) or time_once(*a))
            patch.setattr(recorder.Recorder, "_now", lambda _: ticks.append(slowdown[-1]) or sum(ticks))
            patch.setattr(recorder, "_warm_seconds", lambda _: slowdown[-1])
            config, roles = roles_of("workload.steps=1", "workload.width=64", "parallel.cfg=2", "repeats=3")
        traced = Traced(config.layout, [role.trace for role in roles], False)
        intervals = sum(map(bool, roles[0].trace.compute_s))
        clusters = Cluster(probed, probed, 2), None
        return [latency_s(traced, one, case) / intervals for one in clusters for case in Case]

    assert forecast(1, 1, 1) == pytest.approx([2.7, 3, 3.3, 1, 1, 1], rel=1e-3)
    # With no probe to say how fast the ranks will be, the range takes in each speed that was seen.
    assert forecast(1, 4, 2) == pytest.approx([2.7, 3, 3.3, 1, 2, 4], rel=1e-3)
