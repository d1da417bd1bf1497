"""This module implements `launcher=slurm` on the login node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from launcher.backends import forecast
from launcher.backends.base import Backend, Launch
from launcher.monitor.progress import Monitor
from launcher.planning import jobs
from launcher.slurm import arrays, batch, client, closing, memory, queue
from launcher.slurm.allocation import Allocation
from results.store import copies
from results.store.folder import SweepFolder
from results.store.records import Point
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput


class Slurm(Backend):
    name = "Slurm"

    def check(self, folder: SweepFolder, detach: bool) -> None:
        batch.check_path(str(folder.path))

    def preview(self, points: list[Point], isolate: bool) -> Launch:
        packed = arrays.pack(jobs.group(points, isolate))
        return Launch(packed, batch.show)

    def prepare(
        self, points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None
    ) -> Launch:
        launch = self._launch(jobs.group(points, isolate), detach)
        if any(point.forecast for point in points):  # only `tune` makes forecasts here
            return replace(launch, start=partial(forecast.run, start=launch.start))
        return launch

    def _launch(self, grouped: list[jobs.Job], detach: bool) -> Launch:
        if not grouped:
            return Launch([], batch.submit, detach)
        try:
            client.config()
        except client.SlurmError as error:
            raise BadInput(f"launcher=slurm, but {error}; dry_run=true needs no Slurm") from None
        if allocation := Allocation.find(arrays.site_of(grouped[0]).in_allocation):
            return Launch(grouped, allocation.run, notes=allocation.check(grouped, detach))
        for point in (point for job in grouped for point in job.points if point.config.get("offload")):
            spec_of(point.config).fetch(config_of(point))  # its memory may be estimated from the files
        sized, notes = memory.request(arrays.pack(grouped))
        return Launch(sized, batch.submit, detach, notes)

    def follow(self, monitor: Monitor) -> None:
        queue.follow(monitor)

    def leave(self, monitor: Monitor) -> None:
        try:
            job_id = closing.submit(monitor.folder)
        except client.SlurmError as error:
            monitor.listener.note(
                f"Slurm did not take the job that completes the CSV files ({error}). The sweep's last job "
                "still writes them, unless it dies or never starts; `shardsweep status` then does."
            )
            return
        if job_id:
            monitor.listener.say(
                f"Submitted closing job {job_id}: it writes the CSV files if the last job cannot"
            )

    def queued(self, folder: SweepFolder) -> list[queue.Task]:
        return queue.submitted(folder)

    def look_up(self, folder: SweepFolder, settle: bool) -> list[queue.Task]:
        queue.recover_unanswered(folder, tidy=settle)
        tasks = queue.submitted(folder)
        return queue.settle(folder, tasks) if settle else queue.look_up(tasks)

    def cancel(self, folder: SweepFolder, settle: bool, spare: Sequence[str] = ()) -> list[str]:
        queue.recover_unanswered(folder, tidy=True)
        tasks = queue.submitted(folder)
        closing.cancel(folder, copies.jobs_writing_here(folder))  # first, or it would start as they end
        ids = queue.cancel(tasks)
        if settle:
            queue.settle(folder, [task for task in tasks if task.id not in (*ids, *spare)])
        return ids
