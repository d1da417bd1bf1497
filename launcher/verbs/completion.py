"""Print the shell script for tab completion. Add this to ~/.bashrc: eval "$(shardsweep completion bash)"."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from omegaconf import OmegaConf

from launcher import verbs
from launcher.config import schema
from launcher.config.compose import Composer
from results.errors import ShardsweepError
from results.keys import flatten
from workloads.config import Section
from workloads.registry import spec_for

_OPTIONS = (
    *("--cfg", "--config-dir", "--config-name", "--help", "--info", "--keys"),
    *("--multirun", "--package", "--resolve", "--version"),
)
# bash splits words at `=` and `:`, so the line is split again here, and only a word's last part is replaced.
_BASH = r"""
_shardsweep() {
  local line=${COMP_LINE:0:COMP_POINT} words word found
  read -ra words <<<"$line"
  [[ $line == *' ' ]] && words+=('')
  word=${words[${#words[@]} - 1]}
  COMPREPLY=()
  while IFS= read -r found; do
    [[ $found == *[=.] ]] && compopt -o nospace
    COMPREPLY+=("${found:${#word} - ${#2}}")
  done < <("$1" _complete "${words[@]:1}" 2>/dev/null)
}
complete -o default -F _shardsweep shardsweep
"""
_ZSH = r"""
_shardsweep() {
  local -a found=(${(f)"$($words[1] _complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then
    compadd -Q -S '' -- ${(M)found:#*[=.]}
    compadd -Q -- ${found:#*[=.]}
  else
    compset -P '*='
    _files
  fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _shardsweep shardsweep
"""
_SCRIPTS = {"bash": _BASH, "zsh": _ZSH}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SCRIPTS)


def main(args: argparse.Namespace) -> int:
    print(_SCRIPTS[args.shell].strip())
    return 0


def candidates(words: Sequence[str]) -> list[str]:
    """Return the words that the last of `words` could become. With none, the shell offers file names."""
    *before, word = [word.strip("'\"") for word in words] or [""]
    try:
        found = _after_verb(before, word) if before and before[0] in verbs.NAMES else _in_sweep(before, word)
    except ShardsweepError:
        return []
    return sorted(candidate for candidate in set(found) if candidate.startswith(word))


def _after_verb(before: list[str], word: str) -> list[str]:
    """Return the options of the verb that starts the line, or the choices of its last option."""
    if not (word.startswith("-") or before[-1].startswith("-")):
        return []
    usage = verbs.parser_of(before[0]).format_usage()
    choices = {option: listed.split(",") for option, listed in re.findall(r"(--[\w-]+)\s+\{(.*?)\}", usage)}
    option, equals, _ = word.partition("=")
    if equals:
        return [f"{option}={choice}" for choice in choices.get(option, ())]
    return re.findall(r"--[\w-]+", usage) if word.startswith("-") else choices.get(before[-1], [])


def _in_sweep(before: list[str], word: str) -> list[str]:
    """Return the options, keys or values that may follow in a sweep's command."""
    folder_options = ("--config-dir", "-cd")
    if before and before[-1] in folder_options:
        return []
    if word.startswith("-"):
        return list(_OPTIONS)
    folders = [folder for option, folder in pairwise(before) if option in folder_options]
    folders += [option.partition("=")[2] for option in before if option.startswith("--config-dir=")]
    composer = Composer(folders)
    keys = _keys(composer, before)
    key, equals, typed = word.partition("=")
    if not equals:
        plus_signs = word[: len(word) - len(word.lstrip("+"))]
        steps = [_next_level(plus_signs + name, word) for name in (*keys, *composer.groups)]
        return steps + ([] if before else verbs.NAMES)
    key = key.lstrip("+")
    *chosen, unfinished = typed.split(",")
    start = word.removesuffix(unfinished)
    values = composer.options(key) or keys.get(key, ())
    return [start + value for value in values if value not in chosen]


def _next_level(key: str, typed: str) -> str:
    """Return a key up to the next dot after what was typed, so that it completes as a path does."""
    dot = key.find(".", len(typed))
    return key[: dot + 1] if dot >= 0 else f"{key}="


def _keys(composer: Composer, before: list[str]) -> dict[str, Sequence[str]]:
    """Return each key of the config that the words so far choose, with its choices if it has any."""
    choices = [word.partition(",")[0] for word in before if composer.is_group(word.partition("=")[0])]
    config = composer.compose([])
    with suppress(ShardsweepError):  # a mistyped choice is reported when the command runs
        config = composer.compose(choices)
    values: Any = OmegaConf.to_container(config)
    sections: dict[str, type[Section]] = {
        "": schema.Schema,
        "workload.": spec_for(values["workload"].get("name")),
        "launcher.": schema.LAUNCHERS[values["launcher"]["name"]],
    }
    keys: dict[str, Sequence[str]] = dict.fromkeys(flatten(values).keys() - schema.PointNames.FIELDS, ())
    for prefix, section in sections.items():
        keys |= _choices(section, prefix)
    return {key: known for key, known in keys.items() if not key.rpartition(".")[2].startswith("_")}


def _choices(section: type[Section], prefix: str) -> dict[str, Sequence[str]]:
    found: dict[str, Sequence[str]] = {}
    for name, field in section.FIELDS.items():
        if field.section:
            found |= _choices(field.section, f"{prefix}{name}.")
        elif field.type in (bool, bool | None):
            found[prefix + name] = ("true", "false")
        elif field.choices:
            found[prefix + name] = field.choices
    return found
