"""Match the points of two sweeps, and exit 1 if one that was ok in A is slower or no longer ok in B."""

import argparse
import math
from collections import Counter

from results import terminal, units
from results.compare import Comparison, Pair
from results.folder import SweepFolder
from results.merge import Merge
from results.rows import Row, number
from workloads.spec import BadInput

_FIGURES = ("A", "B", "B/A", "memory B/A")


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


def main(args: argparse.Namespace) -> int:
    a, b = Merge(SweepFolder(args.a)), Merge(SweepFolder(args.b))
    comparison = Comparison(a, b, args.ignore)
    pairs, threshold = comparison.pairs, args.threshold
    if not pairs:
        keys = ", ".join(comparison.matching.obstacles())
        raise BadInput(f"no point of {args.a} is in {args.b}: they differ in {keys}; see --ignore")
    if not any(pair.a["status"] == "ok" for pair in pairs):
        raise BadInput(
            f"none of the matching points is ok in {args.a}, so there is nothing to measure against"
        )

    console = terminal.make_console()
    console.print(f"A: {a.folder.path}\nB: {b.folder.path}\n", soft_wrap=True)
    terminal.print_table(console, [_cells(pair, a.folder.plan.swept, threshold) for pair in pairs], _FIGURES)
    unmatched = {"A": comparison.only_a, "B": comparison.only_b}
    notes = [f"only in {side}: {', '.join(points)}" for side, points in unmatched.items() if points]
    broken = [pair.b for pair in pairs if pair.outcome(threshold) == "broken"]
    notes += [f"{row['point']} in B: {row['reason'] or row['status']}" for row in broken]
    if notes:
        console.print("\n".join(["", *notes]), soft_wrap=True)

    differences = comparison.differences()
    console.print("\nWhat differs:" if differences else "\nThe environments and the configs are the same.")
    for name, (ours, theirs) in differences.items():
        console.print(f"  {name}: {ours or 'none'} → {theirs or 'none'}", soft_wrap=True)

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
    timed_once = a.get("repeats") == b.get("repeats") == 1
    memory = number(b, "peak_memory_bytes") / (number(a, "peak_memory_bytes") or math.nan)
    return {
        "point": str(a["point"]),
        "in B": "" if a["point"] == b["point"] else str(b["point"]),
        **{key: units.label(a.get(key)) for key in swept},
        "A": _latency(a),
        "B": _latency(b),
        "B/A": units.ratio(ratio),
        "interval": "" if ratio is None or timed_once else f"{low:.2f}–{units.ratio(high)}",
        "memory B/A": "" if math.isnan(memory) else units.ratio(memory),
        "outcome": pair.outcome(threshold),
    }


def _latency(row: Row) -> str:
    return units.seconds(row["latency_s"]) if row["status"] == "ok" else str(row["status"])
