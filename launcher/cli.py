"""The command line."""

import argparse
import difflib
import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from launcher import __version__, verbs
from results.display.screen import Screen
from results.errors import ShardsweepError
from results.store.folder import SweepFolder
from results.store.secrets import Secrets, is_secret

_DESCRIPTION = """\
Runs every layout asked for, checks each one's output against one rank, and writes one table:

  shardsweep -m parallel=ulysses degree=1,2,4,8
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    Exit status: 0 for success, 1 if a point went wrong, 2 for bad input, 130 if interrupted.
    """
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "_run":  # the launcher's own child, which should not wait for Hydra and pandas
        from launcher import job

        return job.main(*argv[1:])
    if argv and argv[0] == "_close":  # from the end of a Slurm job
        from launcher import job

        return job.close(*argv[1:])

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is: it may take only ASCII
    if argv and argv[0] == "_import":  # the planner's child, which tries a user's module
        from launcher.planning import user_code

        return user_code.main(*argv[1:])

    if argv and argv[0] == "_call":  # from `shardsweep.sweep`
        return _call(Path(argv[1]), argv[2:])

    if argv and argv[0] == "_complete":  # from a shell, as Tab is pressed
        from launcher.verbs.completion import candidates

        sys.stdout.writelines(f"{word}\n" for word in candidates(argv[1:]))
        return 0

    # SIGINT too: a shell starts its background jobs with that ignored.
    stops = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        stops.append(signal.SIGHUP)
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    stderr = Screen(sys.stderr)
    try:
        if argv and argv[0] in verbs.NAMES:
            return verbs.run(argv[0], argv[1:])
        if argv and re.fullmatch(r"\w[\w-]*", argv[0]):
            close = difflib.get_close_matches(argv[0].lower(), verbs.NAMES, 1)
            hint = f"did you mean {close[0]}?" if close else f"the verbs are: {', '.join(verbs.NAMES)}"
            raise ShardsweepError(f"{argv[0]} is neither a verb nor KEY=VALUE; {hint}")
        return _sweep(argv)
    except ShardsweepError as error:
        print(f"error: {Secrets(os.environ).censor(str(error), argv)}", file=stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:  # a full disk, most often
        print(f"error: {error}", file=stderr)
        return 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _call(outcome_file: Path, argv: Sequence[str]) -> int:
    """Run a sweep, and write its folder or its error to a file."""
    from launcher.child import interrupt_when_caller_leaves

    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt_when_caller_leaves()
    folders: list[SweepFolder] = []
    try:
        _sweep(argv, folders.append)
        outcome = {"folder": str(folders[0].path)}
    except (ShardsweepError, OSError) as error:
        outcome = {"error": Secrets(os.environ).censor(str(error), argv)}
    outcome_file.write_text(json.dumps(outcome))
    return 0


def _sweep(argv: Sequence[str], on_folder: Callable[[SweepFolder], object] = lambda folder: None) -> int:
    from omegaconf import OmegaConf

    from launcher.config import experiment
    from launcher.config.compose import Composer, resolve
    from launcher.config.grids import read_request
    from launcher.sweep import sweep
    from results.display.terminal import make_console

    parser = verbs.Parser("shardsweep", description=_DESCRIPTION, add_help=False, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="in Hydra's override grammar")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep the values of KEY=A,B,C")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the first point's config, and stop")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], metavar="DIR", help="a folder of your own configs"
    )
    parser.add_argument("-h", "--help", action="store_true", help="print this, the choices and the keys")
    parser.add_argument("--version", action="store_true", help="print the version")
    args = parser.parse_intermixed_args(argv)
    if args.version:
        print(f"shardsweep {__version__}")
        return 0

    composer = Composer(args.config_dir)
    if not (args.help or args.cfg):
        return sweep(make_console(), composer, args.overrides, args.multirun, argv, on_folder)

    config = composer.compose(next(read_request(composer, args.overrides, args.multirun).points()))
    if args.help:
        choices = {group: composer.options(group) for group in sorted(composer.groups)}
        choices["experiment"] = sorted(experiment.available(composer.directories))
        choices["verbs (shardsweep VERB --help)"] = verbs.NAMES
        listed = "".join(f"  {group}: {', '.join(names)}\n" for group, names in choices.items())
        print(f"{parser.format_help()}\nchoices:\n{listed}\nkeys (null leaves it to the workload):")
    shown: Any = resolve(config) if args.resolve else OmegaConf.to_container(config)
    # Only text is hidden, and a password may be all digits.
    if isinstance(env := shown.get("env"), dict):
        env |= {name: str(one) for name, one in env.items() if one and is_secret(name)}
    print(OmegaConf.to_yaml(Secrets(os.environ).hide(shown)), end="")
    return 0
