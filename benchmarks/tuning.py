"""This benchmark sets `tune` against the full grid of the same keys, and really runs both.

python -m benchmarks.tuning model     # the trained mini model: 150 points, and five sets of limits
python -m benchmarks.tuning script    # a program with three flags: 105 combinations

Each winner is judged by its row in the grid, so noise in tune's own timing cannot flatter it. Further
overrides go to both, as in `model workload.height=256 repeats=5`, where starting ranks counts for less.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.verbs.pick import add_question_arguments, read_limits
from results.keys import flatten, quoted
from results.ranking.options import Option
from results.ranking.pick import Pick, Question, pick
from results.store.folder import SweepFolder
from workloads.deploy import recipe

_MODEL = [
    *("device=cpu", "warmup_runs=1", "repeats=1", "workload.height=192", "workload.batch_size=1"),
    *("workload.prompts=scenes", "workload.prompt_range=[0,2]"),
    *("workload.steps=8,6,5", "+reference.workload.steps=8"),
    *("cache=none,interval,taylor,first_block", "cache.interval=2,3,4", "cache.threshold=0.1,0.25,0.4"),
    *("parallel=ulysses,ring,tensor,cfg", "degree=1,2"),
]
_SCRIPT = [
    *(
        "workload=script",
        "device=cpu",
        f"workload.path={quoted(str(Path(__file__).with_name('neighbours.py')))}",
    ),
    "+workload.vars.batch=1,4,16,64,256,1024,4096",
    "+workload.vars.block=32,128,1024,8192,32768",
    "+workload.vars.dtype=float64,float32,complex64",
    "workload.args=[--batch,${workload.vars.batch},--block,${workload.vars.block},--dtype,${workload.vars.dtype}]",
    "+workload.patterns.rate='queries a second: (.+)'",
    "workload.objective=rate:max",
]
_SEARCHED = ("cache.", "parallel.", "workload.steps", "workload.vars.")
_SCRIPT_SEARCHES = 3


def timed(*arguments: str, out: Path) -> float:
    """Run shardsweep, and return how many seconds it took."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "launcher", *arguments, f"out={quoted(str(out))}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1) or done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def grids_answer(grid: Path, options: list[str]) -> tuple[Pick, Question]:
    parser = argparse.ArgumentParser()
    add_question_arguments(parser)
    args = parser.parse_args(options)
    across = ["workload.vars"] if args.by == "objective" else []
    question = Question.read(read_limits(args), args.by, None, across)
    [answer] = pick([grid], question)
    return answer, question


def row_in_grid(folder: Path, answer: Pick) -> Option:
    """Return the grid's row for the point that `tune` chose."""
    chosen = recipe.read(folder / "recipe.yaml").point
    [winner] = [flatten(point.config) for point in SweepFolder(folder).plan.points if point.id == chosen]
    searched = {key: value for key, value in winner.items() if key.startswith(_SEARCHED)}
    options = answer.task.options
    [row] = [option for option in options if searched.items() <= flatten(option.point.config).items()]
    return row


def limits_for_model(grid: Path) -> list[list[str]]:
    """Return five sets of limits. The latency limit lies between the best of one rank and the best of two."""
    answer, _ = grids_answer(grid, ["--min-psnr=24"])
    assert answer.best
    passing = [answer.best, *answer.runners_up]
    alone = min(option.wait_s for option in passing if option.point.n_gpus == 1)
    limit = (alone + min(option.wait_s for option in passing)) / 2
    return [
        *([f"--min-psnr={psnr}", "--by=cost"] for psnr in (18, 26, 34)),
        ["--min-psnr=24", f"--max-latency={limit * 1.001:.4f}"],
        ["--min-psnr=30", "--by=latency"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["model", "script"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    keys = [*(_MODEL if args.what == "model" else _SCRIPT), *args.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        grid = Path(scratch, "grid")
        grid_s = timed("-m", *keys, out=grid)
        grid_points = len(SweepFolder(grid).plan.points)
        print(f"The grid: {grid_points} points in {grid_s:.0f} s", flush=True)
        questions = (
            limits_for_model(grid) if args.what == "model" else [["--by=objective"]] * _SCRIPT_SEARCHES
        )
        for number, options in enumerate(questions):
            folder = Path(scratch, str(number))
            tune_s = timed("tune", *keys, *options, out=folder)
            points = len(SweepFolder(folder).plan.points)
            print(f"{' '.join(options)}: {points} points ({points / grid_points:.0%} of the grid's)", end=" ")
            print(f"in {tune_s:.0f} s ({tune_s / grid_s:.0%})")
            answer, question = grids_answer(grid, options)
            if not (answer.best and (folder / "recipe.yaml").exists()):
                print(f"  tune found no answer; the grid's is {answer.best and answer.best.name}", flush=True)
                continue
            ranker, chosen = question.ranker(answer.task), row_in_grid(folder, answer)
            best_score = ranker.score(answer.best.row).value
            gap = (ranker.score(chosen.row).value - best_score) / abs(best_score)
            broken = "; ".join(breach.text for breach in question.breaches(chosen, ranker))
            print(
                f"  {chosen.name}: {gap:.1%} from the grid's best, {broken or 'within the limits'}",
                flush=True,
            )
            if chosen.name != answer.best.name:
                print(f"  The grid's best is {answer.best.name}", flush=True)


if __name__ == "__main__":
    main()
