"""This module tells planning what a cache, FP8 and sparsity mean for a point's layouts and checks.

It imports no torch.
"""

from dataclasses import dataclass, replace
from typing import Any

from parallel.layout import Axis
from results.store.records import Cell
from workloads.config import PointConfig, SparsitySchema
from workloads.spec import BadInput, Task, WorkloadSpec, require_at_least, require_one_of

# The twin of each saved tensor, which is computed without FP8 activations. docs/lossy.md says why.
UNROUNDED = {"first_step": "unrounded_step", "output": "unrounded_output"}
UNROUNDED_STEPS = 4  # enough to meet a second transformer, and by default a cache's first skip
_ROUNDED_STEP = 0.15  # the tolerance of one step that FP8 or a choice of blocks has had a part in

_SPARSITY_DEFAULTS: dict[str, dict[str, Any]] = {
    "none": {},
    "blocks": {"keep": 0.3, "warmup_steps": 10, "block_size": 128},
}
_PART_OF_THE_KEYS = {
    Axis.RING: "a ring holds one rank's keys at a time",
    Axis.PATCH: "under patch parallel a rank holds only its own band's queries",
    Axis.PIPEFUSION: "PipeFusion holds one patch's queries at a time",
}


@dataclass(frozen=True)
class WithinStep:
    """WithinStep holds the keys of the lossy methods that change a step, whereas a cache skips one."""

    quantize: str
    sparsity: SparsitySchema

    @classmethod
    def of(cls, config: PointConfig[Any]) -> "WithinStep":
        return cls(config.quantize, config.sparsity)

    @property
    def rounds_attention(self) -> bool:
        return self.quantize == "fp8_attention"

    @property
    def on(self) -> list[str]:
        """The methods that are on, each as a user sets it."""
        settings = {"quantize": self.quantize, "sparsity": self.sparsity.name}
        return [f"{key}={value}" for key, value in settings.items() if value != "none"]

    def columns(self, attention_kept: float) -> dict[str, Cell]:
        return {"attention_kept": attention_kept} if self.sparsity.on else {}

    def warnings(self, attention_kept: float) -> list[str]:
        """Return a warning if sparsity did nothing, so that any gain in time is noise."""
        keys = self.sparsity
        if not keys.on or keys.keep == 1 or attention_kept < 1:
            return []
        return [
            f"sparsity={keys.name} skipped no block; it needs more steps than sparsity.warmup_steps="
            f"{keys.warmup_steps}, and several blocks of sparsity.block_size={keys.block_size} tokens"
        ]


def settled_sparsity(given: SparsitySchema) -> SparsitySchema:
    """Check the keys of `sparsity`, and return them with the method's defaults."""
    require_one_of("sparsity", given.name, _SPARSITY_DEFAULTS)
    require_at_least({"sparsity": {"warmup_steps": given.warmup_steps}}, 0, "sparsity.warmup_steps")
    require_at_least({"sparsity": {"block_size": given.block_size}}, 1, "sparsity.block_size")
    if given.keep is not None and not 0 < given.keep <= 1:
        raise BadInput(f"sparsity.keep={given.keep} is out of range: it must be above 0, and at most 1")
    return given.with_only(_SPARSITY_DEFAULTS[given.name])


def axes_ruled_out(sparsity: SparsitySchema) -> tuple[tuple[Axis, str], ...]:
    """Return the axes that cannot run under this sparsity, each with the reason."""
    if not sparsity.on:
        return ()
    needs = f"sparsity={sparsity.name} chooses its blocks from the whole sequence"
    return tuple((axis, f"{needs}, and {why}") for axis, why in _PART_OF_THE_KEYS.items())


def task_under(task: Task, config: PointConfig[Any], spec: type[WorkloadSpec]) -> Task:
    """Return the task as it is run and checked under the point's lossy methods."""
    workload, methods = f"workload={config.workload.name}", WithinStep.of(config)
    if config.cache.on and not spec.CACHEABLE:
        return replace(task, skipped=f"{workload} has no denoising steps to cache")
    if not methods.on:
        return task
    if not spec.UNROUNDED:
        return replace(task, skipped=f"{workload} has no diffusion transformer for {methods.on[0]}")

    exact_first_step = methods.quantize == "none" and methods.sparsity.warmup_steps > 0
    first_step = task.tolerances["first_step"] if exact_first_step else _ROUNDED_STEP
    twins = {UNROUNDED[name]: task.tolerances[name] for name in spec.UNROUNDED}
    return replace(
        task,
        limits=replace(task.limits, ruled_out=task.limits.ruled_out + axes_ruled_out(config.sparsity)),
        tolerances=dict.fromkeys(task.tolerances) | {"first_step": first_step} | twins,
        always_exact=(*task.always_exact, *(UNROUNDED[name] for name in task.always_exact)),
    )
