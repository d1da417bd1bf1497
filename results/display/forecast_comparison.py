"""This module prints the output of `compare` when at least one of the folders is a forecast."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich.console import Console

from results import units
from results.columns import LATENCY, MEMORY, Column, Row
from results.display import terminal
from results.display.forecast_columns import spread, yes_or_no
from results.forecast.accuracy import Accuracy, FirstChoice, Trial, score
from results.forecast.notes import corrections
from results.ranking.compare import Comparison, Pair
from results.ranking.tasks import row_name
from results.store.records import Status
from results.tables.rows import number

_AGAINST = ("forecast", "measured", "error", "forecast memory", "measured memory", "memory error")
_MEMORY = ("forecast memory", "measured memory", "memory error", "bytes", "fits")
_BESIDE = ("A", "B", "B/A", "memory A", "memory B", "memory B/A")
_UNTIMED = {
    "shared": "ranks outnumbered the devices, so the time says nothing of the forecast",
    "emulated": "FP8 or sparsity had no fast kernel, so the time says nothing of a device that has one",
    "other device": "it ran on another kind of device than the forecast was made on",
    "other nodes": "it ran on another number of nodes than the forecast assumed: see launcher.gpus_per_node",
    "given": "the forecast learned from this point",
}


def print_accuracy(console: Console, accuracy: Accuracy) -> None:
    """Print each point's forecast beside its measurement, and then sum up the errors."""
    forecast, measured, trials = accuracy.forecast.folder, accuracy.measured.folder, accuracy.trials
    console.print(f"Forecast: {forecast.path}\nMeasured: {measured.path}\n", soft_wrap=True)
    swept = list(dict.fromkeys([*forecast.plan.swept, *measured.plan.swept]))
    terminal.print_table(
        console, [_against(trial, swept) for trial in trials], _AGAINST, swept, detachable=_MEMORY
    )
    terminal.print_lines(console, list(_notes(accuracy)))

    pairs = [(str(trial.measured["point"]), str(trial.forecast["point"])) for trial in trials]
    lines = [
        f"  {key}: forecast with {theirs}, measured with {ours}"
        for key, (ours, theirs) in accuracy.matching.notable(pairs).items()
    ]
    terminal.print_lines(console, lines and ["What differs:", *lines])
    terminal.print_lines(console, list(_summary(accuracy)))

    choices = sorted(accuracy.first_choices(), key=lambda choice: (choice.task, choice.ranks))
    for task, group in groupby(choices, key=lambda choice: choice.task):
        terminal.print_lines(console, [f"First choices for {task}"], "bold")
        for choice in group:
            title = f"{units.counted(choice.ranks, 'rank')}, {choice.kind}"
            terminal.print_wrapped(console, f"  {title}: {_outcome(choice, measured.plan.swept)}.")


def print_forecasts(console: Console, comparison: Comparison) -> None:
    """Print the points of two forecasts side by side."""
    a, b = comparison.a.folder, comparison.b.folder
    console.print("Two forecasts are compared, so nothing here was measured.", style="bold")
    console.print(f"A: {a.path}\nB: {b.path}\n", soft_wrap=True)
    terminal.print_table(
        console, [_beside(pair, a.plan.swept) for pair in comparison.pairs], _BESIDE, a.plan.swept
    )
    sides = {"A": comparison.a, "B": comparison.b}
    learned = []
    for side, merge in sides.items():
        learned += [f"{side}: {line}" for line in corrections(merge.rows.values())]
    terminal.print_lines(console, learned)


def _against(trial: Trial, swept: Sequence[str]) -> dict[str, str]:
    forecast, measured = trial.forecast, trial.measured
    sent = f"{units.rate(forecast.get('sent_bytes'))} ≠ {units.rate(measured.get('sent_bytes'))}"
    fit = yes_or_no(forecast.get("forecast_fits"))
    return {
        "point": str(measured["point"]),
        **{key: units.label(measured.get(key, forecast.get(key))) for key in swept},
        "forecast": _latency(forecast),
        "range": spread(forecast),
        "measured": _latency(measured),
        "error": trial.untimed or _signed(trial.latency_error),
        "inside": yes_or_no(trial.inside),
        "forecast memory": units.size(forecast.get(MEMORY.name)),
        "measured memory": units.size(measured.get("peak_memory_bytes")),
        "memory error": _signed(trial.memory_error),
        "bytes": {True: "equal", False: sent, None: ""}[trial.same_bytes],
        "fits": f"{fit}, but {measured['status']}" if trial.fit_held is False else fit,
    }


def _notes(accuracy: Accuracy) -> Iterator[str]:
    yield from corrections(accuracy.forecast.rows.values())
    for why, meaning in _UNTIMED.items():
        if any(trial.untimed == why for trial in accuracy.trials):
            yield f"A row marked {why} has no latency error, as {meaning}."
    for side, lacks, judged in (
        (
            accuracy.forecast,
            "The real sweep has no result",
            {trial.forecast["point"] for trial in accuracy.trials},
        ),
        (
            accuracy.measured,
            "The forecast has no result",
            {trial.measured["point"] for trial in accuracy.trials},
        ),
    ):
        ended = {point for point, row in side.rows.items() if row["status"] in (Status.OK, Status.OOM)}
        if unmatched := ended - judged:
            yield f"{lacks} for {units.counted(len(unmatched), 'point')} of the other folder."


def _summary(accuracy: Accuracy) -> Iterator[str]:
    total = score(accuracy.trials)
    if total is None:
        yield "No latency of a point on several ranks can be judged."
    else:
        points = units.counted(total.points, "point")
        error = f"{total.median_error:.1%}"
        yield f"The median absolute error in latency is {error}, over {points} of several ranks."
        if total.inside is not None:
            yield (
                f"{total.inside:.0%} of those points ran inside their ranges. "
                f"The median range is ±{total.median_half_width:.1%}."
            )
    largest = accuracy.largest_memory_error
    if largest is not None:
        points = units.counted(len(accuracy.memory_errors), "point")
        yield f"The largest error in peak memory is {largest:.1%}, over {points}."
    yield from _tally("The bytes sent are equal", (trial.same_bytes for trial in accuracy.trials))
    yield from _tally("The forecast of what fits is right", (trial.fit_held for trial in accuracy.trials))


def _tally(claim: str, outcomes: Iterable[bool | None]) -> Iterator[str]:
    judged = [outcome for outcome in outcomes if outcome is not None]
    if judged:
        yield f"{claim} for {sum(judged)} of {units.counted(len(judged), 'point')}."


def _outcome(choice: FirstChoice, swept: Sequence[str]) -> str:
    settings = [key for key in swept if choice.chosen.measured.get(key) != choice.best.measured.get(key)]
    chosen, best = (row_name(trial.measured, settings) for trial in (choice.chosen, choice.best))
    if not choice.slowdown:
        return f"{chosen} was the best of {choice.rivals}"
    if math.isinf(choice.slowdown):
        return f"{chosen} ended as {choice.chosen.measured['status']}; the best of {choice.rivals} was {best}"
    return f"{chosen} ran {choice.slowdown:.1%} slower than {best}, the best of {choice.rivals}"


def _beside(pair: Pair, swept: Sequence[str]) -> dict[str, str]:
    a, b = pair.a, pair.b
    fit_a, fit_b = yes_or_no(a.get("forecast_fits")), yes_or_no(b.get("forecast_fits"))
    return {
        "point": str(a["point"]),
        "in B": "" if a["point"] == b["point"] else str(b["point"]),
        **{key: units.label(a.get(key)) for key in swept},
        "A": _latency(a),
        "B": _latency(b),
        "B/A": _ratio(pair, LATENCY),
        "memory A": units.size(a.get(MEMORY.name)),
        "memory B": units.size(b.get(MEMORY.name)),
        "memory B/A": _ratio(pair, MEMORY),
        "fits": fit_a if fit_a == fit_b else f"{fit_a or '?'} → {fit_b or '?'}",
    }


def _ratio(pair: Pair, figure: Column) -> str:
    ratio = number(pair.b, figure.name) / (number(pair.a, figure.name) or math.nan)
    return "" if math.isnan(ratio) else units.ratio(ratio)


def _latency(row: Row) -> str:
    return units.seconds(row.get("latency_s")) if row["status"] == Status.OK else str(row["status"])


def _signed(error: float | None) -> str:
    return "" if error is None else f"{error:+z.1%}"
