"""Names the best row of each work within limits, across GPU counts and folders. Exit 1 if a work has none."""

import argparse
import sys

from results.display import picks, terminal
from results.ranking.limits import Limits
from results.ranking.pick import GOALS, Question, pick


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="sweep folders, measured or forecast")
    parser.add_argument("--max-latency", metavar="TIME", help="of one run, as 2s or 500ms")
    parser.add_argument("--max-memory", metavar="SIZE", help="the peak on each GPU, as 40GB or 24GiB")
    parser.add_argument(
        "--min-psnr", metavar="DB", help="of a lossy row's worst picture; without it, none wins"
    )
    parser.add_argument("--max-gpus", metavar="N")
    parser.add_argument("--price", help="of a GPU-hour, to show what samples cost")
    parser.add_argument("--by", choices=GOALS, help="the default is cost if a latency limit is given")
    parser.add_argument(
        "--json", action="store_true", help="print the rows as a list, and the rest on stderr"
    )


def main(args: argparse.Namespace) -> int:
    limits = Limits.read(args.max_latency, args.max_memory, args.min_psnr, args.max_gpus)
    question = Question.read(limits, args.by, args.price)
    found, console = pick(args.folders, question), terminal.make_console()
    if args.json:
        console.print(picks.as_json(picks.table(found, question)), soft_wrap=True)
        for one in (one for one in found if not one.best):
            print("\n".join(picks.lines(one, question)), file=sys.stderr)
    else:
        for number, one in enumerate(found):
            heading, *lines = picks.lines(one, question)
            console.print("\n" * bool(number) + heading, style="bold", soft_wrap=True)
            console.print("\n".join(lines), soft_wrap=True)
    return 0 if all(one.best for one in found) else 1
