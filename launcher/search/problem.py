"""This module reads a `tune` command into a Problem: what is fixed, what may vary, and on how many GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from launcher.backends import measured_links
from launcher.config.compose import Composer
from launcher.config.grids import Request, read_request
from launcher.config.overrides import Grid, parse, parse_axis
from launcher.config.schema import LAUNCHERS
from launcher.export import targets
from launcher.export.generation import WORKLOADS
from launcher.planning import unused, user_code
from launcher.search.space import Space, declared_fields, declared_lines, dimensions
from launcher.search.trials import Lines, Planner
from parallel.layout import AXES
from results.keys import value_at
from results.ranking.limits import Limits
from results.store.records import Point, has_random_weights
from results.store.traits import Kind
from workloads.config import Field
from workloads.diffusion.quality import DINO
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput

_LAYOUT_OPTIONS = (*AXES, "preset", "sync_mode", "num_patches", "warmup_steps")
_LAYOUT_KEYS = ("parallel", "degree", "n_gpus", *(f"parallel.{name}" for name in _LAYOUT_OPTIONS))
_COMPILE = "compile=true"
_DEFAULT_MOST_GPUS = 8
_SEARCH_PROMPTS, _HELD_OUT_PROMPTS = 8, 24


@dataclass(frozen=True)
class Problem:
    """A Problem is a `tune` command, sorted into the parts that each stage of the search needs."""

    planner: Planner
    space: Space
    first: Point  # the point with the first value of every key
    gpu_counts: list[int]
    devices: int | None  # how many ranks this machine can time, or None under a scheduler
    notes: list[str]
    # The rest is for workloads that make pictures, whose layouts are searched apart from their settings.
    staged: bool = False
    layout_keys: Grid = field(default_factory=dict)  # as the user gave them
    batch_sizes: Lines = ()  # those to try after the smallest
    memory_savers: tuple[Lines, ...] = ()  # the values of each exact method to try if memory is short
    speedup: Lines = ()  # what the whole search takes on, if it makes the plainest setting faster
    held_out: Lines = ()  # what changes the prompts, or the seed, to ones that the search does not see
    lossless: Lines = ()  # what turns a setting into its reference
    target: str | None = None  # the engine that must be able to run what `tune` adds by itself

    @property
    def plain(self) -> Lines:
        """Return the overrides of the plainest setting."""
        return self.space.lines(self.space.settings[0])

    @property
    def reference(self) -> Lines:
        """Return the overrides of the point that quality is measured against."""
        return *self.plain, *self.lossless

    def saves_memory(self, line: str) -> bool:
        return any(line in lines for lines in self.memory_savers)


def read_problem(
    composer: Composer, lines: Sequence[str], limits: Limits, target: str | None, command: Sequence[str]
) -> Problem:
    """Check a command and return its Problem. Raise `BadInput` before anything has run if it is unusable."""
    request = read_request(composer, lines, multirun=True)
    given = _only_grid(request)
    firsts = {key: parse_axis(axis.first(), composer.options) for key, axis in given.items()}
    planner = Planner(composer, request, firsts, command)
    if "quality" not in given and any(bound.column in (DINO, f"worst_{DINO}") for bound in limits.bounds):
        planner = planner.with_fixed([f"quality=[{DINO}]"])
    first, notes = _checked_first_point(planner)
    config = config_of(first)
    launcher = LAUNCHERS[config.launcher.name]
    devices = None if launcher.QUEUES else measured_links.devices(config.device, config.threads)
    default_most = min(devices, _DEFAULT_MOST_GPUS) if devices else config.launcher.get("gpus_per_node") or 1
    most = limits.max_gpus or default_most
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    listed = {key: axis for key, axis in given.items() if axis.size > 1}
    for key in listed:
        if key in ("workload", "launcher", "site") or key.startswith("launcher."):
            raise BadInput(f"{key} takes one value in tune; tune each separately, and compare them with pick")

    problem = Problem(planner, Space([]), first, counts, devices, notes, target=target)
    if config.workload.name in WORKLOADS:
        return _staged(problem, given, limits)
    if limits.max_gpus and not spec_of(first.config).STARTS_PROGRAM and not {"degree", "n_gpus"} & set(given):
        planner = planner if "parallel" in given else planner.with_fixed(["parallel=all"])
        listed["n_gpus"] = parse_axis(f"n_gpus={','.join(map(str, counts))}", composer.options)
    found = dimensions(planner, listed, first, lambda field, line: False)
    return replace(problem, planner=planner, space=Space([one for one in found if one.key in listed]))


def _only_grid(request: Request) -> Grid:
    if len(request.grids) > 1:
        raise BadInput("tune searches one grid, and this experiment has several; give its keys directly")
    if not request.settings.out:
        raise BadInput("tune needs a folder for its sweep and its recipe; add out=DIR")
    if request.settings.forecast is not None:
        raise BadInput("tune makes the forecasts that it needs; leave out forecast=")
    if not request.settings.baseline:
        raise BadInput("tune checks its winner's output against one rank's; leave out baseline=false")
    return request.grids[0]


def _checked_first_point(planner: Planner) -> tuple[Point, list[str]]:
    """Return the first point, on one rank if its layout is left open, and the notes about the command."""
    is_open = (
        parse(planner.fixed["parallel"].first()).value() == "all" if "parallel" in planner.fixed else False
    )
    plan = planner.plan(["n_gpus=1"] if is_open and not {"degree", "n_gpus"} & set(planner.fixed) else [])
    first = next(point for point in plan.points if not point.added)
    config = config_of(first)
    if first.forecast:
        raise BadInput("tune runs its winner for real; to choose from a forecast, sweep it and use pick")
    if not first.traits.ranked:
        raise BadInput(f"workload={config.workload.name} has no time to minimise, so it cannot be tuned")
    if config.launcher.get("detach"):
        raise BadInput("tune plans each round from the last one's rows, so it cannot take launcher.detach")
    request = planner.request
    # The keys of a method or a layout may have no effect on the first point, and still have one on others.
    groups = {"parallel", *declared_fields()}
    judged = {key: axis for key, axis in request.grids[0].items() if key.partition(".")[0] not in groups}
    interpolations = planner.composer.interpolations
    notes = request.notes + unused.notes(replace(request, grids=[judged]), plan.points, interpolations)
    notes += user_code.require_packages(plan)
    if config.quality or LAUNCHERS[config.launcher.name].QUEUES:
        notes += user_code.checked(plan)[1]
    return first, notes


def _staged(problem: Problem, given: Grid, limits: Limits) -> Problem:
    """Complete the Problem of a workload that makes pictures."""
    layout_keys = {key: axis for key, axis in given.items() if key in _LAYOUT_KEYS}
    fixed = {key: axis for key, axis in problem.planner.fixed.items() if key not in layout_keys}
    planner = replace(problem.planner, fixed=fixed)
    listed = {key: axis for key, axis in given.items() if axis.size > 1 and key not in layout_keys}
    smallest_batch, batch_sizes = _batch_sizes(planner, problem.first, listed)
    searched, held_out = _split_prompts(problem.first)
    planner = planner.with_fixed([*smallest_batch, *searched])
    first = planner.points([])[0]
    _require_same_pictures(planner, listed, first)

    target = problem.target
    if target and (reason := targets.why_not(target, first, {}, [])) and not first.lossy:
        raise BadInput(f"--for {target}: {reason}")
    if target is None and targets.why_not("python", first, {}, []) is None:
        target = "python"

    def can_run(line: str) -> bool:
        point = planner.points([line])[0]
        return not point.skipped and not (target and targets.why_not(target, point, {}, []))

    config = config_of(first)
    measures = {f"worst_{name.rpartition(':')[2]}": None for name in config.quality}
    has_quality_limit = limits.has_quality_limit(dict(measures))
    notes = list(problem.notes)
    if not has_quality_limit:
        notes.append(
            "Lossy methods are not searched, as no limit on quality was given, such as --min-psnr 30."
        )
    elif has_random_weights(first.weights):
        notes.append("Lossy methods are not searched, as random weights say nothing of quality.")
    searches_lossy = has_quality_limit and not has_random_weights(first.weights)
    if problem.devices is None:
        on_gpu = LAUNCHERS[config.launcher.name].wants_gpus(config)
    else:
        on_gpu = bool(measured_links.gpu_names(config.device))

    def worth_trying(declared: Field, line: str) -> bool:
        assert declared.search
        return searches_lossy and (on_gpu or not declared.search.needs_gpu) and can_run(line)

    space = Space(dimensions(planner, listed, first, worth_trying))
    lossy_keys = [*first.lossy, *(one.key for one in space.dimensions if one.lossy and len(one.lines) > 1)]
    if lossy_keys and not has_quality_limit:
        raise BadInput(f"{lossy_keys[0]} is lossy, so tune needs a limit on quality; add --min-psnr 30, say")

    memory_savers = []
    for key, declared in declared_fields().items():
        if first.key(key).kind != Kind.LOSSY and key not in given:
            lines = [line for line in declared_lines(key, declared, planner) if parse(line).value()]
            memory_savers.append(tuple(filter(can_run, lines)))
    may_compile = on_gpu and config.compile is False and "compile" not in given and can_run(_COMPILE)
    return replace(
        problem,
        planner=planner,
        space=space,
        first=first,
        notes=notes,
        staged=True,
        layout_keys=layout_keys,
        batch_sizes=batch_sizes,
        memory_savers=tuple(memory_savers),
        speedup=(_COMPILE,) if may_compile else (),
        held_out=held_out,
        lossless=_lossless(planner, first),
        target=target,
    )


def _lossless(planner: Planner, first: Point) -> Lines:
    """Return the overrides that turn every lossy method off, and those of `+reference`."""
    lines = []
    for key, declared in declared_fields().items():
        if first.key(key).kind == Kind.LOSSY:
            off = declared_lines(key, declared, planner)[0]
            lines.append(off.replace("=", ".name=") if f"{key}.name" in planner.fixed else off)
    return *lines, *(axis.first() for axis in planner.request.reference.values())


def _batch_sizes(planner: Planner, first: Point, listed: Grid) -> tuple[Lines, Lines]:
    """Return the override of the smallest batch, and those of the larger ones. Take them out of `listed`."""
    spec = spec_of(first.config)
    for name in (name for name, limit in spec.SIZES.items() if limit == "max_batch"):
        key = f"workload.{name}"
        if key in listed:
            lines = sorted(listed.pop(key).choices(), key=lambda line: _batch_of(planner, line, key))
        elif key not in planner.fixed and name in spec.FIELDS and spec.FIELDS[name].search:
            lines = list(declared_lines(key, spec.FIELDS[name], planner))
        else:
            continue
        return tuple(lines[:1]), tuple(lines[1:])
    return (), ()


def _split_prompts(first: Point) -> tuple[Lines, Lines]:
    """Return the overrides for the prompts of the search, and for those that confirm its winner."""
    workload = first.config["workload"]
    count = len(workload.get("prompt_list") or ())
    if count < 2:
        return (), (f"seed={first.config['seed'] + 1}",)
    start = (workload.get("prompt_range") or [0])[0]
    middle = start + min(count // 2, _SEARCH_PROMPTS)
    stop = min(start + count, middle + _HELD_OUT_PROMPTS)
    return (f"workload.prompt_range=[{start},{middle}]",), (f"workload.prompt_range=[{middle},{stop}]",)


def _require_same_pictures(planner: Planner, listed: Grid, first: Point) -> None:
    """Refuse a listed key that changes the picture with no reference, as its cheapest value would win."""
    for key in listed:
        if first.key(key).kind == Kind.WORK and key not in planner.request.reference:
            raise BadInput(
                f"{key} changes the picture, so its values can compete only under a limit on quality; "
                f"name the full-quality one with +reference.{key}=VALUE, or give {key} one value"
            )


def _batch_of(planner: Planner, line: str, key: str) -> int:
    return int(value_at(planner.points([line])[0].config, key))
