"""This module shows the answer of `pick`: as sentences for people, and as rows for programs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from results import units
from results.display import fitting
from results.ranking import verdict
from results.ranking.limits import Breach
from results.ranking.options import Option, known
from results.ranking.pick import Pick, Question
from results.tables.merge import Merge

if TYPE_CHECKING:
    import pandas as pd

_MOST_TIES = 3
_ADDED_COLUMNS = (
    "work",
    "folder",
    "forecast",
    "gpu_seconds_per_sample",
    "cost_per_sample",
    "ties",
    "remarks",
)


def wrapped(text: str, depth: int = 0) -> str:
    """Return text that is indented by `depth` levels and broken to fit 100 columns."""
    indent = "  " * depth
    return fitting.wrapped(text, indent, indent + "  ")


def heading(pick: Pick, question: Question) -> str:
    """Return the line that names the task, the goal and the limits."""
    limits = question.limits
    if pick.best and limits.quality_shortfalls(pick.best):  # a note says why the row wins all the same
        row = pick.best.row
        kept = tuple(bound for bound in limits.bounds if not bound.is_about_quality(row))
        limits = replace(limits, min_psnr=None, bounds=kept)
    conditions = f", with {', '.join(limits.in_words())}" if limits.in_words() else ""
    return wrapped(f"{pick.task.title}: by {question.goal(pick.task)}{conditions}")


def body(pick: Pick, question: Question) -> list[str]:
    """Return the paragraphs that go under the heading."""
    return [*winner(pick, question), *rejections(pick, pick.misses), *notes(pick)]


def winner(pick: Pick, question: Question) -> Iterator[str]:
    """Yield the paragraphs that name the best row, give its figures, and name the rows that tie with it."""
    if pick.best is None:
        yield wrapped("No row is within the limits." if pick.rejected else "No row can win.", 1)
        return
    yield wrapped(f"Pick {name(pick.best, pick)}.", 1)
    yield wrapped(_figures(pick.best, question), 1)
    if pick.ties:
        tied = [name(option, pick) for option in pick.ties]
        yield wrapped(f"It ties with {units.listed(tied, _MOST_TIES)}.", 1)
    if measured := pick.best_measured:
        yield wrapped(f"The best measured row is {name(measured, pick)}. {_figures(measured, question)}", 1)


def rejections(pick: Pick, rejected: Sequence[tuple[Option, list[Breach]]]) -> Iterator[str]:
    """Yield a paragraph for each of these rows, with the reasons why it did not win."""
    if rejected:
        yield wrapped("These rows rank higher, but were rejected:" if pick.best else "These come nearest:", 1)
    for option, breaches in rejected:
        yield wrapped(_rejection(option, breaches, pick) + ".", 2)


def notes(pick: Pick) -> list[str]:
    return [wrapped(f"Note: {remark}", 1) for remark in pick.remarks]


def misses(pick: Pick) -> list[str]:
    """Return one unwrapped line for each of the nearest rejected rows."""
    return [_rejection(option, breaches, pick) for option, breaches in pick.misses]


def _rejection(option: Option, breaches: list[Breach], pick: Pick) -> str:
    return f"{name(option, pick)}: {'; '.join(breach.text for breach in breaches)}"


def name(option: Option, pick: Pick) -> str:
    """Return an option's name. It includes the folder if the task's rows come from several."""
    text = option.name
    if any(other.merge.folder.path != option.merge.folder.path for other in pick.task.options):
        text += f" in {short_path(option.merge.folder.path)}"
    return f"{text} (forecast)" if option.forecast else text


def short_path(path: Path) -> str:
    """Return an absolute path as a user would type it: relative only if it lies in the working directory."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _figures(option: Option, question: Question) -> str:
    """Return sentences with a row's objective, time, memory, cost and quality."""
    sentences = []
    if objective := option.point.traits.objective:
        sentences.append(f"Its {objective.column} is {units.rate(option.row.get(objective.column))}.")
    takes, costs = ("would take", "would cost") if option.forecast else ("takes", "costs")
    time = f"It {takes} {units.seconds(option.latency_s)} on {units.counted(option.point.n_gpus, 'rank')}"
    if option.end_to_end_s and option.end_to_end_s != option.latency_s:
        time += f" ({units.seconds(option.end_to_end_s)} end to end)"
    if memory := units.size(known(option.card_bytes)):
        time += f", with {memory} of memory a rank"
    cost = f"It {costs} {units.rate(option.gpu_seconds)} GPU-seconds a sample"
    if money := question.money(option):
        cost += f", or {units.rate(1000 * money)} per 1,000 samples"
    sentences += [f"{time}.", f"{cost}."]
    if option.lossy:
        sentences.append(f"It is lossy: {quality(option, question)}.")
    elif option.kind != "unchecked":
        sentences.append("It is exact.")
    return " ".join(sentences)


def quality(option: Option, question: Question) -> str:
    """Return a row's PSNR, and its figure for every other measure of quality that has a limit."""
    option = option.quality_from or option
    figures = [verdict.picture_quality(option.row)]
    for bound in question.limits.bounds:
        if bound.is_about_quality(option.row):
            figures.append(f"{bound.column} {option.figure(bound.column):.4g}")
    return ", ".join(filter(None, figures))


def table(picks: Sequence[Pick], question: Question) -> "pd.DataFrame":
    """Return the winners' rows of `results.csv`, with some more columns about each pick."""
    import pandas as pd

    results_of = cache(Merge.results)
    rows = []
    for pick in picks:
        if best := pick.best:
            ties = [name(option, pick) for option in pick.ties]
            cells: tuple[Any, ...] = (
                pick.task.title,
                str(best.merge.folder.path),
                best.forecast,
                best.gpu_seconds,
                question.money(best) or math.nan,
                [ties],  # a list in a list is one cell
                [pick.remarks],
            )
            results = results_of(best.merge)
            row = results[results["point"] == best.point.id]
            rows.append(row.assign(**dict(zip(_ADDED_COLUMNS, cells, strict=True))))
    if rows:
        return pd.concat(rows, ignore_index=True)
    no_rows = results_of(picks[0].task.options[0].merge)[:0]
    return no_rows.assign(**dict.fromkeys(_ADDED_COLUMNS))


def as_json(picked: "pd.DataFrame") -> str:
    """Return the table as a JSON list, with null for an empty cell.

    JSON has no infinity for the PSNR of equal pictures, so that is written as 1e999, which reads as infinity.
    """
    started = picked["started_at"].dt.strftime("%Y-%m-%dT%H:%M:%S+00:00")
    rows = picked.assign(started_at=started).to_dict("records")
    for row in rows:
        for column, value in row.items():
            if value == math.inf:
                row[column] = msgspec.Raw(b"1e999")
    return msgspec.json.format(msgspec.json.encode(rows)).decode()
