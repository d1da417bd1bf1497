"""This module reads a YAML file within the size limits, and reports any fault in one line.

The loader is our own subclass, so other users of PyYAML, OmegaConf and Hydra in this process are unaffected.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from launcher.config import spelling
from launcher.config.hydra_internals import omegaconf_yaml_resolvers
from launcher.config.limits import DEEPEST, FileLimits
from workloads.spec import BadInput


class _Loader(yaml.CSafeLoader):
    """This loader keeps spellings, and refuses a repeated key, where PyYAML would let the last one win."""

    yaml_implicit_resolvers = omegaconf_yaml_resolvers()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _fault(f"{key.value} is given twice", key)
                seen.add(key.value)
        return {spelling.as_text(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_spelt(self, node: yaml.ScalarNode) -> int | str:
        if re.search(r":|^[-+]?0[\d_]+$", node.value):  # YAML 1.1 makes 1800 of 30:00, and 83 of 0123
            return str(node.value)
        return spelling.mark(node.value, yaml.SafeLoader.yaml_constructors[node.tag](self, node))


for _kind in ("bool", "int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_spelt)


def read(path: Path, limits: FileLimits) -> tuple[str, Any]:
    """Return a file's text and its data, in which numbers and booleans carry the marks of `spelling`."""
    text = ""
    try:
        size = path.stat().st_size
        if size > limits.max_file_bytes:
            raise BadInput(
                f"{path} has {size:,} bytes, over the limit of {limits.max_file_bytes:,}; "
                f"raise it with max_file_bytes={size}"
            )
        data = path.read_bytes()
        text = data.decode(str(yaml.reader.Reader(data).encoding)).removeprefix("\ufeff")
        _require_within(limits, text)
        return text, yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = " ".join(filter(None, [error.problem, error.context]))
        faulty_line = "".join(text.splitlines()[line : line + 1])
        if isinstance(error, yaml.scanner.ScannerError) and "\t" in faulty_line:
            problem = "a tab cannot stand here in YAML; use spaces"
        raise BadInput(f"{path}, line {line + 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise BadInput(f"{path} is not UTF-8 text (byte {error.position}); save it as UTF-8") from None
    except (OSError, ValueError, KeyError) as error:  # the last two from a tag such as `!!bool maybe`
        raise BadInput(f"{path} cannot be read: {error}") from None


def _require_within(limits: FileLimits, text: str) -> None:
    """Raise if a file is too large or too deep. It reads the parser's events, so no alias is expanded."""
    values = 0
    anchors: dict[str | None, tuple[int, int] | None] = {}  # their values and levels; None until they end
    opened: list[tuple[str | None, int]] = []  # each open list or mapping: its anchor, and the values before
    deepest = [0]  # the deepest level so far in the file, and in each of those
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(len(opened))
            anchors[event.anchor] = None
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            level = deepest.pop()
            anchors[anchor] = values - before, level - len(opened)
            deepest[-1] = max(deepest[-1], level)
        elif isinstance(event, yaml.ScalarEvent):
            weight = 1 + len(event.value) // 100  # or one long text could be repeated without bound
            anchors[event.anchor] = weight, 0
            values += weight
        elif isinstance(event, yaml.AliasEvent):
            aliased = anchors.get(event.anchor, (1, 0))
            if aliased is None:
                raise _fault(f"*{event.anchor} includes itself, so its nesting has no end", event)
            aliased_values, aliased_levels = aliased
            values += aliased_values
            deepest[-1] = max(deepest[-1], len(opened) + aliased_levels)

        if deepest[-1] > limits.max_nesting:
            hint = f"; raise it with max_nesting={DEEPEST}, the most" if limits.max_nesting < DEEPEST else ""
            raise _fault(f"the nesting is over the limit of {limits.max_nesting} levels{hint}", event)
        if values > limits.max_file_values:
            problem = (
                f"with aliases expanded, the file is over the limit of {limits.max_file_values:,} values"
            )
            raise _fault(f"{problem}; raise it with max_file_values={10 * limits.max_file_values}", event)


def _fault(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)
