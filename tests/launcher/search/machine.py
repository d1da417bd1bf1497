"""A made-up machine of eight GPUs, which answers `run` with records and starts no ranks."""

import time

import numpy as np

from launcher.monitor.locking import Cancelled
from results.store.identity import point_key
from results.store.records import Ending, Status
from tests.results.made_up import MadeUp

EFFICIENCY = {"ulysses": 0.95, "ring": 0.85, "tensor": 0.75, "cfg": 0.9}  # for each doubling


def loss(config):
    """The difference of each pixel from the reference's. 8 is 30.07 dB, and 9 is under 30."""
    cache, workload = config["cache"], config["workload"]
    by_cache = {"interval": 3, "taylor": 2}.get(cache["name"], 0) * ((cache["interval"] or 1) - 1)
    by_cache += round(50 * (cache["threshold"] or 0))
    by_sparsity = round(6 * (1 - config["sparsity"]["keep"])) if config["sparsity"]["name"] != "none" else 0
    by_format = 0 if config["quantize"] == "none" else 2 if config["quantize"] == "fp8" else 5
    return by_cache + by_sparsity + by_format + (10 - workload["steps"])


def seconds(config):
    cache, workload = config["cache"], config["workload"]
    share = (0.3 + 0.7 / (cache["interval"] or 1)) * (1 - 1.5 * (cache["threshold"] or 0))
    share *= {"none": 1, "fp8": 0.7}.get(config["quantize"], 0.6)
    share *= 0.7 + 0.3 * config["sparsity"]["keep"] if config["sparsity"]["name"] != "none" else 1
    batch = {1: 1, 2: 1.6, 4: 3.3}.get(workload["batch_size"], workload["batch_size"])
    for axis, efficiency in EFFICIENCY.items():
        degree = config["parallel"][axis]
        share /= degree * efficiency ** np.log2(degree)
    return float(0.8 * workload["steps"] * share * batch)


class Machine:
    def __init__(self):
        self.ran, self.forecast, self.rounds = [], [], 0
        self.gpus, self.weights_bytes = 8, 20e9
        self.decoding_bytes = lambda config: 0  # beyond the weights
        self.held_out_loss = lambda config: 0
        self.offloaded = lambda config: config.get("offload", 0)
        self.slowdown = lambda config: 1
        self.spread = 0.001
        self.idle = None  # the group whose methods change no output
        self.refuses = lambda config: False
        self._errors = {}
        self.interrupt_after = self.pause_s = None

    def run(self, folder, points, listener, standby=None):
        self.rounds += 1
        sweep = MadeUp.of(folder)
        for point in points:
            if len(self.ran) == self.interrupt_after:
                raise KeyboardInterrupt
            if self.pause_s:
                time.sleep(self.pause_s)
            if folder.cancel_request.exists():
                raise Cancelled
            self._run(sweep, point)

    def _run(self, sweep, point):
        config, parallel = point.config, point.config["parallel"]
        shards = parallel["tensor"] * (
            parallel["ulysses"] * parallel["ring"] if parallel["shard_weights"] else 1
        )
        peak = int(self.weights_bytes / shards * (1 - self.offloaded(config)) + 1e9)
        time_s = (
            seconds(config) * (1 + 9 * self.offloaded(config)) * (1.1 if parallel["shard_weights"] else 1)
        )
        time_s *= self.slowdown(config)
        if point.forecast:
            self.forecast.append(point)
            sweep.predict(point.id, time_s, peak=peak)
            return
        assert point.n_gpus <= self.gpus
        assert point_key(config) not in {point_key(other.config) for other in self.ran}, "it ran twice"
        self.ran.append(point)
        if self.refuses(config):
            sweep.folder.write_ending(point.id, Ending(Status.SKIPPED, "this model has no adapter"))
            return
        if peak > 80e9:
            sweep.folder.write_ending(point.id, Ending(Status.OOM, "rank 0: out of memory"))
            return
        held_out = (config["workload"]["prompt_range"] or [0])[0] > 0 or config["seed"] > 0
        picture = np.full((8, 8, 3), 100 + loss(config) + held_out * self.held_out_loss(config))
        error = self._error(config)
        columns = {"peak_memory_bytes": peak, "picture": picture}
        if decoding := self.decoding_bytes(config):
            columns["columns"] = {"end_to_end_memory_bytes": peak + decoding}
            if peak + decoding > 80e9:
                columns |= {
                    "picture": None,
                    "columns": {"decode_error": "OutOfMemoryError: CUDA out of memory"},
                }
        sweep.finish(point.id, time_s, error=error, spread=self.spread, **columns)

    def _error(self, config):
        """Give each setting an output of its own."""
        active = {key: config[key] for key in ("cache", "quantize", "sparsity") if key != self.idle}
        return self._errors.setdefault(repr([active, config["workload"]["steps"]]), len(self._errors) / 1e4)
