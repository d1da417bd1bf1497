"""A sweep as its report may show it. People pass a report on, and no rule finds every secret.

So the report shows a text of the config only if its key is known to be harmless, or tells the rows apart.
"""

import re
from dataclasses import replace
from typing import Any

from results.keys import flatten
from results.store.folder import SweepFolder
from results.store.records import Plan, Point, one_line
from results.store.secrets import PLACEHOLDER, is_distinctive
from results.tables.merge import Merge

HIDDEN = "(hidden)"

_SETUP = "launcher.setup"
_HARMLESS = re.compile(
    r"(model|parallel|cache|reference)(\..+)?"
    r"|launcher(\.(name|partition|gpu_type|gpu_request|link|network|gpus_per_node))?"
    r"|workload(\.(name|target|path|module|objective|reduce))?"
    r"|degree|n_gpus|seed|dtype|device|quantize|threads|compile|cuda_graph|repeats|warmup_runs|timeout"
    r"|profile|experiment|site|out|forecast|best|append|detach|dry_run|isolate"
)
# These workloads hand their keys to no other program.
_OUR_WORKLOADS = ("diffusion", "attention", "audio_train", "generate", "probe")


def published(merge: Merge) -> Merge:
    """Return the sweep with nothing in its labels, commands, reasons and logs that a report must not show."""
    plan, folder = merge.folder.plan, SweepFolder(merge.folder.path)
    setups = list(dict.fromkeys(p.labels[_SETUP] for p in plan.points if _SETUP in p.labels))
    points = [
        replace(point, labels=point.labels | {_SETUP: f"set-up {setups.index(point.labels[_SETUP]) + 1}"})
        if _SETUP in point.labels
        else point
        for point in plan.points
    ]
    command, *later = ([_shown_word(plan, word) for word in words] for words in plan.commands)
    folder.plan = replace(plan, points=points, command=command, later_commands=later)
    folder.secrets = merge.folder.secrets
    folder.secrets.withheld = dict.fromkeys(_private_texts(plan), HIDDEN)
    return Merge(folder)


def shown_config(plan: Plan, point: Point) -> dict[str, Any]:
    """Return a point's config by dotted keys, with the values that may not be shown replaced."""
    return {
        key: value if not value or isinstance(value, int | float) or _is_shown(plan, key) else HIDDEN
        for key, value in flatten(point.config).items()
    }


def _is_shown(plan: Plan, key: str) -> bool:
    if key == _SETUP:
        return False
    ours = key.startswith("workload.") and all(
        p.labels.get("workload") in _OUR_WORKLOADS for p in plan.points
    )
    return ours or key in plan.swept or bool(_HARMLESS.fullmatch(key))


def _shown_word(plan: Plan, word: str) -> str:
    key, assigns, value = word.partition("=")
    name = key.lstrip("+~").removeprefix("reference.")
    harmless = key.startswith("-") or (_is_shown(plan, name) and not value.startswith("{"))
    return word if harmless or not assigns else f"{key}={HIDDEN}"


def _private_texts(plan: Plan) -> set[str]:
    """Return the set-up lines and the values of unswept variables, which a reason or a log may quote."""
    texts: set[str] = set()
    for point in plan.points:
        for line in point.config.get("launcher", {}).get("setup") or []:
            texts |= {line, one_line(line, 120)}  # a batch script quotes a failed line so
        variables = point.config.get("env", {}).items()
        texts |= {str(value) for name, value in variables if f"env.{name}" not in plan.swept}
    # A placeholder says which secret stood there, and gives nothing away.
    return {text for text in texts if is_distinctive(text) and not PLACEHOLDER.fullmatch(text)}
