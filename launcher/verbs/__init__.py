"""This package has a module for each verb, with `add_arguments(parser)` and `main(args)`.

The first sentence of a module's docstring describes its verb in `shardsweep --help`.
"""

import argparse
import ast
import importlib
import pkgutil
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from results import garbage
from workloads.spec import BadInput

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


class Parser(argparse.ArgumentParser):
    """This parser raises `BadInput` for a wrong option, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see {self.prog} --help")


def summary(name: str) -> str:
    """Return the first sentence of a verb's docstring. The verb is not imported, as that may take seconds."""
    source = Path(__file__).with_name(f"{name}.py").read_bytes()
    docstring = ast.get_docstring(ast.parse(source)) or ""
    return re.split(r"\.(?:\s|$)", docstring)[0].replace("\n", " ").replace("`", "")


def parser_of(name: str) -> Parser:
    verb = importlib.import_module(f"{__name__}.{name}")
    parser = Parser(f"shardsweep {name}", description=verb.__doc__)
    verb.add_arguments(parser)
    parser.set_defaults(main=verb.main)
    return parser


@garbage.rare_collection()
def run(name: str, argv: Sequence[str]) -> int:
    # Intermixed, so that overrides may stand on both sides of an option.
    args = parser_of(name).parse_intermixed_args(argv, argparse.Namespace(argv=[name, *argv]))
    return int(args.main(args))
