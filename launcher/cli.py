"""This module is the entry point of the command line. It runs a verb or a sweep, and reports errors."""

import difflib
import io
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from launcher import __version__, verbs
from results.display.screen import Screen
from results.errors import ShardsweepError
from results.store.folder import SweepFolder
from results.store.secrets import Secrets


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    Exit status: 0 for success, 1 if a point went wrong, 2 for bad input, 130 if interrupted.
    """
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "_run":  # a job, which should not wait for Hydra and pandas to load
        from launcher import job

        return job.main(*argv[1:])
    if argv and argv[0] == "_close":  # from the end of a Slurm job
        from launcher import job

        return job.close(*argv[1:])

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may take only ASCII
    if argv and argv[0] == "_import":  # the planner's child, which tries a user's module
        from launcher.planning import user_code

        return user_code.main(*argv[1:])

    if argv and argv[0] == "_call":  # from `shardsweep.sweep`
        return _call(Path(argv[1]), argv[2:])

    if argv and argv[0] == "_complete":  # from a shell, as Tab is pressed
        from launcher.verbs.completion import candidates

        sys.stdout.writelines(f"{word}\n" for word in candidates(argv[1:]))
        return 0

    # SIGINT is set too, because a shell starts its background jobs with it ignored.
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
    """Run a sweep, or print what an option such as `--help` asks for. Return the exit status."""
    from launcher import arguments, usage
    from launcher.config.compose import Composer
    from results.display.terminal import make_console

    argv = arguments.with_recipe(argv)
    args = arguments.parser().parse_intermixed_args(argv)
    if args.version:
        print(f"shardsweep {__version__}")
        return 0
    if args.help:
        usage.print_help()
        return 0
    printers = {"keys": usage.print_keys, "info": usage.print_info, "cfg": usage.print_config}
    for option, print_it in printers.items():
        if getattr(args, option):
            print_it(Composer(args.config_dir, args.config_name), args)
            return 0
    if args.package or args.resolve:
        raise ShardsweepError("--package and --resolve shape the output of --cfg; add --cfg job")

    from launcher.sweep import sweep

    completed = arguments.with_stored_command(argv)
    if not completed:
        composer = Composer(args.config_dir, args.config_name)
        return sweep(make_console(), composer, args.overrides, args.multirun, argv, on_folder)

    args = arguments.parser().parse_intermixed_args(completed)
    command = shlex.join(Secrets(os.environ).censor(word, [word]) for word in completed)
    note = f"with the stored command, this is: shardsweep {command}"
    try:
        composer = Composer(args.config_dir, args.config_name)
        return sweep(make_console(), composer, args.overrides, args.multirun, completed, on_folder, [note])
    except ShardsweepError as error:
        raise ShardsweepError(f"{error} ({note}; '~KEY' drops a stored key)") from None
