"""Runs the real program of each distinct rank of a point, for a few steps, on this device."""

import itertools
import statistics
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from parallel.layout import Axis, shares
from parallel.mesh import shape_of
from parallel.schedule import Action
from parallel.tokens import Tokens
from results.store.records import Cell
from workloads.base import Rank
from workloads.config import PointConfig
from workloads.forecast import skips
from workloads.forecast.cases import Case, Timings, span_of, timings_of
from workloads.forecast.fake_mesh import FakeMesh
from workloads.forecast.recorder import Recorder
from workloads.forecast.trace import Boundary, Trace, abridge
from workloads.runtime import machine
from workloads.runtime.timer import measure, time_once
from workloads.runtime.tuning import Graphed
from workloads.spec import locate

if TYPE_CHECKING:  # ranks of other workloads should not import diffusers
    from workloads.diffusion.engine.denoise import Denoiser
    from workloads.diffusion.workload import Diffusion

_MAD_TO_SIGMA = 1.4826  # for a normal distribution

Place = dict[Axis, int]  # a rank's index along each axis


@dataclass(frozen=True)
class Role:
    """What one rank was seen to do. It stands for all whose stage and sizes are the same."""

    trace: Trace
    peak_memory_bytes: int | None
    columns: dict[str, Cell]
    grid: tuple[int, int, int]  # rows and columns of the image's tokens, and tokens of joint text


def trace_ranks(config: PointConfig[Any], alone: Rank) -> list[Role]:
    """The role of every rank, in order. `alone` is this process, as a world of one."""
    if config.workload.get("prompt_list"):  # only the first is timed
        config = config | {"workload": config.workload | {"prompt_list": None}}
    layout = config.layout
    shape = shape_of(layout)
    places = [dict(zip(shape, at, strict=True)) for at in itertools.product(*map(range, shape.values()))]
    first = _play(config, alone, places[0])
    samples = shares(config.workload.batch_size, layout.data)

    @cache
    def token_sizes(*along: tuple[Axis, int]) -> Hashable:
        cpu = torch.device("cpu")
        return Tokens(FakeMesh(layout, places[0] | dict(along), cpu), *first.grid, cpu).sizes()

    def part(place: Place) -> Hashable:
        sizes = token_sizes(
            *((axis, place[axis]) for axis in (Axis.ULYSSES, Axis.RING, Axis.PATCH) if axis in place)
        )
        return place.get(Axis.PIPEFUSION), samples[place.get(Axis.DATA, 0)], sizes

    roles = {part(places[0]): first}
    for place in places:
        if part(place) not in roles:
            roles[part(place)] = _play(config, alone, place)
    return [roles[part(place)] for place in places]


def _play(config: PointConfig[Any], alone: Rank, place: Place) -> Role:
    adaptive = skips.on_one_rank(config, alone)  # first, as it needs the device's memory
    machine.start_clean(alone.device, config.seed)
    mesh = FakeMesh(config.layout, place, alone.device)
    rank, recorder = replace(alone, mesh=mesh), mesh.recorder
    workload: Diffusion = locate(config.workload.target)(config, rank)

    denoiser, columns, plans = workload.denoiser, workload.tuning(), None
    if config.cache.on:
        plans = adaptive or skips.as_planned(denoiser)
        columns["forecast_blocks_run"] = skips.blocks_run(denoiser, plans)
    stands_for = _shorten(denoiser, plans)
    for phase in denoiser.phases:
        phase.program = _Announced(phase.program, recorder)

    # As a real rank runs it, for its memory. A graph is also timed so: the recorder's readings slow it down.
    graphed = workload.graphed
    plain = measure(workload.run, rank, 1, config.repeats if graphed else 1)
    peak = max(plain.peak_memory_bytes or 0, workload.graph_peak_bytes) or None

    recorded = partial(recorder.record, denoiser)
    if isinstance(workload.generate, Graphed):
        workload.generate = Graphed(recorded, mesh.traffic)
    else:
        workload.generate = recorded
        for phase in denoiser.phases:  # a graph of the blocks alone would replay their transfers unseen
            phase.block_ranges = type(phase.block_ranges)(phase.model, mesh.traffic)
    if graphed:
        workload.run()
    repeats, beside = [], []
    for _ in range(config.repeats):
        time_once(workload.run, rank)
        repeats.append(recorder.seconds(statistics.median(plain.latencies_s) if graphed else None))
        beside.append(recorder.yardstick_s())
    repeats, yardstick_s = (repeats, None) if recorder.on_gpu else at_one_speed(repeats, beside)

    pace = span_of(plain.latencies_s if graphed else list(map(sum, repeats)))
    trace = Trace(recorder.events, _typical(repeats), stands_for, _jitter(repeats), pace, yardstick_s)
    tokens = denoiser.tokens
    return Role(trace, peak, columns, (tokens.rows, tokens.columns, tokens.text_shards[-1].stop))


def _shorten(denoiser: "Denoiser", cached: list[skips.Steps] | None) -> list[int]:
    """Leave each transformer a few of its steps. Returns how many each of those stands for."""
    phases, exact_steps, shortened, stands_for = denoiser.phases, denoiser.exact_steps, [], list[int]()
    for number, phase in enumerate(phases):
        if cached:
            exact, keys = cached[number].abridged(phase.model.config.cache)
            phase.model.config, own = phase.model.config | {"cache": keys}, exact
        else:
            exact = abridge(min(exact_steps, len(phase.steps)))
            own = exact + abridge(max(len(phase.steps) - exact_steps, 0))
        denoiser.phases = [phase]
        denoiser.schedule(len(own), len(exact))
        shortened.append(replace(denoiser.phases[0], steps=range(len(stands_for), len(stands_for + own))))
        stands_for += own
    denoiser.phases, denoiser.steps = shortened, len(stands_for)
    return stands_for


def at_one_speed(repeats: list[list[float]], beside: list[list[float]]) -> tuple[list[list[float]], Timings]:
    """Each stretch as if the yardstick beside it had taken its median time, and the yardstick's timings."""
    work = np.divide(repeats, beside)
    yardstick_s = timings_of((np.sum(repeats, axis=1) / work.sum(axis=1)).tolist())
    return (work * yardstick_s[Case.LIKELY]).tolist(), yardstick_s


def _typical(repeats: list[list[float]]) -> list[float]:
    """Each stretch's median, so that one stall does not count, scaled to add up to the median repeat."""
    medians = np.median(repeats, axis=0)
    return list(map(float, medians * np.median(np.sum(repeats, axis=1)) / medians.sum()))


def _jitter(repeats: list[list[float]]) -> list[float]:
    """Each stretch's standard deviation, judged by its median deviation for the same reason."""
    deviations = np.abs(np.subtract(repeats, np.median(repeats, axis=0)))
    return list(map(float, _MAD_TO_SIGMA * np.median(deviations, axis=0)))


@dataclass(frozen=True)
class _Announced:
    """A stage's program that tells the recorder where each step begins."""

    program: Iterable[Action]
    recorder: Recorder

    def __iter__(self) -> Iterator[Action]:
        for action in self.program:
            if action.verb == "compute" and not action.work.patch:
                self.recorder.note(Boundary())
            yield action
