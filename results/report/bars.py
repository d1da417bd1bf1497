"""Panels of horizontal bars side by side: a line a row, grouped by the number of ranks."""

import math
from collections.abc import Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from results import units
from results.columns import Column, Row
from results.report.drawing import WIDE, clipped, show_as
from results.tables.rows import ranks

MOST_BARS = 120
THICKNESS = 0.75
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # so that no line strikes a figure through


class Bars:
    def __init__(self, rows: Sequence[Row], panels: int) -> None:
        """`rows` are in the order of their number of ranks."""
        self.rows = rows
        # A blank line sets each number of ranks apart.
        self.places = [0.0]
        for before, row in pairwise(rows):
            self.places.append(self.places[-1] + (1 if ranks(before) == ranks(row) else 1.6))
        self.figure = Figure((WIDE, 1.15 + 0.2 * self.places[-1] + (0.5 if len(rows) < 10 else 0)))
        self.panels: Sequence[Axes] = self.figure.subplots(1, panels, squeeze=False)[0]

    def label(self, axes: Axes, panel: Column, ends: Sequence[float], reach: float = 0) -> None:
        """Titles a panel, and writes each figure at its bar's end. The axis goes at least to `reach`."""
        longest = max((end for end in ends if end > 0), default=1)
        right = max((1.1 + 0.07 * len(self.panels)) * longest, reach)
        for row, end, place in zip(self.rows, ends, self.places, strict=True):
            if not math.isnan(end):
                text = panel.show(row[panel.name])
                axes.text(
                    end + right / 60, place, text, va="center", fontsize=8, bbox=_BACKING, in_layout=False
                )
        axes.set(title=panel.title, xlim=(0, right), ylim=(self.places[-1] + 0.7, -0.7), yticks=[])
        axes.grid(False, axis="y")
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5)))
        show_as(axes.xaxis, panel.show)

    def name_rows(self, names: Sequence[str]) -> None:
        """Write the rows' names, once every panel is labelled."""
        self.panels[0].set_yticks(self.places, list(map(clipped, names)))
        counts = {
            ranks(row): place for row, place in reversed(list(zip(self.rows, self.places, strict=True)))
        }
        side = self.panels[-1].secondary_yaxis("right")
        side.set_ticks(list(counts.values()), [units.counted(n, "rank") for n in counts], weight="bold")
        side.tick_params(length=0)
        side.spines["right"].set_visible(False)
