"""Name the best row of each task within your limits. Exit with 1 if a task has no such row."""

import argparse
import sys

from launcher.export.page import ENGINES
from launcher.export.targets import pick_for_target
from results.display import picks, terminal
from results.ranking.limits import Limits
from results.ranking.pick import GOALS, Question


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="sweep folders, measured or forecast")
    add_question_arguments(parser)
    parser.add_argument(
        "--across",
        action="append",
        default=[],
        metavar="KEY",
        help="let the values of this key compete, such as batch sizes or a program's flags",
    )
    parser.add_argument("--json", action="store_true", help="print the winning rows as a JSON list")


def add_question_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `pick` and `tune` share."""
    add = parser.add_argument
    add("--max-latency", metavar="TIME", help="the longest that one run may take, as 2s or 500ms")
    add("--max-memory", metavar="SIZE", help="the most memory on each GPU, as 40GB or 24GiB")
    add("--min-psnr", metavar="DB", help="the lowest PSNR of any picture against the reference's")
    add("--max-gpus", metavar="N", help="the most GPUs that one run may use")
    add("--min", action="append", default=[], metavar="COLUMN=X", help="a lower limit on any column")
    add("--max", action="append", default=[], metavar="COLUMN=X", help="an upper limit on any column")
    add("--price", help="the price of a GPU-hour, as 2.5 or h100=2.5,a100=1.2")
    add("--by", choices=GOALS, help="what ranks the rows; under a latency limit, the default is cost")
    add("--for", dest="target", choices=ENGINES, help="allow only rows that export can write for this engine")


def read_limits(args: argparse.Namespace) -> Limits:
    return Limits.read(args.max_latency, args.max_memory, args.min_psnr, args.max_gpus, args.min, args.max)


def main(args: argparse.Namespace) -> int:
    question = Question.read(read_limits(args), args.by, args.price, args.across)
    answers = pick_for_target(args.folders, question, args.target)
    unanswered = [answer for answer in answers if not answer.best]
    console = terminal.make_console()
    if args.json:
        console.print(picks.as_json(picks.table(answers, question)), soft_wrap=True)
        for answer in unanswered:
            print(picks.heading(answer, question), *picks.body(answer, question), sep="\n", file=sys.stderr)
    else:
        for answer in answers:
            if answer is not answers[0]:
                console.print()
            console.print(picks.heading(answer, question), style="bold", soft_wrap=True)
            console.print("\n".join(picks.body(answer, question)), soft_wrap=True)
    return 1 if unanswered else 0
