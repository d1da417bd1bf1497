"""What is printed: an engine's script, under comments that say what was measured and what was left out."""

import textwrap
from dataclasses import dataclass
from typing import Any

from launcher.export import recipe as recipes
from launcher.export.engine import Engine
from launcher.export.engines import diffusers, python, sglang, vllm_omni, xdit
from launcher.export.recipe import Recipe
from results import units
from results.columns import Row
from results.store.records import Point, Status, one_line
from results.store.secrets import PLACEHOLDER
from results.tables.merge import Merge
from results.tables.rows import why_untimed
from workloads.spec import BadInput

ENGINES: dict[str, Engine] = {
    "python": python,
    "xdit": xdit,
    "sglang": sglang,
    "vllm-omni": vllm_omni,
    "diffusers": diffusers,
}
_UNFINISHED = (Status.PENDING, Status.RUNNING, Status.CANCELLED)


@dataclass(frozen=True)
class Page:
    text: str
    warnings: list[str]  # where it computes something else than the row did. The text has them too


def export(merge: Merge, point: Point, to: str) -> Page:
    """Raises `BadInput`, with the reason, if the row or the engine does not allow it."""
    row, engine = merge.rows[point.id], ENGINES[to]
    try:
        if row["status"] not in (Status.OK, *_UNFINISHED):
            raise BadInput(f"its status is {row['status']}: {row['reason']}")
        recipe = recipes.read(point, row, merge.states[point.id].records)
    except BadInput as why:
        raise BadInput(f"{point.id} cannot be exported: {why}") from None
    try:
        script = engine.write(recipe)
    except BadInput as why:
        raise BadInput(f"{engine.NAME} cannot run {point.id}: {why}") from None

    warnings = [*_other_weights(recipe), *_left_out(recipe, script.carried, script.body)]
    notes = [_time(point, row, recipe, engine), *warnings, *script.notes]
    if not script.launch and not {"height", "width"} <= recipe.call.keys():
        notes.append("The row left the size to diffusers' default, which this engine's may not be.")
    if recipe.nodes > 1:
        notes.append(
            f"Start it on each of {recipe.nodes} nodes, with NODE_RANK (from 0) and MASTER_ADDR set."
        )
    # Python takes an encoding from the first two lines, so no text of a user's goes there.
    lines = [f"Row {point.id} ({recipe.layout}), for {engine.NAME}.", ""]
    lines += ["Save this as generate.py, and run:", "", f"    {script.launch}", ""] * bool(script.launch)
    for note in notes:
        lines += textwrap.wrap(one_line(note, 2000), 108, break_long_words=False, break_on_hyphens=False)
    comments = [f"# {line}".rstrip() for line in lines]
    return Page(
        "\n".join([*["#!/usr/bin/env bash"] * (not script.launch), *comments, "", script.body, ""]), warnings
    )


def _time(point: Point, row: Row, recipe: Recipe, engine: Engine) -> str:
    if row["status"] != Status.OK:
        return f"This row is {row['status']}: shardsweep has neither timed it nor checked its output."
    untimed = {"": "", "shared": ", shared", "emulated": ", with FP8 emulated"}[why_untimed(row)]
    where = f"{units.counted(point.n_gpus, 'rank')} ({row.get('device')}{untimed})"
    what = "the pipeline's whole call" if recipe.whole_call else "denoising, with no text encoder or VAE"
    whose = "this program's" if engine is python else f"that of {engine.NAME}"
    ours = f"That is shardsweep's own time for {what}, and not {whose}."
    if point.forecast:
        time = units.seconds(row.get("forecast_latency_s"))
        fit = " It is forecast not to fit in memory." * (row.get("forecast_fits") is False)
        return f"This row is a forecast, and no measurement: {time} on {where}.{fit} {ours}"
    unchecked = " Its output was not checked against one rank." * (not row.get("checked"))
    return f"It took {units.seconds(row['latency_s'])} on {where}. {ours}{unchecked}"


def _other_weights(recipe: Recipe) -> list[str]:
    weights = recipe.weights
    if not weights.stands_for:
        return []
    text = f"The row ran model={weights.stands_for} with no checkpoint, and this loads {weights.checkpoint}"
    if weights.same_size:
        return [f"{text}, which has the same architecture."]
    return [f"{text}. That is another size of model, of which the row's time says nothing."]


def _left_out(recipe: Recipe, carried: set[str], body: str) -> list[str]:
    left = [f"{name}={_shown(value)}" for name, value in recipe.settings().items() if name not in carried]
    lines = [f"Not carried: {'; '.join(left)}."] if left else []
    if unset := ", ".join(name for name in recipe.config.env if name not in recipe.env):
        lines.append(f"Left out of env, as a secret or as no name for a shell: {unset}.")
    if hidden := dict.fromkeys(found[0] for found in PLACEHOLDER.finditer(body)):
        lines.append(f"The sweep stored no secrets, so put back the text of {', '.join(hidden)}.")
    return lines


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else one_line(units.label(value), 200)
