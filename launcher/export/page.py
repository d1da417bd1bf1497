"""This module builds what `export` prints: an engine's script, under comments about the row."""

import textwrap
from dataclasses import dataclass
from typing import Any

from launcher.export.engine import Engine, Script
from launcher.export.engines import diffusers, python, sglang, vllm_omni, xdit
from launcher.export.generation import Generation, of_row
from results import units
from results.columns import Row
from results.store.records import Point, Status, one_line
from results.store.secrets import PLACEHOLDER
from results.store.state import NO_RESULT
from results.tables.merge import Merge
from results.tables.row_warnings import LESS_FOR_THE_VAE
from results.tables.rows import is_too_large_to_decode, why_untimed
from workloads.spec import BadInput

ENGINES: dict[str, Engine] = {
    "python": python,
    "xdit": xdit,
    "sglang": sglang,
    "vllm-omni": vllm_omni,
    "diffusers": diffusers,
}
_COMMENT_WIDTH = 98  # with the leading "# ", a line fits 100 columns
_UNTIMED = {"": "", "shared": ", shared", "emulated": ", emulated"}


@dataclass(frozen=True)
class Page:
    """A Page is an exported program or command."""

    text: str
    warnings: list[str]  # the ways in which it differs from the row. The text holds them too


def export(merge: Merge, point: Point, to: str) -> Page:
    """Return the page that runs a row on an engine. Raise `BadInput` if the row or the engine forbids it."""
    row, engine = merge.rows[point.id], ENGINES[to]
    try:
        if row["status"] not in (Status.OK, *NO_RESULT):
            raise BadInput(f"its status is {row['status']}: {row['reason']}")
        generation = of_row(merge, point)
    except BadInput as error:
        raise BadInput(f"{point.id} cannot be exported: {error}") from None
    try:
        script = engine.write(generation)
    except BadInput as error:
        raise BadInput(f"{engine.NAME} cannot run {point.id}: {error}") from None

    warnings = [*_weights_warnings(generation), *_omission_warnings(generation, script)]
    if is_too_large_to_decode(row):
        warnings.append(f"The row's VAE ran out of memory, so this may too; {LESS_FOR_THE_VAE}.")
    notes = [_time_note(point, row, generation, engine), *warnings, *script.notes]
    if not script.launch and not {"height", "width"} <= generation.call.keys():
        notes.append("The row used diffusers' default size, and this engine's default may differ.")
    if generation.nodes > 1:
        notes.append(
            f"Start it on each of {generation.nodes} nodes, with NODE_RANK (from 0) and MASTER_ADDR set."
        )

    # Python takes an encoding from the first two lines, so no text of a user's goes there.
    comments = [f"This runs row {point.id} ({generation.layout})", f"with {engine.NAME}.", ""]
    if script.launch:
        comments += ["Save this as generate.py, and run:", "", f"    {script.launch}", ""]
    for note in notes:
        text = one_line(note, 2000)
        comments += textwrap.wrap(text, _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = [] if script.launch else ["#!/usr/bin/env bash"]
    lines += [f"# {comment}".rstrip() for comment in comments]
    return Page("\n".join([*lines, "", script.body, ""]), warnings)


def _time_note(point: Point, row: Row, generation: Generation, engine: Engine) -> str:
    """Return sentences that give the row's time, and say what that time covers."""
    if row["status"] != Status.OK:
        return f"This row is {row['status']}: shardsweep has neither timed it nor checked its output."
    where = f"{units.counted(point.n_gpus, 'rank')} ({row.get('device')}{_UNTIMED[why_untimed(row)]})"
    if point.forecast:
        time = units.seconds(row.get("forecast_latency_s"))
        sentences = [f"This row is a forecast, and no measurement: {time} on {where}."]
        if row.get("forecast_fits") is False:
            sentences.append("It is forecast not to fit in memory.")
    else:
        sentences = [f"It took {units.seconds(row['latency_s'])} on {where}."]
    what = "the pipeline's whole call" if generation.whole_call else "denoising, with no text encoder or VAE"
    whose = "this program's" if engine is python else f"that of {engine.NAME}"
    sentences.append(f"That is shardsweep's own time for {what}, and not {whose}.")
    if not (point.forecast or row.get("checked")):
        sentences.append("Its output was not checked against one rank.")
    return " ".join(sentences)


def _weights_warnings(generation: Generation) -> list[str]:
    """Return a warning if the script loads other weights than the row ran."""
    weights = generation.weights
    if not weights.stands_for:
        return []
    text = f"The row ran model={weights.stands_for} with no checkpoint, and this loads {weights.checkpoint}"
    if weights.same_size:
        return [f"{text}, which has the same architecture."]
    return [f"{text}. That is another size of model, so the row's time does not apply to it."]


def _omission_warnings(generation: Generation, script: Script) -> list[str]:
    """Return warnings about the settings, the variables and the secrets that the script leaves out."""
    warnings = []
    settings = generation.settings()
    if omitted := [f"{name}={_shown(settings[name])}" for name in settings if name not in script.carried]:
        warnings.append(f"Not carried: {'; '.join(omitted)}.")
    if variables := [name for name in generation.config.env if name not in generation.env]:
        warnings.append(
            f"These variables are left out, as they hold a secret or a shell cannot name them: "
            f"{', '.join(variables)}."
        )
    if placeholders := dict.fromkeys(match[0] for match in PLACEHOLDER.finditer(script.body)):
        warnings.append(f"The sweep stored no secrets, so put back the text of {', '.join(placeholders)}.")
    return warnings


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else one_line(units.label(value), 200)
