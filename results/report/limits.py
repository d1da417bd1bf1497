"""Keeps the report of a large sweep under 20 MB, and notes what it leaves out."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Limits:
    def __init__(self) -> None:
        self.notes: list[str] = []

    def first(self, things: Sequence[T], most: int, what: str) -> Sequence[T]:
        self.note(min(most, len(things)), len(things), what)
        return things[:most]

    def within(
        self, things: Iterable[T], room: int, size: Callable[[T], int], total: int, what: str
    ) -> list[T]:
        """The first that fit in `room` bytes. Later ones are never asked for, so they need not be made."""
        kept: list[T] = []
        for thing in things:
            if (room := room - size(thing)) < 0:
                self.note(len(kept), total, what)
                break
            kept.append(thing)
        return kept

    def note(self, shown: int, total: int, what: str) -> None:
        if shown < total:
            self.notes.append(f"the first {shown:,} of {total:,} {what}")

    @property
    def summary(self) -> str:
        shown = "; ".join(self.notes)
        return shown and f"To stay small, this report shows only {shown}. results.csv has every point."
