"""The layouts that `parallelize` would refuse, as far as a checkpoint's configs tell. Ranks find the rest."""

from collections.abc import Iterator

from parallel.layout import Axis
from parallel.rules import Limits
from workloads.diffusion.loading.configs import shipped_models
from workloads.pipeline.checkpoint import Checkpoint
from workloads.spec import Config

AXES = (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.CFG)
# The adapted transformers whose pipelines put both guidance branches in one batch.
BATCHED = (
    "PixArtTransformer2DModel",
    "DiTTransformer2DModel",
    "SD3Transformer2DModel",
    "ZImageTransformer2DModel",
)
_OLD_NAME = "Transformer2DModel"  # under which PixArt and DiT were published
_PLANS = {Axis.ULYSSES: "_cp_plan", Axis.RING: "_cp_plan", Axis.TENSOR: "_tp_plan"}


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
    if name not in (*BATCHED, _OLD_NAME):
        yield Axis.CFG, f"cfg halves a batch of both guidance branches, which it cannot do for {name}"
    adapted = (model.get("transformer", {}).get("_class_name") for model in shipped_models().values())
    if name not in (*adapted, _OLD_NAME):
        import diffusers  # slow, but only the class knows its plans

        for axis, plan in _PLANS.items():
            if not getattr(getattr(diffusers, name, None), plan, None):
                yield axis, f"{axis} needs an adapter or a {plan}, and {name} has neither"
