"""The layouts that `parallelize` would refuse, as far as a checkpoint's configs tell. Ranks find the rest."""

from collections.abc import Iterator

from parallel.layout import Axis
from parallel.rules import Limits
from workloads.deploy.limits import AXES, why_not_split_guidance
from workloads.diffusion import catalog, diffusers_internals
from workloads.diffusion.loading.configs import GENERIC_TRANSFORMER
from workloads.pipeline.checkpoint import Checkpoint
from workloads.spec import Config


def of(saved: Checkpoint | None, call: Config) -> Limits:
    """A factory's pipeline has no `saved` configs."""
    guidance = call.get("guidance_scale")
    unguided = isinstance(guidance, int | float) and guidance <= 1
    return Limits(
        axes=AXES,
        ruled_out=tuple(_ruled_out(saved)) if saved else (),
        heads=saved.transformer.get("num_attention_heads") if saved else None,
        without_cfg=f"workload.call.guidance_scale={guidance} turns guidance off" if unguided else None,
        shards_weights=True,
    )


def _ruled_out(saved: Checkpoint) -> Iterator[tuple[Axis, str]]:
    if not (name := saved.classes.get("transformer")):
        yield from ((axis, f"{saved.pipeline} has no transformer to split") for axis in AXES)
        return
    if name == GENERIC_TRANSFORMER:  # only loading it tells its class
        return
    if catalog.model_of_transformer(name):
        if reason := why_not_split_guidance(name):
            yield Axis.CFG, reason
        return
    import diffusers  # slow, but only the class knows its plans

    net = getattr(diffusers, name, None)
    yield (
        Axis.CFG,
        f"cfg halves a batch of both guidance branches, which needs an adapter, and {name} has none",
    )
    if not diffusers_internals.context_plan(net):
        for axis in (Axis.ULYSSES, Axis.RING):
            yield axis, f"{axis} needs an adapter or a _cp_plan, and {name} has neither"
    if not diffusers_internals.tensor_plan(net):
        yield Axis.TENSOR, f"tensor needs an adapter or a _tp_plan, and {name} has neither"
