"""This module is the main loop of a rank's process, which runs a job's points one after another."""

import math
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from parallel.mesh import Mesh
from results.store import origin
from results.store.code import combined
from results.store.feed import Feed
from results.store.files import atomically
from results.store.folder import SweepFolder
from results.store.records import Cell, Point, RankRecord, Status
from results.store.secrets import Secrets
from results.tables.stats import slowest, widened
from workloads import memory
from workloads.base import Rank, Shelf, Workload, Wrong
from workloads.registry import config_of, spec_of
from workloads.runtime import contents, failures, fingerprint, freezes, logs, machine, nccl
from workloads.runtime.agent_link import Link
from workloads.runtime.interference import Interference
from workloads.runtime.profiling import profile
from workloads.runtime.timer import measure
from workloads.spec import locate

# The fork server imports this module before any of the user's, and its ranks inherit what it has noted.
_IMPORTS = fingerprint.Imports()


def main(
    path: str,
    points: list[Point],
    agent: socket.socket,
    watch: freezes.Watch | None = None,
    interference: Interference | None = None,
    feed: Feed | None = None,
) -> NoReturn:
    """Run a job's points in turn, and then those that `feed` brings.

    After an error the ranks may be out of step, so the process ends and the agent starts new ones.
    """
    folder = SweepFolder(path)
    index = int(os.environ["RANK"])
    shelf = Shelf()
    link = Link(agent, index)
    place = None
    freezes.follow(watch)
    interference = interference or Interference()
    later = chain.from_iterable(feed.batches(folder)) if feed else ()
    for number, point in enumerate(chain(points, later), 1):
        link.tell(begun=number)
        point = replace(point, config=folder.secrets.reveal(point.config))
        record = RankRecord(index, socket.gethostname(), time.time())
        record.commit, record.slurm_job_id = origin.inherited_commit(), origin.current_slurm_job()
        try:
            folder.write_record(point.id, record)
            logs.redirect(folder.log(point.id, index), folder.secrets)
            place = place or machine.join(point, spec_of(point.config).STARTS_PROGRAM)
            link.device = place.device
            record = replace(record, device=place.name, shared=place.shared, bus_id=place.hardware.bus_id)
            record.environment = place.hardware.environment
            folder.write_record(point.id, record)
            run = locate(point.traits.program) if point.traits.program else run_point
            modules = _modules_of(point)
            _IMPORTS.declare(modules)
            interference.watch_gpu(record.bus_id)
            inputs = _input_digests(point) if index == 0 else {}
            start = time.monotonic()
            done = run(folder, point, record, place, shelf)
            done.neighbours = interference.neighbours(start)
            done.strangers = interference.other_processes(record.bus_id, start)
            done.code = combined([done.code, _IMPORTS.code(modules), inputs])
            logs.flush()
            folder.write_record(point.id, done)
        except (Exception, SystemExit) as error:
            _give_up(error, record, link, folder.secrets, partial(folder.write_record, point.id))
        link.tell(saved=number)
        try:
            # No rank may start the next point, and perhaps die in it, before this one is on disk.
            dist.barrier(place.control)
        except RuntimeError as error:  # a peer has died, which does not undo this rank's record
            _give_up(error, record, link, folder.secrets, lambda _: None)
    link.tell(begun=number + 1)
    memory.release()  # a live CUDA graph would keep its communicator from closing
    dist.destroy_process_group()
    logs.flush()
    os._exit(0)  # a thread that a workload left running must not hold the job


def run_point(
    folder: SweepFolder, point: Point, record: RankRecord, place: machine.Place, shelf: Shelf
) -> RankRecord:
    """Build, time and check one point on this rank, and return the rank's finished record."""
    config = config_of(point)
    started = time.perf_counter()
    shelf.get("compiled", spec_of(config).compiled_key(config) or point.id, machine.forget_compiled)
    machine.start_clean(place.device, config.seed)
    rank = Rank(
        index=record.rank,
        world_size=point.n_gpus,
        device=place.device,
        dtype=getattr(torch, config.dtype),
        mesh=Mesh(config.layout, place.device.type, place.groups),
        control=place.control,
        shelf=shelf,
        directory=folder.point_dir(point.id),
    )
    workload_class = locate(config.workload.target)
    is_typed = getattr(workload_class, "TYPED", False)
    workload: Workload[Any] = workload_class(config if is_typed else point.config, rank)
    plain = _plain_outputs(workload) if point.n_gpus == 1 else {}
    memory.release()
    setup_s = time.perf_counter() - started

    timing = measure(workload.run, rank, config.warmup_runs, config.repeats)
    frozen = freezes.check(point.id, max(rank.gather(timing.frozen_s)))

    outputs = {name: _portable(tensor) for name, tensor in workload.outputs().items()}
    rounding = workload.rounding()
    if outputs and rank.index == 0:
        with atomically(folder.output(point.id)) as scratch:
            scratch.write_bytes(save(outputs))
    judged = [name for name, tolerance in point.tolerances.items() if tolerance is not None]
    on_rank_0 = rank.broadcast({name: outputs[name] for name in judged if name in outputs})
    columns = workload.columns(slowest(rank.gather(timing.latencies_s)))
    columns |= {f"{name}_rounding": moved for name, moved in rounding.items()}
    columns |= _check_tuning(widened(point.tolerances, rounding), outputs, plain)
    if config.profile:
        columns |= profile(workload.run, rank)
    unseen = not place.hardware.gpus and machine.unseen_gpus(config)
    warnings = [f"ran on the CPU: {unseen}" if unseen else "", frozen, *workload.warnings()]
    saved = {name: allowed if point.exact else None for name, allowed in workload.saved_tolerances().items()}
    return replace(
        record,
        status=Status.OK,
        reason="; ".join(filter(None, warnings)),
        setup_s=setup_s,
        warmup_s=timing.warmup_s,
        latencies_s=timing.latencies_s,
        peak_memory_bytes=max(timing.peak_memory_bytes or 0, workload.graph_peak_bytes) or None,
        device_memory_bytes=timing.device_memory_bytes,
        transports=_transports(rank, place, folder.log(point.id, rank.index)),
        sent_bytes=workload.sent_bytes(timing.sent_bytes),
        weight_bytes=workload.weight_bytes,
        finite=all(bool(tensor.isfinite().all()) for tensor in outputs.values()),
        disagreement=max((_distance(outputs[name], on_rank_0[name]) for name in on_rank_0), default=0.0),
        columns=columns,
        tables=workload.tables(),
        report=workload.report(),
        code=workload.fingerprints(),
        tolerances=saved,
        rounding=rounding,
        conditions=machine.conditions(config, spec_of(config).STARTS_PROGRAM) if rank.index == 0 else {},
        ended=time.time(),
    )


def _modules_of(point: Point) -> list[str]:
    """Return the modules that hold the point's spec and its entry points."""
    spec = spec_of(point.config)
    return [spec.__module__, *(code.path.rpartition(".")[0] for code in spec.user_code(config_of(point)))]


def _input_digests(point: Point) -> dict[str, str]:
    files = spec_of(point.config).input_files(config_of(point))
    return {name: contents.digest(path) for name, path in files.items()}


def _plain_outputs(workload: Workload) -> dict[str, Tensor]:
    try:
        return {name: _portable(tensor) for name, tensor in workload.plain_outputs().items()}
    except torch.OutOfMemoryError:  # fused kernels need less, so the point itself may fit
        print("The plain path does not fit in memory, so the tuned path is not checked against it")
        return {}


def _check_tuning(
    tolerances: dict[str, float | None], outputs: dict[str, Tensor], plain: dict[str, Tensor]
) -> dict[str, Cell]:
    """Compare the optimised outputs with the plain ones, and return the error as a column.

    Raise `Wrong` if an error is beyond its tolerance.
    """
    errors = {name: _distance(outputs[name], plain[name]) for name in plain}
    for name, error in errors.items():
        tolerance = tolerances.get(name)
        if tolerance is not None and error > tolerance:
            raise Wrong(
                f"{name} on the tuned path differs from the plain path's by {error:.1e}; "
                f"the tolerance is {tolerance:.2g}"
            )
    return {"plain_rel_error": max(errors.values())} if errors else {}


def _transports(rank: Rank, place: machine.Place, log: Path) -> list[str]:
    """Return the names of the transports over which this rank reaches its peers."""
    if rank.world_size == 1:
        return []
    if not place.hardware.gpus:
        return ["gloo"]
    # NCCL logs a connection only as it makes it, which may have been in an earlier point of this layout.
    seen: set[str] = rank.shelf.get("transports", str(rank.mesh.layout.degrees), set)
    logs.flush()
    seen |= nccl.transports(log)
    return sorted(seen)


def _portable(tensor: Tensor) -> Tensor:
    """Return a CPU copy of a tensor. Floats become float32, as the merge's NumPy has no bfloat16."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def _distance(ours: Tensor, theirs: Tensor) -> float:
    """Return the relative error of `ours` against `theirs`."""
    if ours.shape != theirs.shape:
        return sys.float_info.max
    distance = float((ours.double() - theirs).norm() / theirs.double().norm().clamp_min(1e-30))
    return distance if math.isfinite(distance) else 0.0  # the record's `finite` field reports NaN


def _give_up(
    error: BaseException, record: RankRecord, link: Link, secrets: Secrets, save: Callable[[RankRecord], None]
) -> NoReturn:
    """Record an error, report it to the agent, and end this process."""
    try:
        status, reason = failures.classify(error, record.rank)
        reason = secrets.mask_message(reason)  # first, since shortening could leave half of a secret
        reason = failures.shortened(reason)
        record = replace(record, status=status, reason=reason, ended=time.time())
        with suppress(OSError):  # the error may be that the disk is full
            traceback.print_exception(error)
            save(record)
            logs.flush()
        link.tell(status=status, reason=record.reason, ended=record.ended)
    finally:
        os._exit(1)  # a clean exit would wait for collectives that will never end
