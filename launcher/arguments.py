"""This module parses the options of a sweep's command line, and completes it from a recipe or a sweep."""

from collections.abc import Sequence
from pathlib import Path

from launcher import verbs
from launcher.config import spelling
from launcher.config.grids import FOLDER_KEYS, NOT_INHERITED
from launcher.config.overrides import parse, parse_spelt
from results.store.folder import SweepFolder
from results.store.records import Plan
from workloads.deploy import recipe
from workloads.spec import BadInput

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")

_SIZE_KEYS = {"degree", "n_gpus"}


def parser() -> verbs.Parser:
    """Return the parser of a sweep's options. They have the names that Hydra gives them."""
    parser = verbs.Parser("shardsweep", add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*")
    add("-m", "--multirun", action="store_true", help="Sweep the values of each KEY=A,B,C")
    add(
        *("-cd", "--config-dir", "-cp", "--config-path"),
        action="append",
        default=[],
        metavar="DIR",
        help="Add a folder of YAML files, as SHARDSWEEP_CONFIG_DIR also does",
    )
    add("-cn", "--config-name", metavar="NAME", help="Start from NAME.yaml in such a folder")
    add("--keys", action="store_true", help="List every key of the chosen workload and launcher")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="Print the config of the first point")
    add("--resolve", action="store_true", help="With --cfg, resolve interpolations")
    add("-p", "--package", metavar="KEY", help="With --cfg, print only this part")
    add(
        *("-i", "--info"),
        nargs="?",
        const="all",
        choices=INFO_TOPICS,
        metavar="TOPIC",
        help="Print what Hydra composes, and from which files",
    )
    add("--version", action="store_true", help="Print the version")
    add("-h", "--help", action="store_true", help="Print this help")
    return parser


def with_recipe(argv: Sequence[str]) -> list[str]:
    """Return a command in which `recipe=FILE` is replaced by the keys that run that recipe's winner."""
    overrides = parser().parse_intermixed_args(argv).overrides
    named = [line for line in overrides if line.startswith("recipe=")]
    if not named:
        return list(argv)
    path = parse_spelt(named[0])
    if len(named) > 1 or path.is_sweep_override():
        raise BadInput("recipe= takes one file; sweep each recipe separately")
    winner = recipe.read(str(spelling.as_text(path.value())))
    typed = [line for line in overrides if line not in named]
    options = [word for word in argv if word not in overrides]
    return [*options, *_merged([*winner.given, *winner.overrides], typed)]


def with_stored_command(argv: Sequence[str]) -> list[str] | None:
    """Return an `append=true` command with what it inherits from the command that made its sweep.

    The result is None if the command does not append to a stored sweep, or if it inherits nothing.
    """
    typed = parser().parse_intermixed_args(argv)
    plan = _plan_to_append_to(typed.overrides)
    if plan is None or (plan.command and plan.command[0].isidentifier()):  # a verb, such as tune, made it
        return None
    stored = parser().parse_intermixed_args(plan.command)

    options = ["-m"] if typed.multirun or stored.multirun else []
    stored_dirs = [Path(plan.directory, Path(name).expanduser()) for name in stored.config_dir]
    config_dirs = typed.config_dir or [str(folder) for folder in stored_dirs if folder.is_dir()]
    options += [f"--config-dir={folder}" for folder in config_dirs]
    config_name = typed.config_name or stored.config_name
    options += [f"--config-name={config_name}"] if config_name else []
    overrides = _merged(stored.overrides, typed.overrides)

    command = [*options, *overrides]
    is_unchanged = sorted(overrides) == sorted(typed.overrides) and config_dirs == typed.config_dir
    return None if is_unchanged and config_name == typed.config_name else command


def _plan_to_append_to(overrides: Sequence[str]) -> Plan | None:
    values = {_key(line): spelling.as_text(parse_spelt(line).value()) for line in overrides}
    outs = [values[key] for key in FOLDER_KEYS if values.get(key)]
    if str(values.get("append")).lower() not in ("true", "yes", "on", "1") or not outs:
        return None
    folder = SweepFolder(str(outs[0]))
    return folder.plan if folder.plan_file.exists() else None


def _merged(stored_lines: Sequence[str], typed_lines: Sequence[str]) -> list[str]:
    """Put the typed overrides over the stored ones. A typed `~KEY` only removes the stored KEY."""
    stored = {_key(line): line for line in stored_lines}
    typed = {_key(line): line for line in typed_lines}
    dropped = set(NOT_INHERITED)
    # A new size replaces the stored one in either spelling, unless the stored command needed both keys.
    if typed.keys() & _SIZE_KEYS and not stored.keys() >= _SIZE_KEYS:
        dropped |= _SIZE_KEYS - typed.keys()
    # The keys of one workload, model or launcher do not apply to another.
    for group in ("workload", "model", "launcher"):
        if group in typed and typed[group] != stored.get(group, typed[group]):
            dropped |= {key for key in stored if key.startswith(f"{group}.")}

    merged = {key: line for key, line in stored.items() if key not in dropped}
    for key, line in typed.items():
        inherited = merged.get(key, "")
        if line == f"~{key}" and inherited and not inherited.startswith("~"):
            del merged[key]
        elif inherited.startswith("+") and line.startswith(key):
            merged[key] = inherited[: inherited.index(key)] + line  # Hydra still needs the `+`
        else:
            merged[key] = line
    return list(merged.values())


def _key(line: str) -> str:
    return parse(line).key_or_group
