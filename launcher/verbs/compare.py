"""Compare a sweep with earlier ones, and exit with 1 if a point is slower or broken, or a gate fails.

With several old sweeps, each point is judged against their median and their spread.
If one of two folders is a forecast, it is shown beside the other and nothing is judged.
"""

import argparse
import math

from rich.console import Console

from results.display import forecast_comparison, terminal
from results.forecast.accuracy import Accuracy
from results.ranking import gates
from results.ranking.compare import THRESHOLD, Comparison
from results.ranking.matching import Matching
from results.ranking.trends import measured_in_order
from results.report.comparison import FIGURES, Summary
from results.report.comparison_formats import FORMATS
from results.store.records import Status
from results.tables.history import Sweep, read_sweeps
from workloads.spec import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", nargs="+", help="the sweep folders to compare against")
    parser.add_argument("new", metavar="NEW", help="the sweep folder to judge")
    parser.add_argument(
        "--threshold",
        type=_percent,
        default=f"{100 * THRESHOLD:g}",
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
    parser.add_argument(
        "--format",
        choices=["text", *FORMATS],
        default="text",
        help="what to print: text, JSON, Markdown for a pull request, or JUnit XML (default: %(default)s)",
    )


def main(args: argparse.Namespace) -> int:
    console = terminal.make_console()
    [new], new_problems = read_sweeps([args.new])
    old, problems = read_sweeps(args.old)
    # A pattern such as sweeps/* also matches the new sweep, which must not be judged against itself.
    others = [sweep for sweep in old if not sweep.folder.path.samefile(new.folder.path)]
    if len(args.old) == 1 and (new.forecast or old[0].forecast):
        _show_forecast(console, args, old[0], new)
        return 0
    if new.forecast:
        raise BadInput(f"{args.new} is a forecast, so it can be compared with only one other folder")
    if len(args.old) > 1 and not others:
        raise BadInput(" ".join([f"there is no old sweep besides {args.new} itself.", *problems[:1]]))
    old, left_out = measured_in_order(others or old)

    comparison = _compare(args, old, new)
    results = [gates.judge(gate, comparison) for gate in dict.fromkeys(args.gate)]
    problems = list(dict.fromkeys(problems + left_out + new_problems))
    summary = Summary(comparison, args.threshold, results, problems, shareable=args.format != "text")
    if args.format == "text":
        _print_text(console, summary)
    else:
        print(FORMATS[args.format](summary), file=console.file, flush=True)
    return 0 if summary.passed else 1


def _compare(args: argparse.Namespace, old: list[Sweep], new: Sweep) -> Comparison:
    """Return the comparison, or raise `BadInput` if it has nothing to judge."""
    comparison = Comparison(old, new, args.ignore)
    if not comparison.pairs:
        raise _unmatched(args, comparison.matching)
    if not any(pair.a["status"] == Status.OK for pair in comparison.pairs):
        raise BadInput(
            f"none of the matching points is ok in {_old_name(args)}, so there is nothing to measure against"
        )
    return comparison


def _print_text(console: Console, summary: Summary) -> None:
    console.print("\n".join([*summary.folders(), ""]), soft_wrap=True)
    terminal.print_table(console, summary.table(), FIGURES, summary.swept, spare=("memory", "interval"))
    for lines in summary.paragraphs():
        terminal.print_lines(console, lines)
    terminal.print_lines(console, [summary.verdict()], style="green" if summary.passed else "red")


def _show_forecast(console: Console, args: argparse.Namespace, old: Sweep, new: Sweep) -> None:
    """Print two forecasts side by side, or the errors of a forecast against a measured sweep."""
    if args.gate:
        raise BadInput(f"--gate {args.gate[0]} cannot be judged, because a forecast is not a measurement")
    if args.format != "text":
        raise BadInput(f"--format {args.format} needs measured sweeps; a forecast is compared only as text")
    if old.forecast and new.forecast:
        comparison = _compare(args, [old], new)
        forecast_comparison.print_forecasts(console, comparison)
        summary = Summary(comparison, args.threshold, gates=[], problems=[], shareable=False)
        terminal.print_lines(console, summary.unmatched())
        terminal.print_lines(console, summary.difference_lines())
        return
    forecast, measured = (old, new) if old.forecast else (new, old)
    accuracy = Accuracy(forecast.merge, measured.merge, args.ignore)
    if not accuracy.matched:
        raise _unmatched(args, accuracy.matching)
    if not accuracy.trials:
        raise BadInput(f"none of the matching points has finished in both {_old_name(args)} and {args.new}")
    forecast_comparison.print_accuracy(console, accuracy)


def _unmatched(args: argparse.Namespace, matching: Matching) -> BadInput:
    keys = ", ".join(matching.obstacles())
    return BadInput(f"no point of {_old_name(args)} is in {args.new}: they differ in {keys}; see --ignore")


def _old_name(args: argparse.Namespace) -> str:
    return str(args.old[0]) if len(args.old) == 1 else "the old sweeps"


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more")
    return percent / 100
