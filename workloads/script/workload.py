"""The script workload: a run is a whole program, started on each rank or once a node."""

import os
import statistics
import time
from pathlib import Path

from results.store.code import combined
from results.store.folder import SweepFolder
from results.store.records import Cell, plain_text
from results.store.traits import Objective
from results.tables.stats import median_interval
from results.units import listed, seconds
from workloads import placeholders
from workloads.base import Rank, Reading, Workload
from workloads.config import PointConfig
from workloads.script import figures, output, process, sources
from workloads.script.errors import ScriptError, failure
from workloads.script.quantities import Value
from workloads.script.spec import MEASURES, ScriptSpec

_LEAST_PEAK_BYTES = 10**6  # no process is smaller


class Script(Workload[ScriptSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[ScriptSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.keys = config.workload
        folder = SweepFolder(rank.directory.parents[1])
        self.log, self.output = (
            folder.log(rank.directory.name, rank.index),
            folder.output(rank.directory.name),
        )
        self.env = {name: self._filled(value) for name, value in config.env.items()}
        self.objective = self.keys.ranked_by()
        self.runs: list[dict[str, Cell]] = []
        self.sources: list[dict[str, str]] = []  # as each run began
        self._doubts: dict[str, str] = {}  # by column

    def run(self) -> Reading:
        keys, leads = self.keys, self.rank.index == 0
        self.sources.append(sources.of_program(keys, self._environment(port=0)))
        metrics = None
        if leads:
            self.output.unlink(missing_ok=True)  # an earlier run's would pass for this one's
            metrics = keys.metrics and figures.MetricsFile(Path(keys.directory, self._filled(keys.metrics)))
        wall_s, printed = self._execute()
        filed = metrics.series() if metrics else {}
        series = {name: values for name, values in filed.items() if name not in keys.patterns}
        own = figures.reduced(series | figures.in_log(keys.patterns, printed), keys)
        if wall_s:
            own["wall_s"] = Value(wall_s)
        self.runs.append(cells := self._combined(self.rank.gather(own)))

        mine = cells | {name: value.cell for name, value in own.items()}
        latency = self._measure("latency_s", mine.get("latency_s", mine["wall_s"]))
        return Reading(latency, int(float(mine.get("peak_memory_bytes") or 0)) or None)

    def _execute(self) -> tuple[float, str]:
        """Run the program, and return its wall time and output once it has ended on every rank."""
        meeting = process.rendezvous if self.keys.per_rank else process.free_port
        with process.no_survivors(), meeting(self.rank) as port, self.log.open("rb") as log:
            if not self.keys.per_rank and os.environ["LOCAL_RANK"] != "0":
                return 0.0, ""
            log.seek(0, 2)
            env, start = self._environment(port), time.perf_counter()
            code = self._start(env)
            wall_s = time.perf_counter() - start
            printed = "\n".join(plain_text(log.read().decode(errors="replace")).splitlines())
            if code:
                raise failure(code, printed)
        return wall_s, printed

    def _start(self, env: dict[str, str]) -> int:
        keys = self.keys
        words = [self._filled(word) for word in (*keys.command, *keys.args)]
        if not keys.command:
            return process.run(keys.path or f"-m{keys.module}", words, keys.directory, env)
        try:
            return process.run_command(words, keys.directory, env)
        except OSError as error:
            raise ScriptError(f"workload.command: {words[0]} cannot be started: {error.strerror}") from None

    def _environment(self, port: int) -> dict[str, str]:
        env = (process.environment if self.keys.per_rank else process.node_environment)(self.env, port)
        return process.for_command(env) if self.keys.command else env

    def _filled(self, word: object) -> str:
        return placeholders.filled(str(word), self.rank.directory)

    def _combined(self, everyone: list[dict[str, Value]]) -> dict[str, Cell]:
        """One run's cells from all ranks. Most programs print from one only, and not always the first."""
        cells: dict[str, Cell] = {}
        reported = (name for own in everyone for name in own if name != "wall_s")
        for name in dict.fromkeys([*self.keys.patterns, *reported, "wall_s"]):
            if not (values := [own[name].cell for own in everyone if name in own]):
                pattern = self.keys.patterns[name]
                raise ScriptError(f"workload.patterns.{name} matched no rank's output: {pattern}")
            is_measure = name in (*MEASURES, "wall_s")
            cells[name] = max(self._measure(name, value) for value in values) if is_measure else values[0]
        for name in MEASURES:
            if any(name in own and not own[name].has_unit for own in everyone):
                self._question(name, self._measure(name, cells[name]), float(cells["wall_s"] or 0))
        if self.objective:
            _score(self.objective, cells)
        return cells

    def _measure(self, name: str, value: Cell) -> float:
        if not isinstance(value, int | float) or not 0 < value < 2**63:
            source = f"patterns.{name} matched" if name in self.keys.patterns else f"metrics gives {name} as"
            raise ScriptError(f"workload.{source} {value!r}, which is not a number above 0 in a known unit")
        return float(value)

    def _question(self, name: str, value: float, wall_s: float) -> None:
        """Note a number with no unit that cannot be in seconds, or in bytes."""
        said = f"{name}={value:g} has no unit, and"
        if name == "latency_s" and value > wall_s:
            self._doubts[name] = f"{said} the whole run took {seconds(wall_s)}: is it in ms? Report its unit"
        if name == "peak_memory_bytes" and value < _LEAST_PEAK_BYTES:
            self._doubts[name] = f"{said} is too few bytes for a process: is it in MB or GB? Report its unit"

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        runs = self.runs[-len(latencies) :]
        source = "pattern" if "latency_s" in self.keys.patterns else "metrics"
        columns: dict[str, Cell] = {"latency_source": "wall time" if self._by_wall else source}
        for name in runs[-1]:
            values = [cells[name] for cells in runs if name in cells]
            numbers = [value for value in values if isinstance(value, int | float)]
            columns[name] = statistics.median(numbers) if len(set(numbers)) > 1 else values[-1]
        if self.objective:
            interval = median_interval([_score(self.objective, cells) for cells in runs])
            columns |= dict(zip(Objective.INTERVAL, interval, strict=True))
        return {name: value for name, value in columns.items() if name not in MEASURES}

    def saved_tolerances(self) -> dict[str, float]:
        return output.tolerances(self.output, self.keys.tolerance) if self.rank.index == 0 else {}

    def doubts(self) -> list[str]:
        return list(self._doubts.values())

    def fingerprints(self) -> dict[str, str]:
        return combined(self.sources)

    def report(self) -> str:
        note = "The latency is the script's wall time, start-up included; see workload.patterns."
        return note if self._by_wall and not self.objective and self.rank.index == 0 else ""

    @property
    def _by_wall(self) -> bool:
        return not any("latency_s" in cells for cells in self.runs[-1:])


def _score(objective: Objective, cells: dict[str, Cell]) -> float:
    """One run's value of the objective."""
    if (name := objective.column) not in cells:
        raise ScriptError(f"workload.objective names {name}, but the run gave only {listed([*cells], 12)}")
    if isinstance(value := cells[name], bool) or not isinstance(value, int | float):
        raise ScriptError(f"workload.objective names {name}, which is {value!r} and not a number")
    return value
