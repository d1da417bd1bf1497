"""This module says which engines can run a row, for the option `--for` of `pick` and `tune`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from launcher.export import generation
from launcher.export.page import ENGINES
from results.columns import Row
from results.ranking.limits import Breach
from results.ranking.options import Option
from results.ranking.pick import Pick, Question, pick
from results.store.records import Point, RankRecord
from workloads.spec import BadInput, require_one_of


def why_not(target: str, point: Point, row: Row, records: list[RankRecord]) -> str | None:
    """Return why an engine cannot run a point with the methods that its time and memory depend on."""
    if target == "python" and point.config["workload"].get("name") == "pipeline":
        return None  # `parallelize` is what runs such a point
    engine = ENGINES[target]
    try:
        asked = generation.of_point(point, row, records)
        script = engine.write(asked)
    except BadInput as error:
        return f"{engine.NAME} cannot run it: {error}"
    needed = [*asked.methods, "parallel.fsdp"] if asked.layout.shard_weights else list(asked.methods)
    if dropped := [name for name in needed if name not in script.carried]:
        return f"{engine.NAME} would run it without its {' and '.join(dropped)}"
    return None


def _why_not_option(target: str, option: Option) -> str | None:
    return why_not(target, option.point, option.row, option.merge.states[option.point.id].records)


def breaches(target: str, option: Option) -> Iterator[Breach]:
    """Yield a breach if the engine cannot run the row."""
    if reason := _why_not_option(target, option):
        yield Breach(reason)


def with_destinations(answer: Pick) -> Pick:
    """Add a remark if `parallelize` cannot run the winner. It names the engines that can."""
    best = answer.best
    if best is None or best.point.config["workload"].get("name") not in generation.WORKLOADS:
        return answer
    reason = _why_not_option("python", best)
    if reason is None:
        return answer
    if able := [target for target in ENGINES if _why_not_option(target, best) is None]:
        where = f"It can be exported to {' or '.join(able)}"
    else:
        where = "No other engine can run it either"
    remark = f"{reason}. {where}, and --for python picks among the rows that parallelize can run."
    return replace(answer, remarks=[*answer.remarks, remark])


def pick_for_target(
    folders: Sequence[str | os.PathLike[str]], question: Question, target: str | None
) -> list[Pick]:
    """Pick among the rows that `target` can run. With no target, say where each winner can go."""
    if target is None:
        return [with_destinations(answer) for answer in pick(folders, question)]
    require_one_of("target", target, ENGINES)
    return pick(folders, replace(question, checks=(*question.checks, partial(breaches, target))))
