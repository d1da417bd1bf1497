"""This module prints what `--help`, `--keys`, `--cfg` and `--info` ask for. None of them starts a sweep."""

import argparse
import os
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from launcher import arguments, verbs
from launcher.config import key_tables
from launcher.config.compose import Composer, resolve
from launcher.config.grids import read_request
from launcher.config.schema import LayoutRequest
from launcher.planning.drafts import Drafter, layout_overrides
from results.keys import value_at
from results.store.secrets import Secrets, is_secret
from workloads.spec import BadInput

_WIDTH = 100
_HELP = """\
shardsweep times a model or a program under multi-GPU layouts, checks each output against one GPU,
and writes one table.

Examples:
  shardsweep -m parallel=ulysses degree=1,2,4,8                # sweep one strategy on this machine
  shardsweep parallel=all n_gpus=8 dry_run=true                # plan every layout of 8 GPUs
  shardsweep -m launcher=slurm launcher.partition=gpu parallel=ulysses,ring degree=2,4,8
  shardsweep -m workload=script workload.path=train.py n_gpus=1,2,4
  shardsweep degree=16 out=sweeps/a append=true                # add to a sweep
  shardsweep pick sweeps/a --max-latency 1s                    # choose the cheapest row

Usage:
  shardsweep [OPTION ...] KEY=VALUE ...    Run a sweep. The overrides follow Hydra's grammar.
  shardsweep VERB ...                      Use a verb. Each has its own --help.

Verbs:
{verbs}

Options:
{options}

The main keys (--keys lists them all, with the choices of each group):
{keys}
"""
_MAIN_KEYS = {
    "workload, model": "What to time",
    "parallel, degree, n_gpus": "The strategy, and the number of GPUs that it uses",
    "launcher, site": "Where to run: local, slurm or forecast, and a file of cluster settings",
    "experiment": "A YAML file that describes a sweep",
    "recipe": "A file that tune wrote. The sweep runs its winner again",
    "out, dry_run": "The sweep folder, and whether to stop after the plan",
}


def print_help() -> None:
    options = []
    for action in arguments.parser()._actions:
        if action.option_strings:
            value = action.metavar or "|".join(action.choices or ())
            options.append((f"{', '.join(action.option_strings[:2])} {value}", str(action.help)))
    summaries = [(name, verbs.summary(name)) for name in verbs.NAMES]
    sections = {"verbs": _listing(summaries, 14), "options": _listing(options, 28)}
    print(_HELP.format(**sections, keys=_listing(_MAIN_KEYS.items(), 28)), end="")


def print_keys(composer: Composer, args: argparse.Namespace) -> None:
    """Print the choices of each config group, and the keys of the chosen workload and launcher."""
    config = composer.compose(_first_point(composer, args))
    choices = [(group, ", ".join(composer.options(group))) for group in sorted(composer.groups)]
    print(f"Config groups (GROUP=NAME):\n{_listing(choices, 14)}")

    chosen = [f"{group}={config[group].get('name')}" for group in ("workload", "launcher")]
    for table in key_tables.NAMES:
        if "=" in table and table not in chosen:
            continue
        entries = []
        for row in key_tables.rows(table):
            default = f" Default: {row.default}" if row.default else ""
            entries.append((row.key, (row.meaning.replace("`", "") + default).strip()))
        titles = {"point": "Keys of each point", "sweep": "Keys of the whole sweep", "limits": "Limits"}
        print(f"\n{titles.get(table, f'Keys of {table}')}:\n{_listing(entries, 32)}")
    print("\nAdd workload=NAME or launcher=NAME to --keys to see the keys of another one.")


def print_config(composer: Composer, args: argparse.Namespace) -> None:
    """Print the config of the first point as YAML, with its secrets hidden."""
    lines = _first_point(composer, args)
    config = composer.compose(lines)
    shown: Any = _resolved(composer, lines, config) if args.resolve else OmegaConf.to_container(config)
    if args.cfg == "hydra":
        shown = {"hydra": shown["hydra"]}
    elif args.cfg != "all":
        del shown["hydra"]
    env = shown.get("env")
    if isinstance(env, dict):  # only text is hidden, and a password may be all digits
        env |= {name: str(value) for name, value in env.items() if value and is_secret(name)}
    shown = Secrets(os.environ).hide(shown)

    if args.package not in (None, "_global_"):
        try:
            shown = value_at(shown, args.package)
        except (KeyError, TypeError):
            raise BadInput(
                f"--package {args.package} is not in the config; --cfg job shows its keys"
            ) from None
        if not isinstance(shown, dict | list):
            print("null" if shown is None else shown)
            return
        print(f"# @package {args.package}")
    print(OmegaConf.to_yaml(shown), end="")


def print_info(composer: Composer, args: argparse.Namespace) -> None:
    """Print Hydra's `--info`. The config itself is printed by us, so that its secrets are hidden."""
    composition = ["searchpath", "defaults-tree", "defaults"]
    topics = {"all": ["plugins", *composition], "config": composition}.get(args.info, [args.info])
    lines = _first_point(composer, args)
    for topic in topics:
        composer.print_info(topic, lines)
    if args.info in ("all", "config"):
        print("\nConfig\n******")
        print_config(composer, args)


def _first_point(composer: Composer, args: argparse.Namespace) -> tuple[str, ...]:
    return next(read_request(composer, args.overrides, args.multirun).points())


def _resolved(composer: Composer, lines: Sequence[str], config: DictConfig) -> Any:
    try:
        return resolve(config)
    except BadInput:
        # `${div:64,${n_gpus}}` needs the layout, which only planning fills in.
        composed = composer.point(lines)
        draft = next(Drafter(read_request(composer, lines, True).settings).drafts(composed))
        asked = LayoutRequest.of(composed.resolve({}, only=list(LayoutRequest.FIELDS)))
        return composed.resolve(layout_overrides(draft.layout, draft.degree, asked))


def _listing(entries: Iterable[tuple[str, str]], indent: int) -> str:
    """Return two columns of text: names, and descriptions that start at `indent` and wrap there."""
    lines = []
    for name, text in entries:
        start = f"  {name.strip()}  ".ljust(indent)
        wrapped = textwrap.fill(text, _WIDTH, initial_indent=start, subsequent_indent=" " * indent)
        lines.append(wrapped or start.rstrip())
    return "\n".join(lines)
