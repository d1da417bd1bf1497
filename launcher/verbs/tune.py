"""Search for the best way to run within your limits, and write recipe.yaml."""

import argparse
import os
import shlex
from dataclasses import replace
from functools import partial

from rich.console import Console

from launcher.config.compose import Composer
from launcher.export import targets
from launcher.monitor.locking import Cancelled
from launcher.monitor.terminal import Terminal
from launcher.search import answer as answers
from launcher.search.budget import Budget
from launcher.search.problem import Problem, read_problem
from launcher.search.tuner import Answer, tune
from launcher.verbs.pick import add_question_arguments, read_limits
from results import units
from results.display import picks, terminal
from results.ranking.pick import Question
from results.store.secrets import Secrets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="as for a sweep, with out=DIR. One value fixes a key, and KEY=A,B,C limits it to those",
    )
    add_question_arguments(parser)
    parser.add_argument("--budget", help="the most that the search may spend, as 30min or 8gpuh")
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], metavar="DIR", help="a folder of your own configs"
    )


def main(args: argparse.Namespace) -> int:
    limits, budget = read_limits(args), Budget(args.budget)
    question = Question.read(limits, args.by, args.price)
    problem = read_problem(Composer(args.config_dir), args.overrides, limits, args.target, args.argv)
    if args.by is None and problem.first.traits.objective:
        question = replace(question, by="objective")
    elif args.by is None and any(key.endswith("batch_size") for key in _listed_keys(problem)):
        question = replace(question, by="cost")
    if args.target:
        question = replace(question, checks=(partial(targets.breaches, args.target),))

    console = terminal.make_console()
    for text in _introduction(problem):
        console.print(picks.wrapped(Secrets(os.environ).censor(text, args.overrides)), soft_wrap=True)
    if problem.planner.request.settings.dry_run:
        console.print("Dry run: nothing was started.")
        return 0
    try:
        answer = tune(problem, question, budget, Terminal(console))
    except Cancelled:
        console.print("The search was cancelled. The same command goes on from here.")
        return 1
    except KeyboardInterrupt:
        console.print("The same command goes on from here, and repeats no run.")
        raise
    return _conclude(console, answer, args.target)


def _listed_keys(problem: Problem) -> list[str]:
    keys = problem.planner.request.grids[0]
    return [key for key, axis in keys.items() if axis.size > 1]


def _introduction(problem: Problem) -> list[str]:
    """Return sentences that say what will be searched."""
    varied = [dimension for dimension in problem.space.dimensions if len(dimension.lines) > 1]
    ranges = []
    for dimension in varied:
        values = ",".join(line.partition("=")[2] for line in dimension.lines)
        ranges.append(f"{dimension.key}={values}")
    text = f"Searching {units.counted(len(problem.space.settings), 'setting')}"
    sentences = [f"{text}: {' '.join(ranges)}." if ranges else f"{text}."]
    if problem.speedup:
        sentences.append(f"They all get {' '.join(problem.speedup)} if that pays.")
    if problem.staged and {"degree", "n_gpus"} & set(problem.layout_keys):
        sentences.append("The best is then tried on the layouts that you gave.")
    elif problem.staged:
        sentences.append(f"The best is then tried on up to {units.counted(problem.gpu_counts[-1], 'rank')}.")
    return [" ".join(sentences), *(f"Note: {note}" for note in problem.notes)]


def _conclude(console: Console, answer: Answer, target: str | None) -> int:
    """Print the answer, write the recipe, and return the exit status."""
    if target is None:
        answer = replace(answer, pick=targets.with_destinations(answer.pick))
    contest, best = answer.contest, answer.pick.best
    console.print()
    if answer.pick.task.options:
        console.print(picks.heading(answer.pick, contest.question), style="bold", soft_wrap=True)
    console.print("\n".join(answers.paragraphs(answer)), soft_wrap=True)
    folder = contest.trials.folder
    if best is None:
        if (folder.path / answers.RECIPE_FILE).exists():
            console.print(f"{answers.RECIPE_FILE} is that of an earlier command, with other limits.")
        return 1
    console.print(f"Recipe: {answers.write_recipe(contest, best)}", soft_wrap=True)
    if contest.problem.staged:
        export = ["shardsweep", "export", picks.short_path(best.merge.folder.path), best.point.id]
        console.print(f"Program: {shlex.join([*export, '--to', target or 'python'])}", soft_wrap=True)
    return 0
