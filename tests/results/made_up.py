"""Sweep folders with a real plan and made-up records, for what no small machine can run."""

import time
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from results.store.folder import SweepFolder
from results.store.records import Ending, RankRecord
from results.tables.merge import Merge
from tests.support import plan

CARD = 80 * 10**9

_plan = cache(plan)


class MadeUp:
    """Points are named by their id less its number, and by labels where that is not enough."""

    def __init__(self, path, *overrides, edit=None, weights="trained"):
        planned = deepcopy(_plan(*overrides))
        points = [replace(point, weights=weights or point.weights) for point in planned.points]
        planned = replace(planned, points=points, command=["-m", *overrides])
        for point in planned.points if edit else ():
            edit(point.config)
        self.folder = SweepFolder.create(path, planned)
        self.path, self.points = self.folder.path, planned.points

    @classmethod
    def of(cls, folder):
        """For a folder that is there already."""
        sweep = cls.__new__(cls)
        sweep.folder, sweep.path, sweep.points = folder, folder.path, folder.plan.points
        return sweep

    def point(self, slug, where=None):
        [point] = [
            point
            for point in self.points
            if slug in (point.id, point.id.partition("-")[2])
            and (where or {}).items() <= point.labels.items()
        ]
        return point

    def finish(self, slug, seconds, where=None, *, spread=0.01, error=0.0, picture=None, lag=None, **fields):
        """Five repeats within `spread` of `seconds`. `lag` multiplies the times of some ranks."""
        point = self.point(slug, where)
        directory = self.folder.point_dir(point.id)
        directory.mkdir(parents=True)
        if picture is not None:
            Image.fromarray(np.asarray(picture, np.uint8)).save(directory / "image.png")
            fields["columns"] = fields.get("columns", {}) | {"image": f"points/{point.id}/image.png"}
        for rank in range(point.n_gpus):
            times = seconds * (lag or {}).get(rank, 1) * np.linspace(1 - spread, 1 + spread, 5)
            record = {
                "status": "ok",
                "device": "Card",
                "latencies_s": times.tolist(),
                "peak_memory_bytes": 10**9,
                "sent_bytes": 10**6 * (point.n_gpus - 1),
                "environment": {"torch": "2.11.0"},
            }
            self.folder.write_record(point.id, RankRecord(rank, "node0", time.time(), **record | fields))
        tensors = {name: np.full(4, 1 if n else 1 + error, "f4") for n, name in enumerate(point.tolerances)}
        save_file(tensors, self.folder.output(point.id))
        return point.id

    def predict(self, slug, seconds, where=None, *, comm=0.0, bubble=0.0, peak=10**9, **columns):
        """The record of a forecast, for a card of 80 GB."""
        point = self.point(slug, where)
        figures = {
            "latency_s": seconds,
            "compute_s": seconds - comm,
            "comm_s": comm,
            "bubble_s": bubble,
            "peak_memory_bytes": peak,
            "sent_bytes": 10**6 * (point.n_gpus - 1),
            "card_bytes": CARD,
            "fits": peak + 2 * 2**30 <= CARD,
            "link": (point.config["launcher"]["link"] or "nvlink") if point.n_gpus > 1 else None,
            "roles": 1,
        }
        return self._forecast(point, "ok", figures | columns)

    def overflow(self, slug, where=None, fits=False):
        """A forecast that ran out of memory."""
        self._forecast(self.point(slug, where), "oom", {"card_bytes": CARD, "fits": fits})
        return self.fail(slug, "oom", "rank 0: out of memory", where)

    def _forecast(self, point, status, figures):
        columns = {f"forecast_{name}": value for name, value in figures.items()}
        record = RankRecord(0, "node0", 0.0, status, device="Card", columns=columns)
        self.folder.write_record(point.id, record)
        return point.id

    def fail(self, slug, status, reason, where=None, log=""):
        point = self.point(slug, where)
        self.folder.write_ending(point.id, Ending(status, reason))
        self.folder.log(point.id, point.n_gpus - 1).write_text(log)
        return point.id

    def merge(self):
        return Merge(SweepFolder(self.path))
