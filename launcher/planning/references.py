"""This module chooses the reference of each task: its plainest one-rank point with no lossy method."""

from collections.abc import Container, Sequence

from launcher.config.compose import Composer
from launcher.config.grids import REFERENCE_PREFIX, Request
from launcher.config.overrides import Grid, parse
from launcher.planning.drafts import Draft, Drafter
from results.keys import flatten, is_layout
from results.store.identity import task_key
from results.store.references import plainness, setting
from results.store.traits import Kind, declared
from workloads.spec import BadInput


class References:
    """This class collects a candidate reference for each point, and then chooses one for each task."""

    def __init__(self, composer: Composer, request: Request, drafter: Drafter) -> None:
        self._composer = composer
        self._request = request
        self._drafter = drafter
        self._candidates: dict[str, Draft] = {}  # by a draft's key: its baseline without its lossy methods

    def consider(self, draft: Draft, lines: Sequence[str]) -> None:
        """Record the candidate for a draft that has a baseline. `lines` are the overrides that made it."""
        baseline = draft.baseline or draft
        if baseline.key not in self._candidates:
            self._candidates[baseline.key] = self._without_loss(draft, lines) or baseline
        self._candidates[draft.key] = self._candidates[baseline.key]

    def choose(self, planned: Container[str]) -> dict[str, Draft]:
        """Return the reference of each draft, by key. One that is `planned` already is preferred."""
        distinct = {draft.key: draft for draft in self._candidates.values()}
        tasks, distances = {}, {}
        for key, draft in distinct.items():
            config = flatten(draft.config)
            tasks[key] = task_key(config, draft.traits.keys)
            distances[key] = plainness(config, draft.traits.keys)

        may_add = self._request.settings.baseline or self._request.reference
        plainest: dict[str, Draft] = {}
        for key in sorted(distinct, key=lambda key: (key not in planned, distances[key])):
            if key in planned or may_add:
                plainest.setdefault(tasks[key], distinct[key])

        references = {}
        for key, candidate in self._candidates.items():
            if tasks[candidate.key] in plainest:
                references[key] = plainest[tasks[candidate.key]]
        return references | {reference.key: reference for reference in plainest.values()}

    def lossy(self, draft: Draft, chosen: Draft | None) -> list[str]:
        """Return the keys of the lossy methods in which a draft differs from its reference."""
        reference = chosen or self._candidates.get(draft.key)
        baseline = draft.baseline or draft  # a program's arguments may spell out the layout
        if not reference or reference is baseline:
            return []
        kinds = {key: declared(draft.traits.keys, key).kind for key in self._request.reference}
        priced = [key for key, kind in kinds.items() if kind not in (Kind.TIMING, Kind.PLACE)]
        keys = dict.fromkeys([*priced, *_declared_lossy(draft), *draft.task.lossy])
        return [key for key in keys if setting(baseline.config, key) != setting(reference.config, key)]

    def _without_loss(self, draft: Draft, lines: Sequence[str]) -> Draft | None:
        """Return a draft's baseline with its lossy methods turned off, or None if it uses none."""
        given = self._request.reference
        plain = _replaced(lines, _declared_lossy(draft), given)
        if plain == list(lines):
            return None
        asked = " ".join(f"+{REFERENCE_PREFIX}{key}" for key in given) or "the reference"
        try:
            reference = self._drafter.baseline_under(draft, self._composer.point(plain))
        except BadInput as error:
            raise BadInput(f"{asked}: {error}") from None
        if reference.task.shape != draft.task.shape:
            raise BadInput(
                f"{asked}: the reference's output would have another size, so no row could match it"
            )
        return reference


def _declared_lossy(draft: Draft) -> list[str]:
    """Return the keys that are declared lossy, except those of layouts, which one rank does not have."""
    keys = draft.traits.keys.items()
    return [name for name, key in keys if key.kind == Kind.LOSSY and not is_layout(name)]


def _replaced(lines: Sequence[str], dropped: Sequence[str], reference: Grid) -> list[str]:
    """Return a point's overrides without the `dropped` keys, and with those of `+reference` applied."""
    dropped_prefixes = tuple(f"{key}." for key in dropped)
    kept = []
    for line in lines:
        key = parse(line).key_or_group
        if key not in reference and not f"{key}.".startswith(dropped_prefixes):
            kept.append(line)
    return [*kept, *(str(axis.override.input_line) for axis in reference.values())]
