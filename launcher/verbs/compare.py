"""Match the points of two sweeps, and exit 1 if one that was ok in A is slower or no longer ok in B.

It also exits 1 if B fails a gate. If either is a forecast, show it beside the other and exit 0.
"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from results import units
from results.columns import Row
from results.display import forecast_comparison, terminal
from results.forecast.accuracy import Accuracy
from results.ranking import gates, warnings
from results.ranking.compare import Comparison, Pair
from results.ranking.matching import Matching
from results.store.folder import SweepFolder
from results.store.records import Status
from results.tables.merge import Merge
from results.tables.rows import number
from workloads.spec import BadInput

_FIGURES = ("A", "B", "B/A", "memory B/A")
_NAMED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the sweep folder to measure against")
    parser.add_argument("b", metavar="B", help="the sweep folder to judge")
    parser.add_argument(
        "--threshold",
        type=_percent,
        default="5",
        metavar="PERCENT",
        help="how much slower a point may be (default: %(default)s)",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="match points although they differ in this key, such as dtype; may be repeated",
    )
    parser.add_argument(
        "--gate",
        action="append",
        default=[],
        metavar="WHAT",
        help="also fail on a changed `output`, on `missing` points, or on a column that rises or falls too "
        "far, as peak_memory_bytes:+10%% or tokens_per_s:-5%%; may be repeated",
    )


def main(args: argparse.Namespace) -> int:
    a, b = Merge(SweepFolder(args.a)), Merge(SweepFolder(args.b))
    console = terminal.make_console()
    if args.gate and (a.folder.plan.forecast or b.folder.plan.forecast):
        raise BadInput(f"--gate {args.gate[0]} cannot be judged: a forecast is no measurement")
    if a.folder.plan.forecast != b.folder.plan.forecast:
        forecast, measured = (a, b) if a.folder.plan.forecast else (b, a)
        accuracy = Accuracy(forecast, measured, args.ignore)
        if not accuracy.matched:
            raise _unmatched(args, accuracy.matching)
        if not accuracy.trials:
            raise BadInput(f"none of the matching points has finished in both {args.a} and {args.b}")
        forecast_comparison.print_accuracy(console, accuracy)
        return 0

    comparison = Comparison(a, b, args.ignore)
    if not comparison.pairs:
        raise _unmatched(args, comparison.matching)
    if not any(pair.a["status"] == Status.OK for pair in comparison.pairs):
        raise BadInput(
            f"none of the matching points is ok in {args.a}, so there is nothing to measure against"
        )
    if a.folder.plan.forecast:
        forecast_comparison.print_forecasts(console, comparison)
        _print_notes(console, comparison)
        return 0
    outcomes = [gates.judge(gate, comparison) for gate in dict.fromkeys(args.gate)]
    status = _judge(console, comparison, args.threshold)
    for outcome in outcomes:
        _print_gate(console, outcome)
    return 1 if any(outcome.failures for outcome in outcomes) else status


def _print_gate(console: Console, outcome: gates.Outcome) -> None:
    line = f"Gate {outcome.gate}: {len(outcome.failures)} failed, {outcome.passed} passed"
    if outcome.unjudged:
        line += f"; not judged, as A has nothing to hold B to: {units.listed(outcome.unjudged, _NAMED)}"
    console.print(line, style="red" if outcome.failures else "green", soft_wrap=True)
    for point, why in outcome.failures.items():
        console.print(f"  {point}: {why}", soft_wrap=True)


def _unmatched(args: argparse.Namespace, matching: Matching) -> BadInput:
    keys = ", ".join(matching.obstacles())
    return BadInput(f"no point of {args.a} is in {args.b}: they differ in {keys}; see --ignore")


def _print_notes(console: Console, comparison: Comparison, faults: Sequence[str] = ()) -> None:
    unmatched = {"A": comparison.only_a, "B": comparison.only_b}
    notes = [f"only in {side}: {', '.join(points)}" for side, points in unmatched.items() if points]
    terminal.print_lines(console, [*notes, *faults])
    differences = comparison.differences()
    console.print("\nWhat differs:" if differences else "\nThe environments and the configs are the same.")
    for name, (ours, theirs) in differences.items():
        console.print(f"  {name}: {ours or 'none'} → {theirs or 'none'}", soft_wrap=True)


def _judge(console: Console, comparison: Comparison, threshold: float) -> int:
    a, b, pairs = comparison.a.folder, comparison.b.folder, comparison.pairs
    console.print(f"A: {a.path}\nB: {b.path}\n", soft_wrap=True)
    terminal.print_table(console, [_cells(pair, a.plan.swept, threshold) for pair in pairs], _FIGURES)
    broken = [pair.b for pair in pairs if pair.outcome(threshold) == "broken"]
    faults = [f"{row['point']} in B: {row['reason'] or row['status']}" for row in broken]
    if any(pair.timed_once and pair.outcome(threshold) == "unsure" for pair in pairs):
        faults.append("one repeat cannot tell a change from noise: raise repeats, or --gate latency_s:+50%")
    if any(pair.outcome(threshold) == "other source" for pair in pairs):
        faults.append("other source: A and B differ in latency_source, so those times are not compared")
    for side, rows in (("A", [pair.a for pair in pairs]), ("B", [pair.b for pair in pairs])):
        faults += [f"in {side}, {line}" for line in warnings.of_table(rows, _NAMED)]
    _print_notes(console, comparison, faults)

    regressions = sum(pair.regressed(threshold) for pair in pairs)
    outcomes = Counter(pair.outcome(threshold) or "not judged" for pair in pairs)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    console.print(
        f"\n{units.counted(regressions, 'regression')} at a threshold of {100 * threshold:g}%: {summary}",
        style="red" if regressions else "green",
        soft_wrap=True,
    )
    return 1 if regressions else 0


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
            return percent / 100
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more")


def _cells(pair: Pair, swept: list[str], threshold: float) -> dict[str, str]:
    a, b = pair.a, pair.b
    ratio, low, high = pair.ratios or (None, None, None)
    memory = number(b, "peak_memory_bytes") / (number(a, "peak_memory_bytes") or math.nan)
    return {
        "point": str(a["point"]),
        "in B": "" if a["point"] == b["point"] else str(b["point"]),
        **{key: units.label(a.get(key)) for key in swept},
        "A": _latency(a),
        "B": _latency(b),
        "B/A": units.ratio(ratio),
        "interval": "" if ratio is None or pair.timed_once else f"{low:.2f}–{units.ratio(high)}",
        "memory B/A": "" if math.isnan(memory) else units.ratio(memory),
        "outcome": pair.outcome(threshold),
    }


def _latency(row: Row) -> str:
    return units.seconds(row["latency_s"]) if row["status"] == Status.OK else str(row["status"])
