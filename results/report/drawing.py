"""This module holds the style and helpers of all charts. It avoids pyplot, so it never needs a display."""

import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator
from PIL import Image

from results.store.records import one_line

# Paul Tol's and Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#882255", "#999933", "#332288")
MARKERS = "osD^vP"
GREY, INK = "#9aa3ad", "#1f2933"

_STYLE: Any = {
    "text.parse_math": False,  # a prompt may hold dollar signs
    "font.size": 9,
    "text.color": INK,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebee",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "lines.markersize": 5,
    "figure.constrained_layout.use": True,
}
HALF, WIDE = (5.8, 3.7), 11.8  # inches
LEFT_OUT = "Points that shared a device or gave a wrong output are left out."
_SOFTWARE = "shardsweep"
_DPI = 150


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    png: bytes
    wide: bool


@contextmanager
def styled() -> Iterator[None]:
    """Apply the report's style to the charts that are drawn inside this context."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page has the text in full
        yield


def finish(figure: Figure, name: str, caption: str) -> Chart:
    """Render a figure as a PNG chart."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DPI, metadata={"Software": _SOFTWARE})
    return Chart(name, caption, png.getvalue(), figure.get_figwidth() == WIDE)


def is_ours(file: Path) -> bool:
    """Return whether a file is a chart that a report wrote."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["PNG"]) as picture:
        return bool(picture.info.get("Software") == _SOFTWARE)
    return False


def show_as(axis: Axis, show: Callable[[float], str]) -> None:
    """Label an axis's ticks with `show`, without trailing zeros."""

    def tick(value: float, _: int) -> str:
        figure, space, unit = show(float(value)).partition(" ")
        figure = figure.rstrip("0").rstrip(".") if "." in figure else figure
        return figure + space + unit if value else "0"

    axis.set_major_formatter(FuncFormatter(tick))


def doubling_x(axes: Axes, values: Iterable[float]) -> None:
    """Make the x axis logarithmic, with a tick at each value."""
    ticks = sorted(set(values))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def clipped(text: str) -> str:
    return one_line(text, 56)
