"""Check a model on one rank against diffusers. The exit status is 1 if they differ."""

import argparse

from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.planning.plan import make_plan
from launcher.planning.user_code import try_import
from results.display import terminal
from results.store.records import Point
from workloads.diffusion.loading import origin
from workloads.registry import config_of
from workloads.spec import MANY_PASSES, ONE_PASS, BadInput, locate

_COMPARED = {"output": ("final latent", MANY_PASSES), "first_step": ("first prediction", ONE_PASS)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="overrides, as for a sweep")
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], metavar="DIR", help="a folder of your own configs"
    )


def main(args: argparse.Namespace) -> int:
    composer = Composer(args.config_dir)
    given = {line.partition("=")[0] for line in args.overrides}
    exact = [] if "dtype" in given else ["dtype=float32"]  # in 16 bits, rounding would hide a fault
    request = read_request(composer, [*args.overrides, *exact, "baseline=false"], multirun=True)
    plan = make_plan(composer, request)
    for point in plan.points:
        _require_verifiable(point)
        model = config_of(point).model
        origin.fetch(model, decode=model.checkpoint is not None)
    verdicts = [_agrees(point, plan.swept) for point in plan.points]
    return int(not all(verdicts))


def _require_verifiable(point: Point) -> None:
    """Raise `BadInput` unless the point should give exactly the result that diffusers gives."""
    config = config_of(point)
    if config.workload.name != "diffusion" or config.n_gpus > 1:
        raise BadInput("verify runs workload=diffusion on one rank; to check a layout, run a sweep of it")
    if point.lossy:
        raise BadInput(
            "verify compares with diffusers' own result, which a lossy method does not give; "
            f"leave out {' and '.join(point.lossy)}"
        )
    if fault := try_import(config.model.adapter):
        raise BadInput(f"model.adapter={config.model.adapter} cannot be imported: {fault[1]}")


def _agrees(point: Point, swept: list[str]) -> bool:
    """Compare one point with diffusers, print the outcome, and return whether they agree."""
    config = config_of(point)
    found = locate("workloads.diffusion.verify.verify")(config)  # imported late, as it needs torch
    what, tolerances = _COMPARED[found.tensor]
    tolerance = tolerances[config.dtype]
    agrees = bool(found.error <= tolerance)
    settings = [f"{key}={point.labels[key]}" for key in swept if key != "model" and key in point.labels]
    name = " ".join([config.model.name, *settings])
    outcome = (
        f"{'ok' if agrees else 'wrong'}  {name}: the {what} differs by {found.error:.1e} "
        f"from that of {found.against}. The tolerance in {config.dtype} is {tolerance:g}."
    )
    terminal.print_wrapped(terminal.make_console(), outcome)
    return agrees
