"""This module runs a job's points on a Slurm node. It finds the other nodes, and requeues the job in time."""

import os
import re
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace

from launcher.node.relaunch import claim, run_points
from launcher.node.rendezvous import Nodes, PeerLost
from launcher.slurm import client, requeue
from launcher.slurm.keys import SlurmSchema
from launcher.slurm.submitit_internals import TaskPlace, task_place
from results.store.folder import SweepFolder
from results.store.records import Ending, JobKind, JobRecord, Point, Status
from results.store.state import read_state
from workloads.registry import config_of

_FAILS_JOB = (Status.FAILED, Status.TIMEOUT, Status.WRONG)


def run(folder: SweepFolder, job: JobRecord, points: list[Point]) -> int:
    """Run this node's part of the points, and return the runner's exit status."""
    slurm, site = task_place(), SlurmSchema.of(config_of(points[0]).launcher)
    nodes = Nodes(_names(slurm, job.nodes), slurm.index, site.connect_timeout)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    watched = nodes.leads and job.kind == JobKind.BATCH
    if watched and job.unanswered:  # Slurm may have forgotten this job by the time that anyone looks for it
        folder.write_job(replace(job, slurm_id=slurm.job_id.partition("_")[0]))
    given = points if nodes.leads else []
    points = claim(folder, job, given) if given else []
    # A failure from before a requeue still counts.
    failed = any(read_state(folder, point).status in _FAILS_JOB for point in given)
    too_often = Ending(
        Status.CANCELLED, f"Slurm job {slurm.job_id} used up launcher.max_requeues={site.max_requeues}"
    )
    if watched and points and restarts > site.max_requeues:
        return _give_up(folder, points, too_often)

    try:
        if nodes.size > 1:
            address_file = f".leader-{slurm.raw_job_id}.{restarts}.{os.environ['SLURM_STEP_ID']}.json"
            nodes.meet(folder.job_dir(job.name) / address_file, _node_address() if nodes.leads else "")
        out_of_time = requeue.Clock(slurm.job_id) if watched else lambda: False
        clean, left = run_points(folder, points, nodes, out_of_time)
    except PeerLost as lost:
        return _lose_peer(folder, points, lost)
    nodes.part()
    if not (nodes.leads and left):
        return 0 if clean and not failed else 1

    if restarts >= site.max_requeues:
        return _give_up(
            folder, left, Ending(Status.CANCELLED, f"{too_often.reason}, and is at its time limit")
        )
    try:
        requeue.request()
    except client.SlurmError as error:
        reason = f"Slurm job {slurm.job_id} is at its time limit, and cannot be requeued: {error}"
        return _give_up(folder, left, Ending(Status.CANCELLED, reason))
    return 1


def _lose_peer(folder: SweepFolder, points: list[Point], lost: PeerLost) -> int:
    """Fail the points that a silent node has interrupted, and return the runner's exit status."""
    time.sleep(3)  # if Slurm is ending the job, it ends this node meanwhile, and no point is blamed
    left = [point for point in points if not read_state(folder, point).final]
    hit = [point for point in left if folder.started(point.id)] or left
    return _give_up(folder, hit, Ending(Status.FAILED, str(lost), lost_node=True))


def _give_up(folder: SweepFolder, points: list[Point], ending: Ending) -> int:
    """Give each of the points this ending, and return the runner's exit status."""
    print(f"error: {ending.reason}", file=sys.stderr)
    for point in points:
        folder.write_ending(point.id, ending)
    return 1


def _names(slurm: TaskPlace, nodes: int) -> list[str]:
    """Return the nodes' names for messages, or their numbers if the step has only some of the job's nodes."""
    names = slurm.hostnames
    return names if len(names) == nodes else [str(index) for index in range(nodes)]


def _node_address() -> str:
    """Return the address at which other nodes reach this one.

    A node's name need not resolve, so this prefers its NodeAddr, which Slurm itself uses.
    """
    with suppress(client.SlurmError):  # a container may lack Slurm's commands
        node = client.ask("scontrol", "show", "node", os.environ["SLURMD_NODENAME"])
        if found := re.search(r"NodeAddr=(\S+)", node):
            return found[1]
    return socket.gethostname()
