"""This module implements `launcher=forecast`: it finds and stores the links' speeds, and runs the points."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from launcher.backends import local, measured_links
from launcher.backends.base import Launch
from launcher.monitor.progress import Monitor
from launcher.planning.jobs import Job
from results.store.files import write_json
from results.store.folder import SweepFolder
from results.store.records import Point
from workloads.config import PointConfig
from workloads.forecast import published
from workloads.forecast.links import PROFILES, Link, Profile, site_key, stored_sites
from workloads.forecast.spec import ForecastSchema
from workloads.registry import config_of
from workloads.spec import BadInput

_GPUS_PER_NODE = 8


class Forecast(local.Local):
    def preview(self, points: list[Point], isolate: bool) -> Launch:
        check(points)
        return super().preview(points, isolate)

    def prepare(
        self, points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None
    ) -> Launch:
        launch = super().prepare(points, isolate, detach, resumed)
        check(points, resumed)
        return replace(launch, start=run)


def check(points: list[Point], folder: SweepFolder | None = None) -> None:
    """Raise `BadInput` if the speed of a link is not given, stored in `folder`, or measurable here."""
    for config in _unpriced(points, folder).values():
        site = ForecastSchema.of(config.launcher)
        link, _, _ = _given(site.link, site.network, folder.plan.directory if folder else "")
        if not (link or _can_measure(config) or _published_link(config)):
            raise BadInput(
                "this machine has only one device, so it has no link to measure: name one with "
                f"launcher.link= ({', '.join(PROFILES)}, or the folder of a probe sweep)"
            )


def run(monitor: Monitor, jobs: list[Job], start: Callable[[Monitor, list[Job]], None] = local.run) -> None:
    """Store the speeds of the links that the jobs' points need, and then start the jobs."""
    folder, points = monitor.folder, [point for job in jobs for point in job.points]
    sites = _stored(folder)
    for key, config in _unpriced(points, folder).items():
        sites[key] = asdict(_site(monitor, config))
        write_json(folder.links_file, {"sites": sites})
    start(monitor, jobs)


@dataclass(frozen=True)
class _Site:
    link: Link
    network: Link
    gpus_per_node: int


def _stored(folder: SweepFolder | None) -> dict[str, Any]:
    return stored_sites(folder) if folder else {}


def _unpriced(points: list[Point], folder: SweepFolder | None) -> dict[str, PointConfig[Any]]:
    """Return a config for each site whose links the points need and the folder has not stored."""
    configs = [config_of(point) for point in points if point.n_gpus > 1]
    wanted = {site_key(config): config for config in configs}
    stored = _stored(folder)
    return {key: config for key, config in wanted.items() if key not in stored}


def _site(monitor: Monitor, config: PointConfig[Any]) -> _Site:
    site = ForecastSchema.of(config.launcher)
    link, network, probed_per_node = _given(site.link, site.network, monitor.folder.plan.directory)
    if link is None and not _can_measure(config):
        link = _published_link(config)
        if link:
            monitor.listener.say(f"Taking launcher.link={link.name}, the usual link of this machine's GPU")
    if link is None:
        monitor.listener.say("Measuring this machine's links, as launcher.link names none")
        monitor.poll()  # so that results.csv is there meanwhile
        link = measured_links.measure(monitor.folder, config)
    if network is None:
        network = link if isinstance(link, Profile) and link.joins_nodes else PROFILES["infiniband"]
    return _Site(link, network, site.gpus_per_node or probed_per_node or _GPUS_PER_NODE)


def _can_measure(config: PointConfig[Any]) -> bool:
    return measured_links.devices(config.device, config.threads) > 1


def _published_link(config: PointConfig[Any]) -> Link | None:
    names = measured_links.gpu_names(config.device)
    return PROFILES.get(published.name_for(names[0]) or "") if names else None


def _given(
    link: str | None, network: str | None, directory: str
) -> tuple[Link | None, Link | None, int | None]:
    """Return the link and the network that two keys name, and the GPUs per node if a probe crossed nodes."""
    within: Link | None = PROFILES.get(link or "")
    between: Link | None = PROFILES.get(network or "")
    per_node = None
    if link and not within:
        probe = measured_links.read("launcher.link", link, directory)
        within = probe.within or probe.between
        between = between or probe.between
        per_node = probe.per_node
    if network and network not in PROFILES:
        probe = measured_links.read("launcher.network", network, directory)
        if probe.between is None:
            raise BadInput(f"launcher.network={network} probed one node only; probe two or more")
        between, per_node = probe.between, probe.per_node
    return within, between, per_node
