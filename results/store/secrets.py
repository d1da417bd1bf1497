"""This module keeps tokens and passwords out of files and off the screen.

A stored config has a placeholder such as `${SECRET_HF_TOKEN}` where a secret was. The value travels to the
nodes in the environment variable of that name.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from urllib.parse import quote

from results.store.records import Plan, Point

PREFIX = "SECRET_"
PLACEHOLDER = re.compile(rf"\$\{{({PREFIX}\w+)\}}")

_NAME = re.compile(
    r"((^|_)(TOKEN|SECRET|CREDENTIALS?|AUTHORIZATION|(API|ACCESS|AUTH|PRIVATE|SECRET)_?KEY|(API|AUTH|HF)TOKEN)"
    r"|PASSWORD|PASSWD|PASSPHRASE|(DB|SQL)_PWD)$"
)
_NOT_SECRET = re.compile(
    r"(^|_)(PAD|BOS|EOS|UNK|SEP|CLS|MASK|START|END|STOP|PER|MAX|NUM|FIRST|PLACEHOLDER|INITIALIZER)_TOKEN$"
)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")  # in camelCase
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null")
# One argument of a program, whose value is all the rest of it.
_ARGUMENT = re.compile(r"""(?P<name>-[\w-]+(?==)|[\w-]+(?==[^\s,]*\Z))=(?P<value>[^"'$`~].*)""", re.DOTALL)
# NAME=VALUE or --NAME VALUE in a line, as far as a shell would take the value as it stands.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>--[\w-]+(?=[ ,][^-])|[\w-]+(?==)).["']?
    (?P<value>
        (?<=')(?!\$\{)[^']+(?=')
        | (?<=")[^"$`\\]+
        | (?<!["'])(?![~,])[^\s"'$`\\;&|<>(){}\[\]]+
    )""",
    re.VERBOSE,
)
# The keys whose text goes to another program.
_PASSED_ON = re.compile(r"(env|workload\.(args|vars)|launcher\.(setup|srun_args|wrapper))(\.|$)")
_PLAIN_WORD = r"""[^\s"'$`\\;&|<>(){}\[\],]+"""
# These patterns find secrets by their shape. Each captures the secret in its first group.
_BY_SHAPE = {
    "HF_TOKEN": re.compile(r"\b(hf_[A-Za-z0-9]{30,})"),
    "GITHUB_TOKEN": re.compile(r"\b((?:gh[opsu]|github_pat)_\w{30,})"),
    "URL_PASSWORD": re.compile(r"://([^/\s:@$]*:[^/\s@$]+)@"),
    "AUTHORIZATION": re.compile(
        rf"(?i)\bauthorization[\"']?: *[\"']?(?:bearer|basic|token) +({_PLAIN_WORD})"
    ),
    "API_KEY": re.compile(rf"(?i)\bx-[\w-]*(?:key|token): *({_PLAIN_WORD})"),
    "WANDB_API_KEY": re.compile(rf"\bwandb login +(?:(?:--host +\S+|-\S+) +)*(?!-)[\"']?({_PLAIN_WORD})"),
    "LOGIN_PASSWORD": re.compile(rf"\b(?:login [^;&|\n]*?-p|sshpass -p) +[\"']?({_PLAIN_WORD})"),
}
_SHORTEST = 6  # a shorter value is hidden only under its name, as it could be part of any word
_UNMISTAKABLE = 12  # a value this long is masked everywhere, even if it is a word or a number


def is_secret(name: str) -> bool:
    """Return whether the name of a variable, a key or an option says that it holds a secret."""
    name = _as_variable(_WORD_START.sub("_", name))
    return bool(_NAME.search(name)) and not _NOT_SECRET.search(name)


def _could_be_secret(value: str) -> bool:
    """Return False for the value of a switch, as in `--use_auth_token=True`."""
    return value.lower() not in _SWITCHES


def is_distinctive(value: str) -> bool:
    """Return whether a value is unlike any word or number, so that it can be masked in any text."""
    ordinary = value.isalpha() or value.replace(".", "").isdecimal()
    return len(value) >= (_UNMISTAKABLE if ordinary else _SHORTEST)


def _carries_secret(name: str, value: str) -> bool:
    by_name = is_secret(name) and is_distinctive(value)
    return not name.startswith(PREFIX) and (by_name or bool(_BY_SHAPE["URL_PASSWORD"].search(value)))


@cache
def _secret_parts(name: str, value: str) -> list[str]:
    """Return the forms in which a program may print the secret that a variable holds."""
    if not (name.startswith(PREFIX) or is_secret(name)):  # it holds a URL, of which only the login is secret
        logins = _BY_SHAPE["URL_PASSWORD"].findall(value)
        return [part for login in logins for part in _secret_parts(f"{PREFIX}URL_PASSWORD", login)]
    password = value.partition(":")[2] if "URL_PASSWORD" in name else ""
    escaped = repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="", errors="replace")
    return [value, *escaped, *filter(is_distinctive, [password, *value.splitlines()])]


def _as_variable(name: str) -> str:
    return re.sub(r"\W+", "_", name.rpartition(".")[2], flags=re.ASCII).strip("_").upper()


class Secrets:
    """A Secrets object holds the secrets that this process knows, and masks them in data and text."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.values = {name: value for name, value in environment.items() if name.startswith(PREFIX)}
        # Any of these may have come into a config through `${oc.env:NAME}`.
        self._exported = {
            name: value
            for name, value in environment.items()
            if is_secret(name) and len(value) >= _UNMISTAKABLE
        }
        # A program may print any of these, whether or not the config names it.
        self.carriers = {name: value for name, value in environment.items() if _carries_secret(name, value)}
        self.withheld: dict[str, str] = {}  # more text to mask, with what stands for it
        self.hidden: dict[str, None] = {}  # the variables that placeholders were made for
        self._texts: dict[tuple[str, str], str] = {}

    def hide(self, data: Any) -> Any:
        """Return a copy of JSON data with a placeholder for each secret, and remember the values."""
        return _map_text(data, "", self._hide_text)

    def reveal(self, data: Any) -> Any:
        """Return a copy of JSON data in which each known placeholder is replaced by its secret."""
        return _map_text(
            data, "", lambda _, text: PLACEHOLDER.sub(lambda m: self.values.get(m[1], m[0]), text)
        )

    def mask(self, data: Any) -> Any:
        """Return JSON data in which every known secret is replaced by its placeholder."""
        masks = self.masks()
        # Few records hold a secret, and searching one as a whole is far quicker than walking it.
        whole = json.dumps(data, default=str) if masks else ""
        found = {value: mask for value, mask in masks.items() if json.dumps(value)[1:-1] in whole}
        return _masked(data, found) if found else data

    def mask_message(self, text: str) -> str:
        """Mask the known values in a message or a log, and whatever has the shape of a secret."""
        return _replace_shaped(self.mask(text), lambda name, _: f"${{{PREFIX}{name}}}")

    def masks(self) -> dict[str, str]:
        """Map each text that must not be written to its replacement, with the longest text first."""
        masks = dict(self.withheld)
        for name, value in [*self.carriers.items(), *self.values.items()]:
            mask = f"${{{PREFIX}{name.removeprefix(PREFIX)}}}"
            masks |= dict.fromkeys(_secret_parts(name, value), mask)
        return {text: masks[text] for text in sorted(masks, key=len, reverse=True) if len(text) >= _SHORTEST}

    def is_plain(self, name: str, value: str) -> bool:
        """Return whether a value holds neither a secret nor a placeholder."""
        return not PLACEHOLDER.search(self._mask_text(self._hide_text(name, value)))

    def censor(self, text: str, typed: Sequence[str] = ()) -> str:
        """Return a message with `${oc.env:NAME}` for each secret, so that a command in it can be typed again.

        `typed` holds the words of the user's command, which the message may quote.
        """
        for word in sorted(typed, key=len, reverse=True):
            word = word.lstrip("+")
            name, _, value = word.partition("=")
            known = all(PLACEHOLDER.fullmatch(part) for part in self._mask_text(value).split(","))
            if is_secret(name) and _could_be_secret(value) and not (known or "${" in value):
                text = text.replace(word, f"{name}=${{{PREFIX}{_as_variable(name)}}}")
        text = _replace_assigned(self._mask_text(text), lambda name, _: f"${{{PREFIX}{_as_variable(name)}}}")
        text = Secrets(self._exported).hide(text)
        return PLACEHOLDER.sub(lambda found: f"${{oc.env:{found[1].removeprefix(PREFIX)}}}", text)

    def hide_in_plan(self, plan: Plan) -> Plan:
        """Return the plan with placeholders for its secrets, and with their variables listed in `secrets`."""
        hidden = [self._hide_in_point(point) for point in plan.points]
        # A secret may also appear under a harmless name, as through an interpolation.
        points = [self._mask_point(point) for point in hidden] if self.hidden else plan.points
        command = [self.censor(word, [word]) for word in plan.command]
        return replace(plan, points=points, command=command, secrets=list(self.hidden))

    def _hide_in_point(self, point: Point) -> Point:
        return replace(point, config=self.hide(point.config), labels=self.hide(point.labels))

    def _mask_point(self, point: Point) -> Point:
        config, labels = self._mask_keys(point.config), self._mask_keys(point.labels)
        return replace(point, config=config, labels=labels, skipped=self.mask(point.skipped))

    def _hide_text(self, key: str, text: str) -> str:
        if (key, text) not in self._texts:  # the points of a sweep share most of their text
            self._texts[key, text] = self._search(key, text)
        return self._texts[key, text]

    def _search(self, key: str, text: str) -> str:
        if is_secret(key) and _could_be_secret(text) and not PLACEHOLDER.fullmatch(text):
            return self._placeholder(key, text)
        argument = _ARGUMENT.fullmatch(text)
        if argument and is_secret(argument["name"]):
            return f"{argument['name']}={self._search(argument['name'], argument['value'])}"
        for name, value in self._exported.items():
            if value in text:
                text = text.replace(value, self._placeholder(name.removeprefix(PREFIX), value))
        return _replace_assigned(_replace_shaped(text, self._placeholder), self._placeholder)

    def _placeholder(self, name: str, value: str) -> str:
        """Remember a secret and return its placeholder. A second value for one name gets the suffix `_2`."""
        variable, number = PREFIX + _as_variable(name), 1
        while variable in self.hidden and self.values[variable] != value:
            number += 1
            variable = f"{PREFIX}{_as_variable(name)}_{number}"
        self.values[variable] = value
        self.hidden[variable] = None
        return f"${{{variable}}}"

    def _mask_keys(self, data: Any, key: str = "") -> Any:
        """Mask a config, but leave a password that is a word, such as `ubuntu`, in our paths and names."""
        if isinstance(data, dict):
            return {name: self._mask_keys(value, f"{key}{name}.") for name, value in data.items()}
        return _map_text(data, "", lambda _, text: self._mask_text(text, bool(_PASSED_ON.match(key))))

    def _mask_text(self, text: str, words: bool = True) -> str:
        """Replace known secrets by placeholders that `reveal` can fill. Without `words`, skip short words."""
        for variable, value in sorted(self.values.items(), key=lambda item: -len(item[1])):
            if len(value) >= _SHORTEST and (words or not value.isalpha() or len(value) >= _UNMISTAKABLE):
                text = text.replace(value, f"${{{variable}}}")
        return text


def _masked(data: Any, masks: Mapping[str, str]) -> Any:
    if isinstance(data, str) and masks:
        return re.sub("|".join(map(re.escape, masks)), lambda found: masks[found[0]], data)
    if isinstance(data, dict):  # keys are masked too, as a program chooses its columns' names
        long = {text: mask for text, mask in masks.items() if len(text) >= _UNMISTAKABLE}
        return {_masked(name, long): _masked(value, masks) for name, value in data.items()}
    return [_masked(item, masks) for item in data] if isinstance(data, list) else data


def _replace_shaped(text: str, replacement: Callable[[str, str], str]) -> str:
    """Replace whatever has the shape of a secret."""

    def replace_group(name: str, found: re.Match[str]) -> str:
        before, after = text[found.start() : found.start(1)], text[found.end(1) : found.end()]
        return before + replacement(name, found[1]) + after

    for name, shape in _BY_SHAPE.items():
        text = shape.sub(partial(replace_group, name), text)
    return text


def _replace_assigned(text: str, replacement: Callable[[str, str], str]) -> str:
    """Replace the value in each `NAME=VALUE` whose name is a secret's."""
    start = 0
    while found := _ASSIGNMENT.search(text, start):
        start = found.start("value")
        if is_secret(found["name"]) and _could_be_secret(found["value"]):
            new = replacement(found["name"], found["value"])
            text = text[:start] + new + text[found.end() :]
            start += len(new)
    return text


def _map_text(data: Any, key: str, change: Callable[[str, str], str]) -> Any:
    """Return JSON data with `change(name, text)` applied to each string.

    A string's name is its key or, in a list, the command-line option before it.
    """
    if isinstance(data, str):
        return change(key, data)
    if isinstance(data, dict):
        return {name: _map_text(value, str(name), change) for name, value in data.items()}
    if isinstance(data, list):
        items, name = [], ""
        for item in data:
            is_option = isinstance(item, str) and item.startswith("-")
            items.append(_map_text(item, "" if is_option else name, change))
            name = item if is_option and "=" not in item else ""
        return items
    return data
