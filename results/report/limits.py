"""This module keeps the report of a large sweep under 20 MB, and records what is left out."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Limits:
    def __init__(self) -> None:
        self.notes: list[str] = []

    def first(self, items: Sequence[T], most: int, what: str) -> Sequence[T]:
        """Return the first `most` items, and record it if there were more."""
        self.note(min(most, len(items)), len(items), what)
        return items[:most]

    def within(
        self, items: Iterable[T], room: int, size: Callable[[T], int], total: int, what: str
    ) -> list[T]:
        """Return the first items that fit in `room` bytes. Later items of a generator are never made."""
        kept: list[T] = []
        for item in items:
            room -= size(item)
            if room < 0:
                self.note(len(kept), total, what)
                break
            kept.append(item)
        return kept

    def note(self, shown: int, total: int, what: str) -> None:
        if shown < total:
            self.notes.append(f"the first {shown:,} of {total:,} {what}")

    @property
    def summary(self) -> str:
        shown = "; ".join(self.notes)
        return shown and f"To stay small, this report shows only {shown}. results.csv has every point."
