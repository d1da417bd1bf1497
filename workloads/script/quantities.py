"""This module reads a number and its unit from a program's text. What it cannot read for sure stays text."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from results.store.records import Cell
from workloads.script.columns import Dimension, Unit, unit_named, unit_of_column

_GROUPING = ",_'\u2019\u00a0\u2009\u202f"
_SIGN = r"(?:(?<![\w)])[-+])?"
_DIGITS = rf"(?:\d+(?:[{_GROUPING}.%s]\d+)*|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
# These match all that may belong to a number, so that `0,5` is refused and not read as 0.
_NUMBER, _NUMBER_OR_CLOCK = (re.compile(_SIGN + _DIGITS % colon) for colon in ("", ":"))
_GROUPED = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{_GROUPING}]\d{{3}})+(?:\.\d+)?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)")
_WORD = r"[^\W\d_]++"
_AFTER = re.compile(
    rf"(?P<gap>[ \t\u00a0]*+[(\[]?)(?P<unit>{_WORD}|%)(?:(?:/| / | per )(?P<per>{_WORD}))?+(?P<close>[)\]]?)"
)
# A word that names the next figure is no unit, as in `step 0.5 min=0.4` or `0.5 ms/token: 2`.
_NEXT_LABEL = re.compile(
    rf"[ \t]+(?:[\w/]+=|(?:min|\w|\w+/\w+): *[-\d]|{_WORD}[\d_]|min +[\d.]+ +max\b|[DH](?:\(| +\S))"
)
_STATISTIC = r"(?:p\d+|mean|avg|median|min|max)\b"
# A unit before its number: `time (ms): 2`, `step_ms=2`, `time in ms: 2`, `ms/batch 2`, `MB | peak: 2`.
_ASSIGNED = r"[\"']?[ \t]*[:=]?[ \t]*$"
_BEFORE = [
    re.compile(rf"[(\[](?:in )?(?P<unit>{_WORD})(?:/(?P<per>\w+))?[)\]]{_ASSIGNED}"),
    re.compile(rf"(?<![\w/])(?P<unit>{_WORD})(?:/| per |_per_)(?P<per>\w+){_ASSIGNED}"),
    re.compile(
        rf"(?:(?<!_per)_|(?<![\d\s]) +|^)(?!min\b)(?P<unit>[^\W\d_]{{2,}}|(?<=_)s)(?P<per>){_ASSIGNED}"
    ),
    re.compile(rf"\((?P<unit>{_WORD})(?P<per>)\) *[|:] *[^\d\s]"),  # a heading for the rest of its line
    re.compile(rf"(?:\(|(?<!_per)_)(?P<unit>{_WORD})(?P<per>)(?:\)|:) +{_STATISTIC}"),
]
# Short units are recognised anywhere in a figure's label: `time (ms) per step`, `latency_ms_p50`, `timeMs`.
_LABEL_START = re.compile(rf"[|,;]|(?<![\w.])\d[\d.]*(?: ?{_WORD}\S*)?(?=\s)")
_IN_LABEL = re.compile(
    r"(?:(?<![^\W_])(?:[mnµμ]s(?!-)|(?i:[kmgt]i?b))|(?<=[_(\[])MS|(?<=[_(\[])us|(?<=[a-z])(?:Ms|[KMGT]i?B))(?![a-z])"
)
_SHARES_UNIT = re.compile(r" *(?:±|\+/?-|/) *")  # as in `1.2 ± 0.1 ms` and `20/80 GB`
_REMARK = re.compile(r" ?[(±/]| ?\+/?-")  # it may follow a figure, as in `47GiB(59%)`
_JOINT = re.compile(r",? *(?:and +)?")  # between the parts of `1 min 30 s`
_STEPS = ("it", "its", "iter", "iters", "step", "steps", "batch", "batches")
_MULTIPLES = {"k": 10**3, "K": 10**3, "M": 10**6}
_PREFIXED = re.compile(r"[kKM](tok|token|sample|img|image|it)s?")
_PUNCTUATION = " \t,;.:|()[]{}\"'"
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.I)


class Value(NamedTuple):
    cell: Cell
    has_unit: bool = False


class _Part(NamedTuple):
    """A _Part is a number in a line, with the word that follows it."""

    start: int
    end: int
    digits: str
    word: str = ""
    per: str = ""
    word_end: int = 0
    attached: bool = False


def is_not_finite(cell: Cell) -> bool:
    """Return whether a cell is NaN or infinite. Records hold those values as text."""
    return isinstance(cell, str) and bool(_NOT_FINITE.fullmatch(cell))


@dataclass(frozen=True)
class Reader:
    """A Reader converts values to the `unit` of one column. `bare` is the unit of a number without one."""

    unit: Unit | None
    bare: Unit | None = None

    @classmethod
    def of(cls, column: str, bare_unit: str | None = None) -> "Reader":
        unit = unit_of_column(column)
        dimension = unit.dimension if unit else None
        bare = unit_named(bare_unit, dimension) if bare_unit else None
        if bare and not unit:
            unit = Unit(bare.dimension, 1)
        return cls(unit, bare)

    def number(self, amount: float) -> Value:
        """Read a number that comes with no text."""
        if isinstance(amount, float) and not math.isfinite(amount):
            return Value(str(amount))
        return self._converted(amount * self.bare.scale) if self.bare else Value(amount)

    def text(self, line: str, start: int = 0, end: int | None = None) -> Value:
        """Read the figure at `line[start:end]`. Its digits and its unit may reach beyond those bounds."""
        text = line[start:end]
        core = text.strip(_PUNCTUATION)
        if is_not_finite(core):
            return Value(core)
        start += text.find(core)
        end = start + len(core)
        parts = self._parts(line)
        at = next((index for index, part in enumerate(parts) if part.start <= start < part.end), None)
        if at is None:
            return Value(text)
        first, last = _duration_around(line, parts, at) if self._is(Dimension.TIME) else (at, at)
        value, reach = self._read(line, parts[first : last + 1])
        if self.unit and value and not parts[last].word and last + 1 < len(parts):
            value = self._with_unit_of(line, parts[last], parts[last + 1], value)
        if end > reach and not (value and value.has_unit and _REMARK.match(line, reach)):
            return Value(text)
        return Value(line[parts[first].start : reach]) if value is None else value

    def _with_unit_of(self, line: str, part: _Part, following: _Part, bare: Value) -> Value | None:
        """Give a bare number the unit of the next one, if the two belong together."""
        base = self._in_base(_amount(part.digits) or 0, following.word, following.per)
        if base is None:
            return bare
        if _SHARES_UNIT.fullmatch(line, part.end, following.start):
            return self._converted(base)
        may_be_grouped = re.fullmatch(r"\d{1,3} \d{3}(\.\d+)?", line[part.start : following.end])
        return None if may_be_grouped else bare

    def _is(self, dimension: Dimension) -> bool:
        return self.unit is not None and self.unit.dimension == dimension

    def _parts(self, line: str) -> list[_Part]:
        parts = []
        for found in (_NUMBER_OR_CLOCK if self._is(Dimension.TIME) else _NUMBER).finditer(line):
            part = _Part(*found.span(), found[0])
            after = _AFTER.match(line, part.end)
            is_aside = after and after["gap"].endswith(("(", "[")) and not after["close"]  # `(min 0.4)`
            if after and not is_aside and not _NEXT_LABEL.match(line, part.end):
                part = part._replace(
                    word=after["unit"],
                    per=after["per"] or "",
                    word_end=after.end(),
                    attached=not after["gap"],
                )
            parts.append(part)
        return parts

    def _read(self, line: str, parts: list[_Part]) -> tuple[Value | None, int]:
        """Return the value of these parts, or None if it is ambiguous, and the index where its text ends."""
        part = parts[-1]
        if len(parts) > 1 or ":" in part.digits:
            seconds = [_seconds(each) for each in parts]
            reach = part.word_end if _time_unit(part) else part.end
            if None in seconds:
                return None, reach
            return self._converted(sum(filter(None, seconds))), reach
        amount = _amount(part.digits)
        if amount is None:
            return None, part.end
        if part.word in _MULTIPLES and (self._is(Dimension.RATE) or (part.attached and not self.unit)):
            return self._multiplied(line, part, amount)
        if not self.unit:
            return Value(amount), part.word_end if part.word == "%" else part.end
        after = self._in_base(amount, part.word, part.per)
        before = self._labelled(amount, line[: part.start])
        if after is not None:
            units_agree = before in (None, after)
            return (self._converted(after) if units_agree else None), part.word_end
        if part.attached or unit_named(part.per, Dimension.TIME):  # another unit than the column's
            return None, part.word_end
        value = self.number(amount) if before is None else self._converted(before)
        return value, part.end

    def _multiplied(self, line: str, part: _Part, amount: float) -> tuple[Value | None, int]:
        """Read a number with a multiplier, such as `12.5k`. The unit of a rate may follow it."""
        amount *= _MULTIPLES[part.word]
        if self.unit and (after := _AFTER.match(line, part.word_end)):
            rate = self._in_base(amount, after["unit"], after["per"] or "")
            if rate is not None:
                return self._converted(rate), after.end()
        rate = self._in_base(amount, "", part.per) if self.unit else None
        return Value(amount if rate is None else rate), part.word_end

    def _labelled(self, amount: float, label: str) -> float | None:
        """Convert `amount` by the unit that the label before it states. Return None if it states none."""
        matches = filter(None, (pattern.search(label) for pattern in _BEFORE))
        candidates = [(match["unit"], match["per"] or "") for match in matches]
        last_label = _LABEL_START.split(label)[-1]
        candidates += [(word, "") for word in _IN_LABEL.findall(last_label)]
        for word, per in candidates:
            base = self._in_base(amount, word, per)
            if base is not None:
                return base
        return None

    def _in_base(self, amount: float, word: str, per: str) -> float | None:
        """Convert an amount to seconds, bytes or a rate, whichever the column holds, or else return None.

        `word` and `per` are the two parts of the amount's unit, such as "it" and "s" in "it/s".
        """
        assert self.unit
        time, period = unit_named(word, Dimension.TIME), unit_named(per, Dimension.TIME)
        # A progress bar turns from s/it to it/s once a step takes under a second.
        if self._is(Dimension.RATE):
            if period:
                multiple = _MULTIPLES[word[0]] if _PREFIXED.fullmatch(word) else 1
                return multiple * amount / period.scale
            return 1 / (amount * time.scale) if time and per in _STEPS and amount else None
        if period:
            return period.scale / amount if self._is(Dimension.TIME) and word in _STEPS and amount else None
        unit = unit_named(word, self.unit.dimension)
        return amount * unit.scale if unit else None

    def _converted(self, base: float) -> Value:
        assert self.unit
        amount = base / self.unit.scale
        if not math.isfinite(amount):
            return Value(str(amount))
        return Value(round(amount) if self.unit == Unit(Dimension.SIZE, 1) else amount, True)


def _amount(digits: str) -> float | None:
    if _GROUPED.fullmatch(digits):
        digits = re.sub(f"[{_GROUPING}]", "", digits)
    if re.fullmatch(r"[-+]?[0-9]{1,18}", digits):
        return int(digits)
    with suppress(ValueError):
        amount = float(digits)
        if math.isfinite(amount) and "_" not in digits:
            return amount
    return None


def _time_unit(part: _Part) -> Unit | None:
    return unit_named(part.word, Dimension.TIME)


def _seconds(part: _Part) -> float | None:
    """Return the seconds in one part of a duration, such as `30 s`, `1:30` or `0:01:30.5`."""
    if clock := _CLOCK.fullmatch(part.digits):
        hours, minutes, seconds = (float(field or 0) for field in clock.groups())
        # In `1:30 h`, the first field is of hours.
        shift = 60 if not clock[1] and _time_unit(part) == unit_named("h") else 1
        return (3600 * hours + 60 * minutes + seconds) * shift
    unit, amount = _time_unit(part), _amount(part.digits)
    return amount * unit.scale if unit and amount is not None else None


def _duration_around(line: str, parts: list[_Part], at: int) -> tuple[int, int]:
    """Return the first and the last of the parts that make one duration with `parts[at]`."""

    def joined(left: _Part, right: _Part) -> bool:
        larger, smaller = _time_unit(left), _time_unit(right)
        if not larger or left.per or not _JOINT.fullmatch(line, left.word_end, right.start):
            return False
        if smaller:
            # `1 s, 20 ms` is two figures, and `1 min, 20 s` is one.
            is_list = larger.scale <= 1 and "," in line[left.word_end : right.start]
            return left.digits.isdigit() and smaller.scale < larger.scale and not right.per and not is_list
        # The smaller part may have no unit, as in `1 min 30` and `1 day, 2:03:04`.
        return larger.scale > 1 and (not right.word or ":" in right.digits)

    first = last = at
    while first and joined(parts[first - 1], parts[first]):
        first -= 1
    while last + 1 < len(parts) and joined(parts[last], parts[last + 1]):
        last += 1
    return first, last
