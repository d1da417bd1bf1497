"""This module runs a job's points in turn on warm ranks, and starts new ranks after a point kills them."""

from collections import Counter
from collections.abc import Callable
from typing import NoReturn

from launcher.node import agent, diagnosis
from launcher.node.rendezvous import Nodes
from results.store.feed import Feed
from results.store.files import has_room
from results.store.folder import SweepFolder
from results.store.records import Ending, JobRecord, Point, Status
from results.store.state import read_state
from workloads.registry import config_of
from workloads.runtime.interference import Presence

_RERUNS = 2  # how often a point runs again because its ranks were frozen


class DiskFull(Exception):
    """The disk is full, so every further point would fail too."""


def run_local_tasks(folder: SweepFolder, tasks: list[list[Point]]) -> int:
    """Run the tasks one after another on this machine, and return the runner's exit status."""
    clean = [run_points(folder, task, Nodes(), neighbours=Presence())[0] for task in tasks]
    return 0 if all(clean) else 1


def run_open_job(folder: SweepFolder, job: JobRecord) -> NoReturn:
    """Run a job's points as the launcher adds them, until the launcher ends this process."""
    task = 0
    while True:
        feed = Feed(job.name, task)
        for points in feed.batches(folder):
            run_points(folder, points, Nodes(), neighbours=Presence(), feed=feed)
        task += 1


def run_points(
    folder: SweepFolder,
    points: list[Point],
    nodes: Nodes,
    out_of_time: Callable[[], bool] = lambda: False,
    neighbours: Presence | None = None,
    feed: Feed | None = None,
) -> tuple[bool, list[Point]]:
    """Run the points. Return whether none failed, and the points for which there was no time.

    Every node calls this, but only the leader's `points` and return value count, and only it writes endings.
    With a `feed`, the ranks go on to the points that it brings.
    """
    clean = True
    had_whole_time_limit = True  # whether the running point is the first since the job started
    reruns = Counter[str]()
    while ids := nodes.gather([] if out_of_time() else [point.id for point in points])[0]:
        by_id = {point.id: point for point in folder.plan.points}
        points = [by_id[point] for point in ids]
        last_tries = nodes.gather([point for point in reruns if reruns[point] == _RERUNS])[0]
        outcome = agent.launch(folder, points, nodes, out_of_time, last_tries, neighbours, feed)
        folder.require()
        why, reports = outcome.why, outcome.reports
        done = min(report.saved for report in reports)
        points = points[done:]
        if done:
            had_whole_time_limit = False
        stopped_between_points = done > 0 and all(report.begun == done for report in reports)
        if not nodes.leads or not points or stopped_between_points:
            continue
        folder.require_runner_of(points[0].id)
        # The point is not at fault if an earlier one used up the time.
        started_late = why == agent.TIME_LIMIT and not had_whole_time_limit
        earlier_timed_out = why == agent.TIMEOUT and done > outcome.at
        if started_late or earlier_timed_out:
            folder.set_aside(points[0].id)
            continue
        # A freeze spoils timings, and may also trigger a timeout in a script or on another node.
        if outcome.frozen and why != agent.TIME_LIMIT and points[0].id not in last_tries:
            reruns[points[0].id] += 1
            had_whole_time_limit = False
            folder.set_aside(points[0].id)
            continue
        stopped, *points = points
        had_whole_time_limit = False
        ending = _ending(why, reports, stopped)
        full = not has_room(folder.path)
        folder.write_ending(stopped.id, ending)
        if full:
            raise DiskFull
        clean = clean and ending.status in (Status.SKIPPED, Status.OOM)
    return clean, points


def _ending(why: str, reports: list[diagnosis.Report], point: Point) -> Ending:
    if why == agent.TIMEOUT:
        return diagnosis.hang(reports, f"timeout={config_of(point).timeout:g} s")
    if why == agent.TIME_LIMIT:
        return diagnosis.hang(reports, "the job's time limit")
    return diagnosis.crash(reports)


def claim(folder: SweepFolder, job: JobRecord, points: list[Point]) -> list[Point]:
    """Return the points that this job must still run, and set aside what an earlier start left half done."""
    owners = folder.owners()
    ours = [p for p in points if owners[p.id][0].name == job.name and is_owed(folder, p)]
    for point in ours:
        folder.set_aside(point.id)
    return ours


def is_owed(folder: SweepFolder, point: Point) -> bool:
    """Return whether a point has no result yet, or failed only because its job lost a node."""
    state = read_state(folder, point)
    return not state.final or state.lost_node
