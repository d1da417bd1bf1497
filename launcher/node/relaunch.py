"""A job's points, in turn on warm ranks. One that kills them costs only itself: the rest get new ones."""

from collections import Counter
from collections.abc import Callable

from launcher.node import agent, diagnosis
from launcher.node.rendezvous import Nodes
from results.store.files import has_room
from results.store.folder import SweepFolder
from results.store.records import Ending, JobRecord, Point, Status
from results.store.state import read_state
from workloads.registry import config_of
from workloads.runtime.interference import Presence

_RERUNS = 2  # of a point whose ranks were frozen


class DiskFull(Exception):
    """Every further point would fail for the same reason."""


def run_local_tasks(folder: SweepFolder, tasks: list[list[Point]]) -> int:
    """Run the tasks one after another on this machine, and return the runner's exit status."""
    clean = [run_points(folder, task, Nodes(), neighbours=Presence())[0] for task in tasks]
    return 0 if all(clean) else 1


def run_points(
    folder: SweepFolder,
    points: list[Point],
    nodes: Nodes,
    out_of_time: Callable[[], bool] = lambda: False,
    neighbours: Presence | None = None,
) -> tuple[bool, list[Point]]:
    """Whether no point failed, and the points that there was no time for.

    The leader's `points` count, and only the leader writes endings or returns anything of interest.
    """
    by_id = {point.id: point for point in folder.plan.points}
    clean, whole_limit, reruns = True, True, Counter[str]()
    while ids := nodes.gather([] if out_of_time() else [point.id for point in points])[0]:
        points = [by_id[point] for point in ids]
        last_tries = nodes.gather([point for point in reruns if reruns[point] == _RERUNS])[0]
        outcome = agent.launch(folder, points, nodes, out_of_time, last_tries, neighbours)
        folder.require()
        why, reports = outcome.why, outcome.reports
        done = min(report.saved for report in reports)
        points, whole_limit = points[done:], whole_limit and not done
        # Ranks that die between two points cost neither.
        if not (nodes.leads and points) or (done and all(report.begun == done for report in reports)):
            continue
        folder.require_runner_of(points[0].id)
        # Nor is it this point's fault if the time was used up by an earlier one.
        if (why == agent.TIME_LIMIT and not whole_limit) or (why == agent.TIMEOUT and done > outcome.at):
            folder.set_aside(points[0].id)
            continue
        # A freeze spoils timings, and may also run out a script's own timeouts, or another node's.
        if outcome.frozen and why != agent.TIME_LIMIT and points[0].id not in last_tries:
            reruns[points[0].id] += 1
            whole_limit = False
            folder.set_aside(points[0].id)
            continue
        stopped, points, whole_limit = points[0], points[1:], False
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
    """The points that are still this job's to run. A requeued job finds some done, and one half done."""
    owners = folder.owners()
    ours = [p for p in points if owners[p.id][0].name == job.name and is_owed(folder, p)]
    for point in ours:
        folder.set_aside(point.id)
    return ours


def is_owed(folder: SweepFolder, point: Point) -> bool:
    """Whether a point has no result yet, or only lost a node in an earlier start of its job."""
    state = read_state(folder, point)
    return not state.final or state.lost_node
