"""What a row must meet to be picked, and how far one falls short."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from results import units
from results.errors import ShardsweepError
from results.ranking.options import Option
from results.ranking.ranker import TOO_LARGE
from results.store.records import Status

Quantity = str | float | None  # as typed, or as a number


@dataclass(frozen=True)
class Breach:
    text: str
    excess: float = 2.0  # the figure over its limit, as a ratio. With no figure, it counts as twice over


@dataclass(frozen=True)
class Limits:
    max_latency: float | None = None  # seconds
    max_memory: float | None = None  # bytes on each GPU
    min_psnr: float | None = None  # dB
    max_gpus: int | None = None

    @classmethod
    def read(
        cls, max_latency: Quantity, max_memory: Quantity, min_psnr: Quantity, max_gpus: Quantity
    ) -> "Limits":
        memory = quantity("memory limit", max_memory, units.BYTES, "40GB or 24GiB")
        if memory is not None and memory < 1e6:
            raise ShardsweepError(
                f"the memory limit {max_memory} is under a megabyte; give its unit, as in 40GB"
            )
        gpus = quantity("GPU limit", max_gpus, {}, "4")
        if gpus is not None and gpus % 1:
            raise ShardsweepError(f"the GPU limit {max_gpus} is not a whole number")
        latency = quantity("latency limit", max_latency, units.SECONDS, "2s or 500ms")
        psnr = quantity("PSNR limit", min_psnr, {"db": 1}, "30", zero=True)
        return cls(latency, memory, psnr, None if gpus is None else int(gpus))

    def is_under_psnr(self, option: Option) -> bool:
        return any(self._psnr(option))

    def __str__(self) -> str:
        limits = [
            self.max_latency and f"latency ≤ {units.seconds(self.max_latency)}",
            self.max_memory and f"memory ≤ {units.size(self.max_memory)}",
            self.min_psnr is not None and f"worst PSNR ≥ {units.decibels(self.min_psnr)}",
            self.max_gpus and f"at most {units.counted(self.max_gpus, 'GPU')}",
        ]
        return ", ".join(limit for limit in limits if isinstance(limit, str))

    def breaches(self, option: Option) -> list[Breach]:
        return [
            *_over("latency", option.latency_s, self.max_latency, units.seconds),
            *_over("memory", option.card_bytes, self.max_memory, units.size),
            *_over("GPU count", option.point.n_gpus, self.max_gpus, str),
            *[Breach("it would not fit the forecast's GPU")]
            * (option.kind == TOO_LARGE and not self.max_memory),
            *(self._quality(option) if option.lossy else ()),
            *(self._psnr(option) if not (option.lossy or option.differs_by_rounding) else ()),
        ]

    def _quality(self, option: Option) -> Iterator[Breach]:
        worst, limit = option.worst_psnr_db, self.min_psnr
        if option.random_weights:
            yield Breach("it is lossy, and random weights say nothing of quality")
        elif option.forecast:
            yield Breach("it is lossy, and quality is not forecast")
        elif (other := option.reference) and (status := option.merge.rows[other.id]["status"]) != Status.OK:
            yield Breach(f"it is lossy, and its reference {other.id} is {status}")
        elif math.isnan(worst):
            yield Breach("it is lossy, and has no pictures to set against its reference's")
        elif limit is None:
            yield Breach(f"it is lossy (worst PSNR {units.decibels(worst)}), and no PSNR limit was given")
        else:
            yield from self._psnr(option)

    def _psnr(self, option: Option) -> Iterator[Breach]:
        worst, limit = option.worst_psnr_db, self.min_psnr
        if limit is not None and worst < limit:
            text = f"worst PSNR {units.decibels(worst)} is under the limit of {units.decibels(limit)}"
            yield Breach(text, 10 ** (min(limit - worst, 1000) / 20))  # the ratio of the errors


def _over(name: str, figure: float, limit: float | None, show: Callable[[float], str]) -> Iterator[Breach]:
    if limit is None or figure <= limit:
        return
    if math.isnan(figure):
        yield Breach(f"its {name} is not known")
    else:
        yield Breach(f"{name} {show(figure)} is over the limit of {show(limit)}", figure / limit)


def quantity(
    name: str, given: Quantity, scales: Mapping[str, float], example: str, zero: bool = False
) -> float | None:
    """A positive number with one of these units, in any case."""
    if given is None:
        return None
    value = units.parse(str(given), {"": 1, **scales})
    if not (0 < value < math.inf or (zero and value == 0)):
        raise ShardsweepError(f"the {name} {given!r} is not a positive figure such as {example}")
    return value
