"""The answer of `pick`: as lines for people, and as rows for programs."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from results import units
from results.ranking import verdict
from results.ranking.options import Option, known
from results.ranking.pick import Pick, Question
from results.tables.merge import Merge

if TYPE_CHECKING:
    import pandas as pd

_NAMED = 3  # ties in one line
_ADDED = ("work", "folder", "forecast", "gpu_seconds_per_sample", "cost_per_sample", "ties", "remarks")


def lines(pick: Pick, question: Question) -> list[str]:
    """A heading, and what goes under it."""
    objective = pick.work.options[0].point.traits.objective
    goal = question.by or (objective.column if objective else "latency")
    limits = question.limits
    if pick.best and limits.is_under_psnr(pick.best):  # a note says why it wins all the same
        limits = replace(limits, min_psnr=None)
    heading = f"{pick.work.title}: by {goal}" + (f", with {limits}" if str(limits) else "")
    labelled = list(_labelled(pick, question))
    width = max(len(label) for label, _ in labelled)
    repeated = [
        label == before for (label, _), (before, _) in zip(labelled, [("", ""), *labelled], strict=False)
    ]
    return [heading] + [
        f"  {'' if again else label:{width}}  {text}"
        for (label, text), again in zip(labelled, repeated, strict=True)
    ]


def _labelled(pick: Pick, question: Question) -> Iterator[tuple[str, str]]:
    if pick.best:
        yield "forecast" if pick.best.forecast else "pick", _described(pick.best, pick, question)
    else:
        yield "pick", "no row is within the limits" if pick.misses else "no row can win"
    if pick.ties:
        yield "a tie with", units.listed([_name(option, pick) for option in pick.ties], _NAMED)
    if pick.measured:
        yield "best measured", _described(pick.measured, pick, question)
    yield from (("better, but" if pick.best else "nearest", miss) for miss in misses(pick))
    yield from (("note", remark) for remark in pick.remarks)


def misses(pick: Pick) -> list[str]:
    return [f"{_name(one, pick)}: {'; '.join(b.text for b in breaches)}" for one, breaches in pick.misses]


def _name(option: Option, pick: Pick) -> str:
    """With its folder, if the work has several."""
    several = any(other.merge is not option.merge for other in pick.work.options)
    folder = f" in {os.path.relpath(option.merge.folder.path)}" if several else ""
    return option.name + folder + (" (forecast)" if option.forecast and option is not pick.best else "")


def _described(option: Option, pick: Pick, question: Question) -> str:
    money, objective = question.money(option), option.point.traits.objective
    figures = [
        objective and f"{objective.column} {units.rate(option.row.get(objective.column))}",
        f"{units.seconds(option.latency_s)} on {units.counted(option.point.n_gpus, 'rank')}",
        f"{units.rate(option.gpu_seconds)} GPU-seconds a sample",
        money and f"{units.rate(1000 * money)} for 1,000 samples",
        units.size(known(option.card_bytes)),
        not option.lossy and option.kind != "unchecked" and "exact",
        (option.lossy or question.limits.is_under_psnr(option)) and verdict.picture_quality(option.row),
    ]
    return f"{_name(option, pick)}: {', '.join(str(figure) for figure in figures if figure)}"


def table(picks: Sequence[Pick], question: Question) -> "pd.DataFrame":
    """The winners' rows of `results.csv`, with the columns of `_ADDED`."""
    import pandas as pd

    results, rows = cache(Merge.results), []
    for pick in picks:
        if best := pick.best:
            whole = results(best.merge)
            cells: tuple[Any, ...] = (
                pick.work.title,
                str(best.merge.folder.path),
                best.forecast,
                best.gpu_seconds,
                question.money(best) or math.nan,
                [[_name(option, pick) for option in pick.ties]],
                [pick.remarks],
            )
            rows.append(
                whole[whole["point"] == best.point.id].assign(**dict(zip(_ADDED, cells, strict=True)))
            )
    empty = results(picks[0].work.options[0].merge)[:0].assign(**dict.fromkeys(_ADDED))
    return pd.concat(rows, ignore_index=True) if rows else empty


def as_json(picked: "pd.DataFrame") -> str:
    """An empty cell is null. JSON has no infinity for the PSNR of equal pictures, but 1e999 reads as it."""

    def cell(value: Any) -> Any:
        return msgspec.Raw(b"1e999") if value == math.inf else value

    rows = [{name: cell(value) for name, value in row.items()} for row in picked.to_dict("records")]
    return msgspec.json.format(msgspec.json.encode(rows)).decode()
