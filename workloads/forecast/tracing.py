"""This module traces a point: it runs the real code of each distinct rank for a few steps, on one device."""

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
from workloads.forecast.trace import Boundary, Trace, abridge, cut_after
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
    """A Role is the trace of one rank. It stands for all ranks with the same stage and tensor sizes."""

    trace: Trace
    peak_memory_bytes: int | None
    columns: dict[str, Cell]
    grid: tuple[int, int, int]  # rows and columns of the image's tokens, and tokens of joint text


def trace_ranks(config: PointConfig[Any], alone: Rank) -> list[Role]:
    """Return the role of every rank, in order. `alone` describes this process as a world of one rank."""
    if config.workload.get("prompt_list"):  # only the first is timed
        config = config | {"workload": config.workload | {"prompt_list": None}}
    layout = config.layout
    shape = shape_of(layout)
    coordinates = itertools.product(*map(range, shape.values()))
    places = [dict(zip(shape, indices, strict=True)) for indices in coordinates]
    first = _play(config, alone, places[0])
    samples = shares(config.workload.batch_size, layout.data)

    @cache
    def token_sizes(*along: tuple[Axis, int]) -> Hashable:
        cpu = torch.device("cpu")
        return Tokens(FakeMesh(layout, places[0] | dict(along), cpu), *first.grid, cpu).sizes()

    def role_key(place: Place) -> Hashable:
        """Return a key that is equal for ranks that do the same work."""
        token_axes = [axis for axis in (Axis.ULYSSES, Axis.RING, Axis.PATCH) if axis in place]
        sizes = token_sizes(*((axis, place[axis]) for axis in token_axes))
        return place.get(Axis.PIPEFUSION), samples[place.get(Axis.DATA, 0)], sizes

    roles = {role_key(places[0]): first}
    for place in places:
        if role_key(place) not in roles:
            roles[role_key(place)] = _play(config, alone, place)
    return [roles[role_key(place)] for place in places]


def _play(config: PointConfig[Any], alone: Rank, place: Place) -> Role:
    """Build the workload as the rank at `place`, and trace it."""
    adaptive = skips.on_one_rank(config, alone)  # first, as it needs the device's memory
    machine.start_clean(alone.device, config.seed)
    mesh = FakeMesh(config.layout, place, alone.device)
    rank = replace(alone, mesh=mesh)
    recorder = mesh.recorder
    workload: Diffusion = locate(config.workload.target)(config, rank)

    denoiser = workload.denoiser
    columns = workload.tuning()
    plans = None
    if config.cache.on:
        plans = adaptive or skips.as_planned(denoiser)
        columns["forecast_blocks_run"] = skips.blocks_run(denoiser, plans)
    stands_for = _shorten(denoiser, plans)
    for phase in denoiser.phases:
        phase.program = _Announced(phase.program, recorder)

    # An unrecorded run gives the memory. It also gives a CUDA graph's time, which recording would inflate.
    graphed = workload.graphed
    plain = measure(workload.run, rank, 1, config.repeats if graphed else 1)
    peak = max(plain.peak_memory_bytes or 0, workload.graph_peak_bytes) or None

    recorded = partial(recorder.record, denoiser)
    if isinstance(workload.generate, Graphed):
        workload.generate = Graphed(recorded, mesh.traffic)
    else:
        workload.generate = recorded
        for phase in denoiser.phases:  # an existing graph of the blocks would replay without recording
            phase.block_ranges = type(phase.block_ranges)(phase.model, phase.attention)
    if graphed:
        workload.run()
    repeats, calibrations = [], []
    for _ in range(config.repeats):
        time_once(workload.run, rank)
        repeats.append(recorder.seconds(statistics.median(plain.latencies_s) if graphed else None))
        calibrations.append(recorder.calibration_s())
    calibration_s = None
    if not recorder.on_gpu:
        repeats, calibration_s = _at_one_speed(repeats, calibrations)

    pace = span_of(plain.latencies_s if graphed else list(map(sum, repeats)))
    trace = Trace(recorder.events, _typical(repeats), stands_for, _jitter(repeats), pace, calibration_s)
    tokens = denoiser.tokens
    return Role(trace, peak, columns, (tokens.rows, tokens.columns, tokens.text_shards[-1].stop))


def _shorten(denoiser: "Denoiser", cached: list[skips.Steps] | None) -> list[int]:
    """Cut each transformer's schedule to a few steps, and return how many real steps each one stands for."""
    phases, exact_steps = denoiser.phases, denoiser.exact_steps
    shortened = []
    stands_for: list[int] = []
    for number, phase in enumerate(phases):
        dense_steps = phase.attention.dense_steps
        if cached:
            dense_steps = cached[number].run_among_first(dense_steps)
            exact, keys = cached[number].abridged(phase.model.config.cache, dense_steps)
            phase.model.config = phase.model.config | {"cache": keys}
            counts = exact
        else:
            dense, sparse = cut_after(abridge(min(exact_steps, len(phase.steps))), dense_steps)
            exact = dense + sparse
            counts = exact + abridge(max(len(phase.steps) - exact_steps, 0))
        phase.attention.dense_steps = len(cut_after(counts, dense_steps)[0])
        denoiser.phases = [phase]
        denoiser.schedule(len(counts), len(exact))
        first = len(stands_for)
        shortened.append(replace(denoiser.phases[0], steps=range(first, first + len(counts))))
        stands_for += counts
    denoiser.phases = shortened
    denoiser.steps = len(stands_for)
    return stands_for


def _at_one_speed(
    repeats: list[list[float]], calibrations: list[list[float]]
) -> tuple[list[list[float]], Timings]:
    """Scale each interval to the CPU's median speed, and also return the calibration kernel's timings."""
    work = np.divide(repeats, calibrations)
    calibration_s = timings_of((np.sum(repeats, axis=1) / work.sum(axis=1)).tolist())
    return (work * calibration_s[Case.LIKELY]).tolist(), calibration_s


def _typical(repeats: list[list[float]]) -> list[float]:
    """Return each interval's median, which ignores a stall, scaled to add up to the median repeat."""
    medians = np.median(repeats, axis=0)
    return list(map(float, medians * np.median(np.sum(repeats, axis=1)) / medians.sum()))


def _jitter(repeats: list[list[float]]) -> list[float]:
    """Estimate each interval's standard deviation from its median deviation, which ignores a stall."""
    deviations = np.abs(np.subtract(repeats, np.median(repeats, axis=0)))
    return list(map(float, _MAD_TO_SIGMA * np.median(deviations, axis=0)))


@dataclass(frozen=True)
class _Announced:
    """An _Announced wraps a stage's program, and tells the recorder where each step begins."""

    program: Iterable[Action]
    recorder: Recorder

    def __iter__(self) -> Iterator[Action]:
        for action in self.program:
            if action.verb == "compute" and not action.work.patch:
                self.recorder.note(Boundary())
            yield action
