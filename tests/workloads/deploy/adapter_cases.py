"""The ways in which users use a pipeline that has an adapter, each set against the untouched one."""

import copy
import inspect
import re
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module, util
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

import shardsweep
from parallel.torch_internals import tree_leaves
from tests.support import rel_error
from tests.workloads.deploy.built import fresh, generate, seeded
from tests.workloads.deploy.parity import broken_exchange, layout, on_first_rank
from tests.workloads.diffusion.models import loras
from tests.workloads.diffusion.models.cases import THRESHOLD
from tests.workloads.diffusion.models.new_model.longcat import LongCat
from tests.workloads.diffusion.models.rounding import round_weights
from tests.workloads.diffusion.models.subclasses import LaterTime
from workloads.deploy.calls import Forward
from workloads.diffusion import folding
from workloads.quantizing import fp8

# Each use takes a pipeline and a function that splits it, or for the untouched one does nothing.


def once(pipe, split):
    return [generate(split(pipe))]


def sizes(pipe, split):
    split(pipe)
    return [
        generate(pipe),
        generate(pipe, 2, 7, prompt=["a fox", "red " * 20], negative_prompt=["", "a"]),
        generate(pipe, prompt="a"),
    ]


def no_generator(pipe, split):
    """Ranks start from different seeds, and the scheduler draws noise at every step."""
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    split(pipe)
    torch.manual_seed(dist.get_rank())
    before = torch.get_rng_state()
    outputs = [generate(pipe, generator=None) for _ in range(2)]
    assert not torch.equal(*outputs)
    assert torch.equal(torch.get_rng_state(), before) == (dist.get_rank() > 0)
    return outputs


def image_to_image(pipe, split):
    flux = isinstance(pipe, diffusers.FluxPipeline)
    kind = diffusers.FluxImg2ImgPipeline if flux else diffusers.StableDiffusion3Img2ImgPipeline
    pipe = kind(**pipe.components)
    pipe.set_progress_bar_config(disable=True)
    image = seeded(1, 3, 20, 12).sigmoid()
    return [generate(split(pipe), image=image, strength=0.5, num_inference_steps=4)]


def kontext(pipe, split):
    """A second picture's tokens, with positions of their own."""
    pipe = diffusers.FluxKontextPipeline(**pipe.components)
    pipe.set_progress_bar_config(disable=True)
    return [generate(split(pipe), image=seeded(1, 3, 8, 8).sigmoid(), max_area=240, _auto_resize=False)]


def callback(pipe, split):
    """One step changes the prompt in place, and the next replaces it."""
    seen = []

    def on_step(_pipe, step, _timestep, tensors):
        seen.append(tensors["latents"])
        words = tensors["prompt_embeds"].mul_(-1) if step == 0 else tensors["prompt_embeds"].flip(-1)
        return {"latents": tensors["latents"] * 0.9, "prompt_embeds": words}

    call = {
        "callback_on_step_end": on_step,
        "callback_on_step_end_tensor_inputs": ["latents", "prompt_embeds"],
    }
    outputs = [generate(split(pipe), num_inference_steps=3, **call)]
    with torch.inference_mode():
        outputs.append(generate(pipe, num_inference_steps=3, **call))
    return outputs + seen


def callback_through_data(pipe, split):
    """A write through `.data` leaves a tensor's version as it was."""

    def on_step(_pipe, _step, _timestep, tensors):
        tensors["prompt_embeds"].data.neg_()
        return {}

    call = {"callback_on_step_end": on_step, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    return [generate(split(pipe), num_inference_steps=3, **call)]


def progress_on_one_rank(pipe, split):
    """Wan's prompt passes through a sum over the ranks, so all must project it equally often."""
    return [generate(split(pipe), callback_on_step_end=None if dist.get_rank() else lambda *_: {})]


def encoders_that_round_differently(pipe, split):
    """As on GPUs of two kinds. The ranks are not refused for it."""
    pipe.text_encoder_2 = copy.deepcopy(pipe.text_encoder_2)
    if dist.get_rank() == 3:
        pipe.text_encoder_2.encoder.final_layer_norm.weight.data *= 1 + 1e-5
    return once(pipe, split)


def second_pipeline(pipe, split):
    second = diffusers.FluxPipeline.from_pipe(split(pipe))
    second.set_progress_bar_config(disable=True)
    return [generate(second)]


def true_cfg(pipe, split):
    """Two passes a step, on a text that leaves some ranks no token."""
    return [generate(split(pipe), true_cfg_scale=3.0, max_sequence_length=3)]


def skip_layers(pipe, split):
    """Its extra pass has one branch only, which the CFG split cannot halve."""
    skipping = {"skip_guidance_layers": [1], "skip_layer_guidance_start": -1, "skip_layer_guidance_stop": 1}
    return [generate(split(pipe), **skipping)]


def load_lora(pipe):
    torch.manual_seed(2)
    pipe.load_lora_weights(loras.everywhere(pipe.transformer), adapter_name="style")
    return pipe


def scaled_lora(pipe, split):
    split(load_lora(pipe))
    joint = "joint_attention_kwargs" in inspect.signature(pipe.__call__).parameters
    scaled = {"joint_attention_kwargs" if joint else "attention_kwargs": {"scale": 0.5}}
    return [generate(pipe, **scaled)]


def attached_lora(pipe, split):
    outputs = [*scaled_lora(pipe, split), generate(pipe)]
    for change in (partial(pipe.set_adapters, "style", 0.2), pipe.fuse_lora, pipe.unload_lora_weights):
        change()
        outputs.append(generate(pipe))
    assert not any(torch.allclose(*outputs[n : n + 2], atol=1e-2) for n in (0, 1))
    return outputs


def fused_lora(pipe, split):
    load_lora(pipe).fuse_lora(lora_scale=0.7)
    pipe.unload_lora_weights()
    return once(pipe, split)


def follow_the_hint(owner, split):
    """Make each call that a refusal names, and split again."""
    try:
        split()
    except shardsweep.ShardsweepError as refusal:
        for step in re.findall(r"\w+\(.*?\)", str(refusal)):
            eval(f"owner.{step}", {"owner": owner})
        split()


def two_loras_fused_as_advised(pipe, split):
    load_lora(pipe).load_lora_weights(loras.everywhere(pipe.transformer_2), load_into_transformer_2=True)
    follow_the_hint(pipe, partial(split, pipe, fsdp=True))
    return [generate(pipe, num_inference_steps=4)]


def torchao_weights(pipe, split):
    quantization = import_module("torchao.quantization")
    quantization.quantize_(pipe.transformer, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    return once(pipe, split)


def partial_lora(pipe, split):
    """As PixArt's are trained: on some projections only, and on the patches' convolution."""
    torch.manual_seed(2)
    config = LoraConfig(r=2, target_modules=["to_k", "proj"], init_lora_weights=False)
    wrapped = get_peft_model(pipe.transformer, config)
    pipe.transformer = wrapped.base_model.model
    return once(pipe, split)


def fused_qkv(pipe, split):
    pipe.transformer.fuse_qkv_projections()
    return once(pipe, split)


def sharded(pipe, split):
    """Split first and cast after, as a model too big for one GPU is split first and moved after."""
    outputs = [generate(split(pipe, fsdp=True))]
    pipe.transformer.to(torch.float64).to(torch.float32)
    with torch.inference_mode():
        return [*outputs, generate(pipe)]


def first_block_cache(pipe, split):
    """The untouched pipeline gets diffusers' own, which also keeps a state for each branch."""
    split(pipe, cache={"name": "first_block", "threshold": THRESHOLD})
    if untouched := not isinstance(pipe.transformer.forward, Forward):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=THRESHOLD))
    outputs = [generate(pipe, num_inference_steps=7), generate(pipe, 2, 7, num_inference_steps=7)]
    assert untouched or 0.3 < pipe.blocks_run < 0.95, pipe.blocks_run
    return outputs


def folded(pipe, split):
    with mock.patch.object(folding, "attend", wraps=folding.attend) as attend:
        outputs = once(pipe, split)
    assert attend.called == isinstance(pipe.transformer.forward, Forward)
    return outputs


def quantized(pipe, split):
    """Rounded activations would part the two sides by chance, so those are held to the unrounded ones."""
    split(pipe, quantize="fp8")
    if not isinstance(pipe.transformer.forward, Forward):
        round_weights(pipe.transformer)
        return [generate(pipe)]
    rounded = generate(pipe)
    with fp8.weights_only(pipe.transformer):
        unrounded = generate(pipe)
    assert 1e-4 < rel_error(rounded, unrounded) < 0.1
    return [unrounded]


def transformer_alone(pipe, split):
    """The variance channels too, which a pipeline throws away."""
    given = {"timestep": torch.tensor([5, 500]), "class_labels": torch.tensor([1, 2])}
    with torch.no_grad():
        return [split(pipe.transformer)(seeded(2, 4, 10, 10), **given).sample]


def users_adapter(pipe, split):
    """The second call finds the adapter's own attention processors in the transformer."""
    split(pipe, adapter=LongCat)
    return [generate(pipe), generate(pipe, 2, 7)]


def users_subclass(pipe, split):
    """It computes something else than Flux, so the untouched pipeline gets the same change in its weights."""
    split(pipe, adapter=LaterTime)
    if not isinstance(pipe.transformer.forward, Forward):
        with torch.no_grad():
            LaterTime.by_weights(pipe.transformer)
    return [generate(pipe)]


class _OwnLinear(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def users_transformer(pipe, split):
    """Its class, and that of a layer, are the user's own."""
    pipe.transformer.__class__ = type("Mine", (type(pipe.transformer),), {"__module__": __name__})
    pipe.transformer.proj_out.__class__ = _OwnLinear
    return users_adapter(pipe, split)


class _Rerun:
    """Stands in for a CUDA graph: it reads the same tensors each time, and writes over its one result."""

    def __init__(self, run, *_):
        self.run, self.result, self.peak_bytes = run, None, 0

    def __call__(self):
        fresh = self.run()
        self.result = fresh if self.result is None else self.result
        for kept, new in zip(tree_leaves(self.result), tree_leaves(fresh), strict=True):
            if kept is not None:
                kept.copy_(new)
        return self.result


def tuned(use, traced=False):
    """`compile=True` as a GPU runs it. Blocks are at most traced: generating code would take minutes."""
    compiler = partial(torch.compile, backend=lambda graph, _, **__: graph) if traced else lambda f, **_: f

    def run(pipe, split):
        with (
            mock.patch("workloads.deploy.adapted.can_capture", return_value=True),
            mock.patch("workloads.runtime.replay.Graphed", _Rerun),
            mock.patch("torch.compile", compiler),
        ):
            return use(pipe, partial(split, compile=True))

    run.__name__ = f"{'traced' if traced else 'replayed'} {use.__name__}"
    return run


@cache
def _untouched(model, use):
    return use(fresh(model), lambda pipe, **_: pipe)


def compare(model, degrees, use, twin=False):
    with broken_exchange() if twin else nullcontext():
        ours = use(fresh(model), partial(shardsweep.parallelize, **layout(degrees)))
    # After ours, so that anything that was changed for the whole process would show.
    return {"ours": ours, "untouched": on_first_rank(partial(_untouched, model, use))}


def weights_left(model):
    """The blocks' share of their bytes that is still allocated."""
    pipe = fresh(model)

    def allocated():
        weights = [x for name, x in pipe.transformer.named_parameters() if "blocks." in name and x.ndim == 2]
        return sum(x.untyped_storage().nbytes() for x in weights)

    pipe.transformer.fuse_qkv_projections() if model == "flux" else None
    before = allocated()
    shardsweep.parallelize(pipe, tensor=4)
    return allocated() / before


PURE = ["ulysses4", "ring4", "tensor4"]
ADAPTED = ["pixart", "dit", "flux", "sd35", "wan", "qwen", "flux2", "z_image", "hunyuan"]
USES = [
    *((model, degrees, once) for model in ADAPTED for degrees in PURE),
    ("pixart", "cfg2+ulysses2", sizes),
    ("dit", "cfg2+ring2", once),
    ("sd3", "cfg2+tensor2", sizes),
    ("flux", "ring2+tensor2", sizes),
    ("wan", "ulysses2+ring2", sizes),
    ("schnell", "ulysses4", true_cfg),
    ("sigma", "cfg2+ring2", no_generator),
    ("flux", "ulysses4", image_to_image),
    ("sd3", "cfg2+ulysses2", image_to_image),
    ("flux", "ring4", kontext),
    ("flux", "ulysses4", callback),
    ("flux", "ulysses4", tuned(callback_through_data)),
    ("wan", "tensor4", progress_on_one_rank),
    ("flux", "ring4", encoders_that_round_differently),
    ("flux", "ring4", second_pipeline),
    ("wan22", "ring4", two_loras_fused_as_advised),
    ("flux", "ulysses2+tensor2", tuned(attached_lora)),
    ("wan", "ring2+tensor2", scaled_lora),
    ("sd3", "ulysses2+tensor2", fused_lora),
    ("pixart", "ulysses2+tensor2", partial_lora),
    ("flux", "tensor4", fused_qkv),
    ("dit", "cfg2+ulysses2", transformer_alone),
    ("wan22", "ulysses2+tensor2", once),
    ("pixart", "ulysses2+tensor2", tuned(sizes)),
    ("flux", "ulysses2+ring2", tuned(true_cfg)),
    ("sd35", "cfg2+ring2", tuned(skip_layers)),
    ("wan22_5b", "ulysses2+ring2", once),
    ("qwen", "ulysses2+ring2", tuned(once)),
    ("z_image", "cfg2+ring2", tuned(once)),
    *((model, "ulysses2+tensor2", scaled_lora) for model in ("qwen", "flux2", "z_image", "hunyuan")),
    ("pixart", "ulysses2+tensor2", sharded),
    ("dit", "cfg2+ring2", sharded),
    ("wan22", "ring4", sharded),
    ("qwen", "ulysses2+ring2", tuned(sharded)),
    ("wan", "ulysses2+tensor2", first_block_cache),
    ("flux", "ulysses2+ring2", tuned(first_block_cache)),
    ("flux", "ulysses2+tensor2", tuned(quantized)),
    ("pixart", "cfg2+ring2", quantized),
    ("wide heads", "ulysses2+tensor2", folded),
    *(("longcat", degrees, users_adapter) for degrees in PURE),
    ("longcat", "ulysses2+tensor2", tuned(users_transformer)),
    ("flux", "ulysses2+ring2", users_subclass),
    # A subclass has no adapter.
    *(("planned qwen", degrees, once) for degrees in PURE),
    ("planned qwen", "ring2+tensor2", attached_lora),
    ("planned qwen", "ulysses2+tensor2", tuned(once, traced=True)),
]
USES += [("planned qwen", "ulysses4", torchao_weights)] if util.find_spec("torchao") else []
PARITY = {f"{m} {d} {use.__name__}": partial(compare, m, d, use) for m, d, use in USES}
BROKEN = [*((model, "ulysses2+ring2") for model in ADAPTED), *((model, "tensor4") for model in ADAPTED)]
BROKEN += [("planned qwen", degrees) for degrees in PURE]
TWINS = {f"broken {m} {d}": partial(compare, m, d, once, True) for m, d in BROKEN}
TWINS["broken longcat"] = partial(compare, "longcat", "ulysses2+ring2", users_adapter, True)
WEIGHTS = {
    f"weights of {model}": partial(weights_left, model) for model in ("pixart", "flux", "wan", "planned qwen")
}
CASES = PARITY | TWINS | WEIGHTS
