"""This module draws panels of horizontal bars, with a bar for each row, grouped by number of ranks."""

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
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # hides grid lines behind a label


class Bars:
    def __init__(self, rows: Sequence[Row], panels: int) -> None:
        """Make an empty figure for `rows`, which must be sorted by their number of ranks."""
        self.rows = rows
        # A gap separates rows with different numbers of ranks.
        self.places = [0.0]
        for before, row in pairwise(rows):
            self.places.append(self.places[-1] + (1 if ranks(before) == ranks(row) else 1.6))
        margins = 1.65 if len(rows) < 10 else 1.15
        self.figure = Figure((WIDE, margins + 0.2 * self.places[-1]))
        self.panels: Sequence[Axes] = self.figure.subplots(1, panels, squeeze=False)[0]

    def label(self, axes: Axes, panel: Column, ends: Sequence[float], reach: float = 0) -> None:
        """Title a panel, and write each value at the end of its bar. The axis extends at least to `reach`."""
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
        """Write the names of the rows. Call this after every panel has been labelled."""
        self.panels[0].set_yticks(self.places, list(map(clipped, names)))
        first_places: dict[int, float] = {}
        for row, place in zip(self.rows, self.places, strict=True):
            first_places.setdefault(ranks(row), place)
        side = self.panels[-1].secondary_yaxis("right")
        labels = [units.counted(count, "rank") for count in first_places]
        side.set_ticks(list(first_places.values()), labels, weight="bold")
        side.tick_params(length=0)
        side.spines["right"].set_visible(False)
