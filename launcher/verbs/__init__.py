"""Commands on a sweep folder, one module each. A module has `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence
from typing import NoReturn

from workloads.spec import BadInput

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see {self.prog} --help")


def parser_of(name: str) -> Parser:
    verb = importlib.import_module(f"{__name__}.{name}")
    parser = Parser(f"shardsweep {name}", description=verb.__doc__)
    verb.add_arguments(parser)
    parser.set_defaults(main=verb.main)
    return parser


def run(name: str, argv: Sequence[str]) -> int:
    args = parser_of(name).parse_args(argv)
    return int(args.main(args))
