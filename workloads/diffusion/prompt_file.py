"""This module reads the file that `workload.prompts` names, as lines, a table or JSON.

It imports no torch.
"""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from results.store.records import one_line, plain_text
from workloads.diffusion.keys import DiffusionKeys, PromptKeys
from workloads.spec import BadInput

SHIPPED = {"scenes": Path(__file__).parent / "scenes" / "prompts.txt"}  # what `pixart_mini` can draw
_MOST_BYTES = 2**24

# The fields that hold prompts, in the order in which one is chosen.
_USUAL_FIELDS = ("prompt", "prompts", "caption", "captions", "text")
_DELIMITERS = "\t;,"
_TABLES, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")

Record = tuple[int, ...]  # a table's row, or the indices that lead to a JSON object
Fields = dict[str, list[tuple[Record, Any]]]  # the values of each column, or of each key of the JSON objects


@dataclass(frozen=True)
class PromptFile:
    """A PromptFile holds the prompts that a point takes from a file, and the file's other fields."""

    folder: Path
    prompts: list[str]
    records: list[Record]  # of each prompt
    fields: Fields

    def beside_each_prompt(self, field: str) -> list[list[str]]:
        """Return for each prompt the texts that its record has in another field."""
        found = _named(self.fields, field)
        if len(found) != 1:
            raise ValueError(f"it has no one field {field}; its fields are: {_listed(self.fields)}")
        texts = defaultdict(list)
        for record, text in _texts(self.fields[found[0]]):
            texts[record].append(text)
        if any(count > 1 and len(texts[record]) > 1 for record, count in Counter(self.records).items()):
            raise ValueError(
                f"a record has several prompts and several of {field}; write one for each prompt"
            )
        return [texts[record] for record in self.records]


def settle(workload: PromptKeys) -> PromptFile | None:
    """Fill in `prompt_list`, so that ranks run what was planned whatever becomes of the file."""
    if workload.prompts is None:
        if workload.prompt_list is not None:
            raise BadInput("workload.prompt_list is filled in from a file; give workload.prompts=FILE")
        workload.prompt_field = workload.prompt_range = None
        return None
    file = _read(workload.prompts, workload.prompt_field)
    if workload.prompt_range is not None:
        taken = _slice(workload.prompt_range, len(file.prompts))
        file = replace(file, prompts=file.prompts[taken], records=file.records[taken])
    workload.prompt_list = file.prompts
    return file


def adopt(workload: DiffusionKeys) -> None:
    """Settle the file of a diffusion point, which then times its first prompt and decodes pictures."""
    file = settle(workload)
    if file is None:
        return
    if workload.prompt not in (DiffusionKeys().prompt, file.prompts[0]):
        raise BadInput("give workload.prompt or workload.prompts, not both")
    if workload.decode is False:
        raise BadInput("workload.prompts compares pictures, so it cannot go with workload.decode=false")
    workload.prompt, workload.decode = file.prompts[0], True


def _slice(bounds: list[int], count: int) -> slice:
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= count:
        raise BadInput(
            f"workload.prompt_range={bounds} must be [start,stop], with 0 <= start < stop <= {count}"
        )
    return slice(*bounds)


def _read(name: str, field: str | None) -> PromptFile:
    try:
        path = Path(name).expanduser()
        path = path if path.is_file() else SHIPPED.get(name, path)
        if not path.is_file():
            raise ValueError("there is no such file")
        stat = path.stat()
        if stat.st_size > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_BYTES:,} bytes")
        return _prompts(path.absolute(), field, stat.st_mtime_ns, stat.st_size)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"workload.prompts={name}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"workload.prompts={name}: {getattr(error, 'strerror', error)}") from None


@lru_cache(16)
def _prompts(path: Path, field: str | None, *stamp: int) -> PromptFile:
    """Return a file's prompts, without blank ones. Raise `ValueError` with the cause if it has none.

    Every point of a sweep reads the file, so the result is cached until its `stamp` changes.
    """
    fields = _parquet(path) if path.suffix.lower() == ".parquet" else _text_fields(path, field)
    found = _texts(fields[_choose(fields, field)]) if any(fields.values()) else []
    prompts = [prompt for _, prompt in found]
    if not prompts:
        raise ValueError("it has no prompts; write one a line")
    for number, prompt in enumerate(prompts, 1):  # JSON can spell out what a line of text must not hold
        if plain_text(prompt) != prompt:
            raise ValueError(f"prompt {number} has a control character")
    return PromptFile(path.parent, prompts, [record for record, _ in found], fields)


def _texts(values: list[tuple[Record, Any]]) -> list[tuple[Record, str]]:
    return [(record, value.strip()) for record, value in values if isinstance(value, str) and value.strip()]


def _in_rows(values: Iterable[tuple[Any, Any]]) -> list[tuple[Record, Any]]:
    return [((row,), value) for row, value in values]


def _text_fields(path: Path, field: str | None) -> Fields:
    """Read a text file's fields. Its suffix gives the format, or else its first line may show it."""
    # Joined files have a byte order mark at the start of each part, and pasted text has no-break spaces.
    text = path.read_text("utf-8").replace("\ufeff", "").replace("\xa0", " ")
    text = re.sub(r"(?m)^```\w*$", "", text)  # the fence of a block that was copied from Markdown
    lines, suffix = text.split("\n"), path.suffix.lower()
    for number, line in enumerate(lines, 1):
        if plain_text(line) != line:
            raise ValueError(f"line {number} has a control character; save the file as plain UTF-8 text")
    if not text.strip():
        return {}
    if suffix in _JSON:
        return _json(text)
    if suffix in _TABLES:
        return _table(lines, field)
    # Some models take prompts that are themselves JSON, and a prompt may well begin with "text,".
    names = [field] if field else ["prompt", "prompts"]
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            fields = _json(text)
            if "" in fields or any(_named(fields, name) for name in names):
                return fields
    elif _is_header(next(filter(str.strip, lines)), names):
        return _table(lines, field)
    return {"": _in_rows(enumerate(lines))}


def _choose(fields: Fields, field: str | None) -> str:
    """Return the field that holds the prompts. A file of bare lines or strings has one with no name."""
    if list(fields) == [""]:
        if field:
            raise ValueError(
                f"it has no field {field}, as it is a plain list; leave out workload.prompt_field"
            )
        return ""
    for name in [field] if field else _USUAL_FIELDS:
        found = _named(fields, name)
        if len(found) == 1:
            return found[0]
        if found:
            break
    cause = f"it has no one field {field}" if field else "it does not say which field holds the prompts"
    raise ValueError(
        f"{cause}; set workload.prompt_field to one of: {_listed(fields)} "
        "(or name the file .txt, if each line is a prompt)"
    )


def _listed(fields: Fields) -> str:
    return one_line(", ".join(filter(None, fields)), 300) or "none"


def _named(fields: Fields, name: str) -> list[str]:
    """Return the field with exactly this name, or else those that end in it, in any case."""
    if name in fields:
        return [name]
    return [field for field in fields if f".{field}".lower().endswith(f".{name}".lower())]


def _is_header(line: str, names: list[str]) -> bool:
    return any(name.lower() in _cells(line) for name in names)


def _cells(line: str) -> set[str]:
    return {cell.strip(' "').lower() for cell in re.split(f"[{_DELIMITERS}]", line)} - {""}


def _header_number(lines: list[str], names: list[str]) -> int:
    """Return which line is a table's header. A spreadsheet may have titles, of one cell each, above it."""
    filled = [number for number, line in enumerate(lines) if line.strip()]
    for number in filled:
        if _is_header(lines[number], names):
            return number
        if len(_cells(lines[number])) > 1:
            break
    return filled[0]


def _table(lines: list[str], field: str | None) -> Fields:
    import pandas as pd  # slow, so only for a table

    start = _header_number(lines, [field] if field else list(_USUAL_FIELDS))
    delimiter = max(_DELIMITERS, key=lines[start].count)  # with one column, commas belong to the prompts

    def parse(quoting: Any) -> Any:
        # Of pandas' engines, only this one refuses a stray quote. With a header, long rows would be cut.
        text = io.StringIO("\n" * start + "\n".join(lines[start:]))
        return pd.read_csv(
            text, sep=delimiter, header=None, dtype=str, na_filter=False, quoting=quoting, engine="python"
        )

    try:
        table = parse(csv.QUOTE_MINIMAL)
    except (pd.errors.ParserError, csv.Error) as error:
        if delimiter != "\t":
            raise ValueError(f"it is not a well-formed table ({error})") from None
        table = parse(csv.QUOTE_NONE)  # most tab-separated files leave their quotes as they are
    return {str(column.iloc[0]).strip(): _in_rows(column.iloc[1:].items()) for _, column in table.items()}


def _parquet(path: Path) -> Fields:
    import pandas as pd

    try:
        table = pd.read_parquet(path).reset_index(drop=True)
    except ImportError:
        raise ValueError("reading Parquet needs pyarrow; install it, or save the table as CSV") from None
    return {str(name): _in_rows(column.explode().items()) for name, column in table.items()}


def _json(text: str) -> Fields:
    """Return the strings of each field, in a text of one JSON value or of several as in JSON Lines."""
    decoder, blank = json.JSONDecoder(), re.compile(r"\s*")
    values = []
    position = 0
    while (blanks := blank.match(text, position)) and blanks.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, blanks.end())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON ({error})") from None
        values.append(value)
    fields = defaultdict(list)
    for name, record, string in _strings(values, "", ()):
        fields[name].append((record, string))
    return dict(fields)


def _strings(value: Any, name: str, record: Record) -> Iterator[tuple[str, Record, str]]:
    """Yield each string in a JSON value, with the dotted keys that lead to it and with its record."""
    if isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values()):
        value = list(value.values())  # records by their ids
    if isinstance(value, str):
        yield name, record, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _strings(item, name, record if isinstance(item, str) else (*record, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(item, f"{name}.{key}" if name else key, record)
