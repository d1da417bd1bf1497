"""This module gives the result of a search as sentences, and as recipe.yaml."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.export import generation
from launcher.export.engines import python
from launcher.search import close_calls
from launcher.search.contest import Contest
from launcher.search.tuner import Answer
from parallel.layout import AXES
from results import units
from results.display import picks
from results.ranking.limits import Breach, latency_option
from results.ranking.options import Option
from results.ranking.pick import Pick
from results.store.files import atomically
from results.store.records import Status, one_line
from results.store.secrets import Secrets
from results.tables.rows import number
from workloads.deploy.recipe import Recipe, Weights, encode
from workloads.pipeline.arguments import takes_pictures
from workloads.spec import BadInput

RECIPE_FILE = "recipe.yaml"
_MOST_BEATEN, _MOST_FAILURES = 3, 5
_FIGURES = ("latency_s", "end_to_end_s", "gpu_seconds_per_sample", "peak_memory_bytes", "worst_psnr_db")
_PROMPTS = ("prompt", "negative_prompt", "class_labels")


def paragraphs(answer: Answer) -> Iterator[str]:
    """Yield the winner, what it beat, why each better row was rejected, and how much was searched."""
    contest, pick = answer.contest, answer.pick
    yield from picks.winner(pick, contest.question)
    if pick.best:
        yield from (picks.wrapped(text, 1) for text in _confirmation(contest, pick.best))
        yield from _beaten(contest, pick, pick.best)
        yield from picks.rejections(pick, pick.rejected)
    else:
        yield from picks.rejections(pick, pick.misses)
        yield from _relaxations(pick)
    yield from _failures(contest)
    yield from picks.notes(pick)
    yield picks.wrapped(_coverage(answer), 1)


def _confirmation(contest: Contest, best: Option) -> Iterator[str]:
    confirmation = contest.confirmation(best) if best.lossy and contest.problem.held_out else None
    if confirmation:
        prompts = confirmation.point.config["workload"].get("prompt_list") or ()
        if confirmation.point.config["seed"] == best.point.config["seed"]:
            unseen = f"{units.counted(len(prompts), 'prompt')} that the search did not see"
        else:
            unseen = "another seed, as there were no other prompts to try"
        figures = picks.quality(confirmation, contest.question)
        yield f"Its quality held on {unseen} (row {confirmation.point.id}): {figures}."
    if best.forecast:
        yield (
            f"Only a forecast could be had: no row that ran is within the limits, and this machine can time "
            f"only {units.counted(contest.problem.devices or 1, 'rank')}. Run tune where there are more."
        )


def _beaten(contest: Contest, pick: Pick, best: Option) -> Iterator[str]:
    """Yield the nearest runners-up, and the plainest row, with how much worse each is."""
    ranker, goal = contest.question.ranker(pick.task), contest.question.goal(pick.task)
    beaten = [option for option in pick.runners_up if option not in pick.ties][:_MOST_BEATEN]
    plainest = pick.task.options[0]
    is_worse = plainest.eligible and ranker.beats(best.row, plainest.row)
    if is_worse and plainest not in beaten and ranker.score(plainest.row).value < math.inf:
        beaten.append(plainest)
    if beaten:
        yield picks.wrapped("It beat:", 1)
    for option in beaten:
        if ranker.objective:
            margin = f"its {goal} is {units.rate(option.row.get(goal))}"
        else:
            ratio = ranker.score(option.row).value / ranker.score(best.row).value
            margin = f"its {goal} is {units.ratio(ratio)} the winner's"
        yield picks.wrapped(f"{picks.name(option, pick)}: {margin}.", 2)


def _relaxations(pick: Pick) -> Iterator[str]:
    """Yield the smallest change to each limit that would admit a row. Rows that really ran come first."""
    changes = {
        option: _relaxed_limits(option, breaches)
        for option, breaches in pick.rejected
        if all(breach.relaxed for breach in breaches)
    }
    fewest = min(map(len, changes.values()), default=0)
    advice: dict[tuple[str, ...], str] = {}
    for option in sorted(changes, key=lambda option: option.forecast):
        if len(changes[option]) == fewest:
            text = f"{' and '.join(changes[option].values())} would admit {picks.name(option, pick)}."
            advice.setdefault(tuple(sorted(changes[option])), text)
    if advice:
        yield picks.wrapped("To get an answer, relax a limit and run the command again:", 1)
    yield from (picks.wrapped(text, 2) for text in advice.values())


def _relaxed_limits(option: Option, breaches: list[Breach]) -> dict[str, str]:
    """Return the option that would lift each breached limit, by the limit's name."""
    options = {}
    # A row may miss a limit both in the search and in its confirmation. The larger miss counts.
    for breach in sorted(breaches, key=lambda breach: breach.excess):
        name = breach.relaxed.rpartition("=")[0] or breach.relaxed.split()[0]
        options[name] = breach.relaxed
    if "--max-latency" in options:  # a row at the limit would be timed again, and be over it half the time
        options["--max-latency"] = latency_option(option.wait_s + close_calls.margin_s(option))
    return options


def _failures(contest: Contest) -> Iterator[str]:
    failed = [option for option in contest.candidates if option.row["status"] != Status.OK]
    by_cause: dict[str, list[Option]] = defaultdict(list)
    for option in failed:
        reason = one_line(str(option.row["reason"]), 200).removesuffix(".")
        by_cause[f"{option.row['status']}: {reason}"].append(option)
    if failed:
        yield picks.wrapped("These have no result:", 1)
    for cause, (first, *others) in list(by_cause.items())[:_MOST_FAILURES]:
        subject = f"{first.name} and {len(others)} more are" if others else f"{first.name} is"
        yield picks.wrapped(f"{subject} {cause}.", 2)
    if len(by_cause) > _MOST_FAILURES:
        yield picks.wrapped("results.csv lists the others.", 2)
    if any(option.row["status"] == Status.FAILED for option in failed):
        folder = picks.short_path(contest.trials.folder.path)
        retry = shlex.join(["shardsweep", "resume", folder, "--retry-failed"])
        yield f"  To run those again before you repeat the search: {retry}"


def _coverage(answer: Answer) -> str:
    budget, total = answer.contest.trials.budget, len(answer.contest.problem.space.settings)
    text = f"The search tried {answer.tried} of {units.counted(total, 'setting')}"
    text += f", and their results ruled out {answer.ruled_out} more." if answer.ruled_out else "."
    if budget.ran_out:
        text += f" The budget of {budget.text} cut it short; with a larger one, the same command goes on."
    elif answer.tried + answer.ruled_out < total and not budget.text:
        text += " With --budget, the same command goes on to try more."
    return text


def write_recipe(contest: Contest, best: Option) -> Path:
    """Write the winner's recipe into the sweep folder, and return its path."""
    folder = contest.trials.folder
    path = folder.path / RECIPE_FILE
    with atomically(path) as scratch:
        scratch.write_bytes(encode(_recipe(contest, best)))
    return path


def _recipe(contest: Contest, best: Option) -> Recipe:
    objective = best.point.traits.objective
    columns = [*_FIGURES, *(bound.column for bound in contest.question.limits.bounds)]
    columns += [objective.column] if objective else []
    figures = {column: number(best.row, column) for column in columns}
    unused_axes = {f"parallel.{axis}=1" for axis in AXES}
    chosen = contest.lines_of(best)
    lines = [line for line in chosen if line not in unused_axes]
    given = contest.problem.planner.other_keys(chosen)
    recipe = Recipe(
        format=1,
        sweep=str(best.merge.folder.path),
        point=best.point.id,
        measured=not best.forecast,
        checked=best.kind != "unchecked",
        ranks=best.point.n_gpus,
        device=str(best.row.get("device")),
        dtype=best.point.config["dtype"],
        overrides=[Secrets(os.environ).censor(line, lines) for line in lines],
        given=[Secrets(os.environ).censor(line, given) for line in given],
        figures={column: figure for column, figure in figures.items() if not math.isnan(figure)},
        limits=contest.question.limits.in_words(),
    )
    if not contest.problem.staged:
        return recipe
    config = best.point.config
    model = config.get("model") or {}
    fingerprint = (best.quality_from or best).row.get("weights_fingerprint")
    loras = [model.get(key) or [] for key in ("lora", "lora_2")]
    weights = Weights(
        name=str(best.point.weights),
        checkpoint=model.get("checkpoint"),
        revision=model.get("revision"),
        transformer_from=model.get("transformer_from"),
        loras=[name for given in loras for name in ([given] if isinstance(given, str) else given)],
        transformer=dict(model.get("transformer") or {}),
        fingerprint=str(fingerprint) if fingerprint else None,
    )
    recipe = msgspec.structs.replace(recipe, weights=weights, scheduler=dict(model.get("scheduler") or {}))
    with suppress(BadInput):  # the answer says why `parallelize` cannot run this row
        run = generation.of_row(best.merge, best.point)
        content = [*_PROMPTS, *filter(takes_pictures, run.call)]
        call = {name: value for name, value in run.call.items() if name not in content}
        recipe = msgspec.structs.replace(recipe, call=call, vae_tile=run.vae_tile)
        recipe = msgspec.structs.replace(recipe, parallelize=python.arguments(run))
    return recipe
