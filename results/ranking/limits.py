"""This module reads a user's limits, and finds the ways in which a row breaks them."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from results import units
from results.columns import Row
from results.errors import ShardsweepError
from results.ranking.options import Option
from results.ranking.ranker import TOO_LARGE
from results.store.records import Status
from results.tables.row_warnings import LESS_FOR_THE_VAE
from results.tables.rows import is_too_large_to_decode

Quantity = str | float | None  # as the user typed it, or as a number

_UNITS_BY_SUFFIX: dict[str, Mapping[str, float]] = {"s": units.SECONDS, "bytes": units.BYTES, "db": {"db": 1}}
_QUALITY_COLUMNS = ("reference_psnr_db", "reference_ssim", "reference_error")


@dataclass(frozen=True)
class Breach:
    """A Breach is one reason why a row cannot win."""

    text: str
    excess: float = 2.0  # the ratio of the figure to its limit. Without a figure, it counts as twice over
    relaxed: str = ""  # the option that would let the row through, if there is one


@dataclass(frozen=True)
class Bound:
    """A Bound is a limit on any column, as `--min COLUMN=X` or `--max COLUMN=X` gives it."""

    side: str  # min or max
    column: str
    value: float

    @classmethod
    def read(cls, side: str, text: str) -> "Bound":
        column, _, figure = text.partition("=")
        column = column.strip()
        value = units.parse(figure, _UNITS_BY_SUFFIX.get(column.rpartition("_")[2], {}))
        with suppress(ValueError):
            value = float(figure)
        if not column or not math.isfinite(value):
            raise ShardsweepError(f"--{side} {text} must be COLUMN=NUMBER, as in --min worst_ssim=0.9")
        return cls(side, column, value)

    def __str__(self) -> str:
        return f"{self.column} {'≥' if self.side == 'min' else '≤'} {self.value:g}"

    @property
    def is_about_memory(self) -> bool:
        return self.side == "max" and self.column.endswith(("memory_bytes", "weight_bytes"))

    def is_about_quality(self, row: Row) -> bool:
        """Return whether the column compares a row's output with its reference's."""
        is_mean = f"worst_{self.column}" in row
        return is_mean or self.column.startswith("worst_") or self.column in _QUALITY_COLUMNS

    def breaches(self, option: Option) -> Iterator[Breach]:
        figure = option.figure(self.column)
        if math.isnan(figure):
            yield Breach(f"it has no {self.column}")
            return
        shortfall = self.value - figure if self.side == "min" else figure - self.value
        if shortfall > 0:
            where = "under" if self.side == "min" else "over"
            text = f"{self.column} {figure:.4g} is {where} the limit of {self.value:g}"
            relaxed = f"--{self.side} {self.column}={_rounded(figure, up=self.side == 'max'):g}"
            yield Breach(text, 1 + shortfall / (abs(self.value) or 1), relaxed)


@dataclass(frozen=True)
class Limits:
    """Limits are the conditions that a row must meet to be picked. None stands for no limit."""

    max_latency: float | None = None  # seconds
    max_memory: float | None = None  # bytes on each GPU
    min_psnr: float | None = None  # dB
    max_gpus: int | None = None
    bounds: tuple[Bound, ...] = ()

    @classmethod
    def read(
        cls,
        max_latency: Quantity,
        max_memory: Quantity,
        min_psnr: Quantity,
        max_gpus: Quantity,
        minima: Iterable[str] = (),
        maxima: Iterable[str] = (),
    ) -> "Limits":
        """Parse limits as the user gave them. Each of `minima` and `maxima` is `COLUMN=X`."""
        memory = read_quantity("memory limit", max_memory, units.BYTES, "40GB or 24GiB")
        if memory is not None and memory < 1e6:
            raise ShardsweepError(
                f"the memory limit {max_memory} is under a megabyte; give its unit, as in 40GB"
            )
        gpus = read_quantity("GPU limit", max_gpus, {}, "4")
        if gpus is not None and gpus % 1:
            raise ShardsweepError(f"the GPU limit {max_gpus} is not a whole number")
        latency = read_quantity("latency limit", max_latency, units.SECONDS, "2s or 500ms")
        psnr = read_quantity("PSNR limit", min_psnr, {"db": 1}, "30", allow_zero=True)
        bounds = [Bound.read("min", text) for text in minima] + [Bound.read("max", text) for text in maxima]
        return cls(latency, memory, psnr, None if gpus is None else int(gpus), tuple(bounds))

    def in_words(self) -> list[str]:
        """Return a phrase for each limit."""
        phrases = []
        if self.max_latency:
            phrases.append(f"latency ≤ {units.seconds(self.max_latency)}")
        if self.max_memory:
            phrases.append(f"memory ≤ {units.size(self.max_memory)}")
        if self.min_psnr is not None:
            phrases.append(f"worst PSNR ≥ {units.decibels(self.min_psnr)}")
        if self.max_gpus:
            phrases.append(f"at most {units.counted(self.max_gpus, 'GPU')}")
        return phrases + [str(bound) for bound in self.bounds]

    def require_columns(self, options: Sequence[Option]) -> None:
        """Raise `ShardsweepError` if a limit names a column in which no finished row has a number."""
        finished = [option for option in options if option.row["status"] == Status.OK]
        for bound in self.bounds if finished else ():
            if all(math.isnan(option.figure(bound.column)) for option in finished):
                columns = {name for option in finished for name in option.row} - {bound.column}
                close = difflib.get_close_matches(bound.column, columns, 1)
                hint = f"did you mean {close[0]}?" if close else "results.csv lists the columns"
                raise ShardsweepError(
                    f"--{bound.side} {bound.column}: no row has a number in that column; {hint}"
                )

    def has_quality_limit(self, row: Row) -> bool:
        return self.min_psnr is not None or any(bound.is_about_quality(row) for bound in self.bounds)

    def breaches(self, option: Option) -> list[Breach]:
        return [*self.resource_breaches(option), *self.quality_breaches(option)]

    def resource_breaches(self, option: Option) -> Iterator[Breach]:
        """Yield the breaches of every limit that is not about quality."""
        latency_name = "end-to-end latency" if option.end_to_end_s else "latency"
        yield from _over(latency_name, option.wait_s, self.max_latency, units.seconds, latency_option)
        yield from self.memory_breaches(option)
        yield from _over("GPU count", option.point.n_gpus, self.max_gpus, str, "--max-gpus {}".format)
        for bound in self.bounds:
            if not (bound.is_about_quality(option.row) or bound.is_about_memory):
                yield from bound.breaches(option)

    def memory_breaches(self, option: Option) -> Iterator[Breach]:
        if is_too_large_to_decode(option.row):
            yield Breach(f"its VAE ran out of memory ({LESS_FOR_THE_VAE})")
        for breach in _over("memory", option.card_bytes, self.max_memory, units.size, _memory_option):
            denoising_fits = self.max_memory and option.timed_bytes <= self.max_memory
            advice = f" with the text encoders and the VAE ({LESS_FOR_THE_VAE})" if denoising_fits else ""
            yield replace(breach, text=breach.text + advice)
        if option.kind == TOO_LARGE and not self.max_memory:
            yield Breach("it would not fit the forecast's GPU")
        for bound in self.bounds:
            if bound.is_about_memory:
                yield from bound.breaches(option)

    def quality_breaches(self, option: Option) -> list[Breach]:
        """Return the reasons why a row's quality is too low, or is not known to be high enough."""
        option = option.quality_from or option
        if not option.lossy:
            return [] if option.differs_by_rounding else self.quality_shortfalls(option)
        reference = option.reference
        reference_status = option.merge.rows[reference.id]["status"] if reference else None
        if option.random_weights:
            return [Breach("it is lossy, and random weights say nothing of quality")]
        if option.forecast:
            return [Breach("it is lossy, and quality is not forecast")]
        if reference and reference_status != Status.OK:
            return [Breach(f"it is lossy, and its reference {reference.id} is {reference_status}")]
        has_limit = self.has_quality_limit(option.row)
        if math.isnan(option.worst_psnr_db) and (self.min_psnr is not None or not has_limit):
            return [Breach("it is lossy, and has no pictures to compare with its reference's")]
        if not has_limit:
            worst = units.decibels(option.worst_psnr_db)
            text = f"it is lossy (worst PSNR {worst}), and no limit on quality was given"
            return [Breach(text, relaxed=_psnr_option(option.worst_psnr_db))]
        return self.quality_shortfalls(option)

    def quality_shortfalls(self, option: Option) -> list[Breach]:
        """Return the limits on quality that a row's figures miss. An exact row need not have the figures."""
        option = option.quality_from or option
        found = []
        worst, limit = option.worst_psnr_db, self.min_psnr
        if limit is not None and worst < limit:
            text = f"worst PSNR {units.decibels(worst)} is under the limit of {units.decibels(limit)}"
            error_ratio = 10 ** (min(limit - worst, 1000) / 20)
            found.append(Breach(text, error_ratio, _psnr_option(worst)))
        for bound in self.bounds:
            has_figure = not math.isnan(option.figure(bound.column))
            if bound.is_about_quality(option.row) and (option.lossy or has_figure):
                found += bound.breaches(option)
        return found


def _over(
    name: str,
    figure: float,
    limit: float | None,
    show: Callable[[float], str],
    as_option: Callable[[float], str],
) -> Iterator[Breach]:
    if limit is None or figure <= limit:
        return
    if math.isnan(figure):
        yield Breach(f"its {name} is not known")
    else:
        text = f"{name} {show(figure)} is over the limit of {show(limit)}"
        yield Breach(text, figure / limit, as_option(figure))


def latency_option(seconds: float) -> str:
    return f"--max-latency {_rounded(seconds, up=True):g}s"


def _memory_option(size: float) -> str:
    return f"--max-memory {_rounded(size / 1e9, up=True):g}GB"


def _psnr_option(decibels: float) -> str:
    return f"--min-psnr {_rounded(min(decibels, 100), up=False):g}"


def _rounded(figure: float, up: bool) -> float:
    """Round to three significant digits, in the direction that keeps the figure within the new limit."""
    if not figure or math.isinf(figure):
        return figure
    step = 10.0 ** (math.floor(math.log10(abs(figure))) - 2)
    steps = round(figure / step, 9)
    return step * (math.ceil(steps) if up else math.floor(steps))


def read_quantity(
    name: str, given: Quantity, scales: Mapping[str, float], example: str, allow_zero: bool = False
) -> float | None:
    """Parse a positive number, which may be followed by one of the units in `scales`."""
    if given is None:
        return None
    value = units.parse(str(given), {"": 1, **scales})
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        raise ShardsweepError(f"the {name} {given!r} is not a positive figure such as {example}")
    return value
