"""This module is the script workload. Each run starts a whole program, on each rank or once on each node."""

import os
import re
import time
from contextlib import nullcontext
from pathlib import Path

from results.store.code import combined
from results.store.folder import SweepFolder
from results.store.records import Cell
from results.store.traits import Objective
from results.tables.stats import median_interval
from results.units import listed
from workloads import placeholders
from workloads.base import Rank, Reading, Workload
from workloads.config import PointConfig
from workloads.script import environment, metrics, output, process, shared_log
from workloads.script.columns import LATENCY, PEAK, SOURCE, WALL
from workloads.script.errors import ScriptError, failure
from workloads.script.figures import Figures, Runs
from workloads.script.inputs import Inputs
from workloads.script.log import Log
from workloads.script.quantities import Value
from workloads.script.sources import Sources
from workloads.script.spec import ScriptSpec
from workloads.script.watcher import ProcessWatcher

_MOST_WITHHELD = 3  # a row gives the reason for at most this many withheld columns
_OPENS_OUTPUT = re.compile(r"/dev/(stdout|stderr|fd/)")  # a socket cannot be opened by such a name


class Script(Workload[ScriptSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[ScriptSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.keys = config.workload
        folder = SweepFolder(rank.directory.parents[1])
        self.log = folder.log(rank.directory.name, rank.index)
        self.output = folder.output(rank.directory.name)
        self.env = {name: self._filled(value) for name, value in config.env.items()}
        self.runs = Runs(self.keys)
        self.code: list[dict[str, str]] = []  # the fingerprints at the start of each run
        self.inputs = Inputs(folder.path, reads=rank.index == 0)
        self._deadline = time.monotonic() + config.timeout
        self._is_uncounted = False
        self._killed: dict[str, float] = {}  # how long each command was waited for

    def run(self) -> Reading:
        keys = self.keys
        sources = Sources(keys, self._environment(port=0, code=""))
        self.code.append(sources.code)
        metrics_path = None
        if self.rank.index == 0:
            self.output.unlink(missing_ok=True)  # or an earlier run's output could be taken for this run's
            if keys.metrics:
                metrics_path = Path(keys.directory, self._filled(keys.metrics))
        with metrics.claimed(metrics_path) if metrics_path else nullcontext() as file:
            self.inputs.before_run(sources.data)
            printed = self._execute("\n".join([sources.text, *self.env.values()]))
            figures = [*(file.figures(keys) if file else []), *printed]
        all_figures = []
        for reported, written, killed in self.rank.gather((figures, self.inputs.changed(), self._killed)):
            all_figures += reported
            self.inputs.exclude(written)
            self._killed = self._killed | killed
        cells = self.runs.add(all_figures)

        def largest(column: str) -> float:
            """Return this rank's figure, so that a straggler shows, or the run's if this rank has none."""
            local = [found[column].cell for found in figures if column in found and column in cells]
            return max(float(cell or 0) for cell in local or [cells.get(column)])

        return Reading(largest(LATENCY if LATENCY in cells else WALL), int(largest(PEAK)) or None)

    def _execute(self, code: str) -> list[Figures]:
        """Run the program, and return the figures that it printed here once it has ended on every rank."""
        keys, log = self.keys, Log(self.log)
        uses_store = self._environment(0, code).get(environment.AGENT_STORE) == "True"
        reserve_port = process.rendezvous if uses_store else process.free_port
        with reserve_port(self.rank) as port:
            if not keys.per_rank and os.environ["LOCAL_RANK"] != "0":
                return []
            command = self._command(port, code)
            ended = process.run(command)
            # It was stopped for too many ranks, or its launchers may have got in each other's way.
            if ended.watcher.has_too_many or (keys.per_rank and ended.watcher.launcher):
                self._require_ranks(ended.watcher)
            if ended.code:
                raise failure(ended.code, log.tail())
        figures = shared_log.by_rank(log, keys, ended.watcher)
        self._require_ranks(ended.watcher)
        self._killed |= dict.fromkeys(ended.killed, command.background_wait_s)
        return [*figures, {WALL: Value(ended.wall_s)}]

    def _require_ranks(self, watcher: ProcessWatcher) -> None:
        """Raise `ScriptError` if the program ran another number of ranks than its row has."""
        if ranks := watcher.miscount():
            fix = "set workload.per_rank=false, and have it" if self.keys.per_rank else "have it"
            raise ScriptError(
                f"the program ran {ranks}, but this row has {self.rank.world_size}; "
                f"{fix} start NPROC_PER_NODE ranks on each of NNODES nodes"
            )
        if watcher.launcher and self.keys.per_rank and self.rank.world_size > 1:
            raise ScriptError(
                f"the program ran {watcher.launcher} on every rank, which made several separate jobs; "
                "set workload.per_rank=false"
            )
        self._is_uncounted |= watcher.expected > 1 and not watcher.saw_ranks

    def _command(self, port: int, code: str) -> process.Command:
        keys, config = self.keys, self.config
        start = keys.command or [environment.python(config.launcher), "-u", keys.path or f"-m{keys.module}"]
        runs_left = max(1, config.warmup_runs + config.repeats - len(self.runs.cells))
        spare_s = (self._deadline - time.monotonic()) / runs_left / 2  # the wait must not cause a timeout
        return process.Command(
            words=[self._filled(word) for word in (*start, *keys.args)],
            directory=keys.directory,
            env=self._environment(port, code),
            ranks=1 if keys.per_rank else int(os.environ["LOCAL_WORLD_SIZE"]),
            world_size=self.rank.world_size,
            is_labelled=not keys.per_rank and shared_log.CAN_LABEL and not _OPENS_OUTPUT.search(code),
            background_wait_s=max(0, min(keys.background_timeout, spare_s)),
        )

    def _environment(self, port: int, code: str) -> dict[str, str]:
        if self.keys.per_rank:
            env = environment.of_rank(self.env, code) | {"MASTER_PORT": str(port)}
        else:
            env = environment.of_node(self.env, port)
        return environment.for_command(env) if self.keys.command or not self.keys.per_rank else env

    def _filled(self, word: object) -> str:
        return placeholders.filled(str(word), self.rank.directory)

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        source = "pattern" if LATENCY in self.keys.patterns else "metrics"
        columns: dict[str, Cell] = {SOURCE: "wall time" if self._by_wall else source}
        columns |= self.runs.over_repeats(len(latencies))
        if self.runs.objective:
            interval = median_interval(self.runs.scores(len(latencies)))
            columns |= dict(zip(Objective.INTERVAL, interval, strict=True))
        return {name: value for name, value in columns.items() if name not in (LATENCY, PEAK)}

    def saved_tolerances(self) -> dict[str, float]:
        return output.tolerances(self.output, self.keys.tolerance) if self.rank.index == 0 else {}

    def warnings(self) -> list[str]:
        withheld = self.runs.withheld
        explained, others = list(withheld)[:_MOST_WITHHELD], list(withheld)[_MOST_WITHHELD:]
        warnings = [f"{column} is withheld: {withheld[column]}" for column in explained]
        if others:
            warnings.append(f"also withheld: {listed(others, 8)}")
        if self._is_uncounted:
            warnings.append("the program was not seen to start ranks, so their number is unchecked")
        if self._killed:
            warnings.append(
                f"processes were killed {min(self._killed.values()):.0f} s after the program had ended: "
                f"{listed([*self._killed], 3)}; raise workload.background_timeout to wait longer"
            )
        return warnings

    def fingerprints(self) -> dict[str, str]:
        return self.inputs.digests() | combined(self.code)

    def report(self) -> str:
        note = "The latency is the script's wall time, start-up included; see workload.patterns."
        return note if self._by_wall and not self.runs.objective and self.rank.index == 0 else ""

    @property
    def _by_wall(self) -> bool:
        return not any(LATENCY in cells for cells in self.runs.cells[-1:])
