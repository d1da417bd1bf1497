"""Finds each work's reference: on one rank, with no lossy method, and as plain as the sweep allows."""

from collections.abc import Container, Sequence

from launcher.config.compose import Composer
from launcher.config.grids import REFERENCE_PREFIX, Request
from launcher.config.overrides import Grid, parse
from launcher.planning.drafts import Draft, recast
from results.keys import flatten, is_layout
from results.store.identity import task_key
from results.store.references import plainness, setting
from results.store.traits import Kind, declared
from workloads.spec import BadInput


class References:
    """Drafts go by their keys."""

    def __init__(self, composer: Composer, request: Request) -> None:
        self._composer, self._request = composer, request
        self._candidates: dict[str, Draft] = {}  # for each draft, its baseline less its lossy methods

    def note(self, draft: Draft, lines: Sequence[str]) -> None:
        """Take in a draft that has a baseline, and the overrides that made it."""
        baseline = draft.baseline or draft
        if baseline.key not in self._candidates:
            self._candidates[baseline.key] = self._without_loss(draft, lines) or baseline
        self._candidates[draft.key] = self._candidates[baseline.key]

    def choose(self, held: Container[str]) -> dict[str, Draft]:
        """The reference of each draft that has one. One that the sweep already holds is preferred."""
        request = self._request
        distinct = {draft.key: draft for draft in self._candidates.values()}
        tasks, distances = {}, {}
        for key, draft in distinct.items():
            config = flatten(draft.config)
            tasks[key] = task_key(config, draft.traits.keys)
            distances[key] = plainness(config, draft.traits.keys)
        plainest: dict[str, Draft] = {}
        for key in sorted(distinct, key=lambda key: (key not in held, distances[key])):
            if key in held or request.settings.baseline or request.reference:
                plainest.setdefault(tasks[key], distinct[key])
        chosen = {key: plainest.get(tasks[one.key]) for key, one in self._candidates.items()}
        return {key: one for key, one in chosen.items() if one} | {one.key: one for one in plainest.values()}

    def lossy(self, draft: Draft, chosen: Draft | None) -> list[str]:
        """The lossy methods, by key, in which a draft differs from its reference, planned or not."""
        if not (reference := chosen or self._candidates.get(draft.key)):
            return []
        keys = draft.traits.keys
        priced = [
            k for k in self._request.reference if declared(keys, k).kind not in (Kind.TIMING, Kind.PLACE)
        ]
        own = draft.baseline or draft  # a program's arguments may spell out the layout
        return [
            key
            for key in dict.fromkeys([*priced, *_declared_lossy(draft), *draft.work.lossy])
            if setting(own.config, key) != setting(reference.config, key)
        ]

    def _without_loss(self, draft: Draft, lines: Sequence[str]) -> Draft | None:
        """None if its baseline is that already."""
        given = self._request.reference
        plain = _replaced(lines, _declared_lossy(draft), given)
        if plain == list(lines):
            return None
        asked = " ".join(f"+{REFERENCE_PREFIX}{key}" for key in given) or "the reference"
        try:
            reference = recast(draft, self._composer.point(plain), self._request.settings)
        except BadInput as error:
            raise BadInput(f"{asked}: {error}") from None
        if reference.work.shape != draft.work.shape:
            raise BadInput(
                f"{asked}: the reference's output would have another size, so no row could match it"
            )
        return reference


def _declared_lossy(draft: Draft) -> list[str]:
    """The keys of that kind, less those of layouts, which one rank does not have."""
    keys = draft.traits.keys.items()
    return [name for name, key in keys if key.kind == Kind.LOSSY and not is_layout(name)]


def _replaced(lines: Sequence[str], dropped: Sequence[str], reference: Grid) -> list[str]:
    """A point's overrides with the reference's in their place, and without any of the `dropped` keys."""
    gone = tuple(f"{key}." for key in dropped)
    kept = [
        line
        for line in lines
        if (key := parse(line).key_or_group) not in reference and not f"{key}.".startswith(gone)
    ]
    return [*kept, *(str(axis.override.input_line) for axis in reference.values())]
