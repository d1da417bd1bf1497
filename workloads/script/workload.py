"""The script workload: a run is the whole script, once on each rank."""

import math
import re
import statistics
import time

from results.store.code import combined
from results.store.folder import SweepFolder
from results.store.records import Cell, plain_text
from workloads.base import Rank, Reading, Workload
from workloads.config import PointConfig
from workloads.runtime import fingerprint
from workloads.runtime.failures import OUT_OF_MEMORY
from workloads.runtime.processes import signal_name
from workloads.script import process
from workloads.script.spec import MEASURES, ScriptSpec

_ERROR = re.compile(r"\b\w*(Error|Exception)\b|: error: ")


class ScriptError(Exception):
    pass


class Script(Workload[ScriptSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[ScriptSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.keys = config.workload
        self.log = SweepFolder(rank.directory.parents[1]).log(rank.directory.name, rank.index)
        self.runs: list[dict[str, Cell]] = []
        self.sources: list[dict[str, str]] = []  # as each run began

    def run(self) -> Reading:
        pythonpath = process.environment(self.config.env, port=0).get("PYTHONPATH", "")
        self.sources.append(fingerprint.of_script(self.keys.path, self.keys.directory, pythonpath))
        wall_s, output = self._execute()
        patterns = self.keys.patterns
        own = {name: value for name in patterns if (value := _last_match(patterns[name], output)) is not None}
        # Most scripts print from one rank only, and not always from the first.
        everyone = self.rank.gather(own | {"wall_s": wall_s})
        cells: dict[str, Cell] = {}
        for name in [*patterns, "wall_s"]:
            values = [found[name] for found in everyone if name in found]
            if not values:
                raise ScriptError(f"workload.patterns.{name} matched no rank's output: {patterns[name]}")
            cells[name] = (
                max(_measure(name, v) for v in values) if name in (*MEASURES, "wall_s") else values[0]
            )
        self.runs.append(cells)

        mine = cells | own
        latency = _measure("latency_s", mine.get("latency_s", wall_s))
        return Reading(latency, int(float(mine.get("peak_memory_bytes") or 0)) or None)

    def _execute(self) -> tuple[float, str]:
        keys = self.keys
        with process.no_survivors(), process.rendezvous(self.rank) as port, self.log.open("rb") as log:
            log.seek(0, 2)
            env, start = process.environment(self.config.env, port), time.perf_counter()
            code = process.run(keys.path, list(map(str, keys.args)), keys.directory, env)
            wall_s = time.perf_counter() - start
            output = "\n".join(plain_text(log.read().decode(errors="replace")).splitlines())
            if code:
                raise _failure(code, output)
        return wall_s, output

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        columns: dict[str, Cell] = {"latency_source": "wall time" if self._by_wall else "pattern"}
        for name in self.runs[-1]:
            values = [cells[name] for cells in self.runs[-len(latencies) :]]
            numbers = [value for value in values if isinstance(value, int | float)]
            columns[name] = statistics.median(numbers) if len(set(numbers)) > 1 else values[-1]
        return {name: value for name, value in columns.items() if name not in MEASURES}

    def fingerprints(self) -> dict[str, str]:
        return combined(self.sources)

    def report(self) -> str:
        note = "The latency is the script's wall time, start-up included; see workload.patterns."
        return note if self._by_wall and self.rank.index == 0 else ""

    @property
    def _by_wall(self) -> bool:
        return "latency_s" not in self.keys.patterns


def _last_match(pattern: str, output: str) -> Cell:
    """As a number, if it is one."""
    matches = re.findall(pattern, output, re.MULTILINE)
    if not (text := next(filter(None, reversed(matches)), None)):
        return None
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    try:
        return number if math.isfinite(number := float(text)) else text
    except ValueError:
        return text


def _measure(name: str, value: Cell) -> float:
    if not isinstance(value, int | float) or not 0 < value < 2**63:
        raise ScriptError(f"workload.patterns.{name} matched {value!r}, which is not a number above 0")
    return float(value)


def _failure(code: int, output: str) -> Exception:
    """The error for a script that failed.

    Libraries still print as a process ends, so the last line is not always the error.
    """
    lines = [line for line in output.splitlines() if line.strip()][-50:]
    if code < 0:
        return ScriptError(f"the script was killed by {signal_name(-code)}")
    said = next(filter(_ERROR.search, reversed(lines)), lines[-1] if lines else "it printed nothing")
    kind = MemoryError if OUT_OF_MEMORY.search(said) else ScriptError
    return kind(f"the script exited with code {code}: {said}")
