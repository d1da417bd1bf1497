"""What must be refused on every rank. They share ranks with the other cases, so a hang would fail those."""

import tempfile
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from diffusers.models.attention_processor import SlicedAttnProcessor
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from peft import LoraConfig

from parallel.layout import Layout
from parallel.mesh import Mesh
from shardsweep import ShardsweepError, parallelize
from tests.workloads.deploy import plan_cases
from tests.workloads.deploy.adapter_cases import load_lora
from tests.workloads.deploy.built import fresh, generate, seeded
from tests.workloads.deploy.vae_cases import with_small_tiles
from workloads.deploy import recipe
from workloads.deploy.parallelize import apply
from workloads.deploy.planned import Planned
from workloads.diffusion import fingerprint

REFUSALS = {}  # by name: the case, and words of its message


def refused(*words):
    def register(case):
        REFUSALS[f"refusal of {case.__name__}"] = case, words

    return register


def last():
    return dist.get_rank() == 3


def split(model="flux"):
    return parallelize(fresh(model), ulysses=4)


for model, arguments, words in [
    ("flux", {"pipefusion": 4}, ["PipeFusion"]),
    ("flux", {"ulysses": 4, "offload": 2}, ["offload=2", "from 0 to 1"]),
    ("flux", {"ulysses": 4, "offload": 1, "fsdp": True}, ["offload and FSDP"]),
    ("flux", {"ulysses": 2, "patch": 2}, ["patch=2"]),
    ("flux", {"data": 4}, ["data=4"]),
    ("flux", {"ring": 4, "cache": "tea"}, ["cache=tea", "first_block"]),
    ("flux", {"ring": 4, "cache": True}, ["cache=True must be a method's name"]),
    ("flux", {"ring": 4, "cache": {"name": "interval", "interval": 2.5}}, ["interval=2.5"]),
    ("flux", {"ring": 4, "cache": {"name": "interval", "threshold": 1}}, ["takes no threshold"]),
    ("planned qwen", {"ring": 4, "cache": "taylor"}, ["cache=taylor needs an adapter"]),
    ("flux", {"ring": 4, "quantize": "int4"}, ["quantize=int4", "fp8"]),
    ("planned qwen", {"ring": 4, "quantize": "fp8"}, ["quantize=fp8 needs an adapter"]),
    ("flux", {"fsdp": 4}, ["fsdp=4", "fsdp=True"]),
    ("flux", {"tensor": 4, "fsdp": True}, ["fsdp=True", "both are 1"]),
    ("planned qwen", {"ring": 4, "fsdp": True}, ["fsdp=True needs an adapter"]),
    ("flux", {"ulysses": 4, "num_patches": 2}, ["num_patches"]),
    ("flux", {"ulyses": 4}, ["ulyses", "ulysses"]),
    ("flux", {"ring": 0}, ["ring=0"]),
    ("flux", {"ring": "4"}, ["ring='4'"]),
    ("flux", {"ulysses": 2}, ["multiply to 2", "has 4"]),
    ("flux", {}, ["multiply to 1", "has 4"]),
    ("sd3", {"cfg": 4}, ["1 or 2"]),
    ("planned qwen", {"ulysses": 2, "cfg": 2}, ["cfg=2 needs an adapter", "the class tests."]),
]:
    REFUSALS[f"refusal of {model} {arguments}"] = (
        lambda m=model, a=arguments: parallelize(fresh(m), **a),
        words,
    )


@refused("PipeFusion")
def a_mesh_with_stages():
    apply(fresh("flux"), Mesh(Layout(pipefusion=4), "cpu"))


@refused("4 does not divide 6")
def six_heads():
    parallelize(diffusers.DiTTransformer2DModel(6, 8, num_layers=1), ulysses=4)


@refused("ffn.net.0.proj", "4 does not divide 18")
def an_odd_mlp():
    parallelize(diffusers.WanTransformer3DModel((1, 2, 2), 4, 8, ffn_dim=18, num_layers=1), tensor=4)


@refused("key-value heads", "4 does not divide 2")
def grouped_heads():
    net = fresh("planned qwen").transformer
    net.register_to_config(num_key_value_heads=2)
    parallelize(net, tensor=4)


@refused("Linear", "_cp_plan")
def a_model_with_no_plan():
    parallelize(torch.nn.Linear(2, 2), ring=4)


@refused("DDPMPipeline has none")
def a_unet():
    parallelize(diffusers.DDPMPipeline(None, None), ring=4)


@refused("attached LoRA", "fuse_lora")
def sharding_a_lora():
    parallelize(load_lora(fresh("flux")), ring=4, fsdp=True)


@refused("quantize=fp8", "fuse_lora(")
def fp8_under_an_attached_lora():
    parallelize(load_lora(fresh("flux")), ring=4, quantize="fp8")


@refused("cache=interval needs a pipeline")
def a_cache_with_no_pipeline():
    parallelize(fresh("flux").transformer, ring=4, cache="interval")


@refused("already")
def a_second_time():
    parallelize(split(), ring=4)


@refused("differ in ulysses", "rank 3")
def different_degrees():
    parallelize(fresh("flux"), **{"ring" if last() else "ulysses": 4})


@refused("differ in the transformer's weights")
def different_weights():
    pipe = fresh("flux")
    pipe.transformer.proj_out.bias.data += last()
    parallelize(pipe, ring=4)


@refused("for the weights my/flux")
def a_recipe_for_other_weights_on_one_rank():
    pipe = fresh("flux")
    found = fingerprint.of({"transformer": fingerprint.samples_of(pipe.transformer)}, torch.float32)
    pipe.transformer.proj_out.bias.data += last()
    origin = {"format": 1, "sweep": "a", "point": "b", "measured": True, "device": "cpu", "overrides": []}
    weights = recipe.Weights("my/flux", fingerprint=found)
    winner = recipe.Recipe(**origin, ranks=4, dtype="float32", weights=weights, parallelize={"ring": 4})
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(recipe.encode(winner))
        parallelize(pipe, recipe=file.name)


@refused("offload")
def offload_on_one_rank():
    pipe = fresh("flux")
    if last():
        cpu_offload(pipe.transformer, torch.device("cpu"))
    parallelize(pipe, ring=4)


@refused("enable_model_cpu_offload")
def offload_afterwards():
    split().enable_model_cpu_offload()


@refused("load_lora_weights")
def a_lora_afterwards():
    load_lora(split())


@refused("DoRA")
def dora_under_tensor():
    pipe = fresh("flux")
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q"], use_dora=True))
    parallelize(pipe, tensor=4)


@refused("hook", "fbc")
def a_step_cache():
    pipe = fresh("flux")
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    parallelize(pipe, ring=4)


@refused("compile=True")
def a_compiled_transformer():
    pipe = fresh("flux")
    pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    parallelize(pipe, ring=4)


@refused("replaced")
def another_transformer_afterwards():
    pipe = split()
    pipe.transformer = fresh("flux").transformer
    generate(pipe)


@refused("forward has been replaced")
def a_patched_forward():
    pipe = fresh("flux")
    pipe.transformer.forward = lambda **_: None
    parallelize(pipe, ring=4)


@refused("SlicedAttnProcessor")
def another_processor():
    pipe = fresh("pixart")
    pipe.transformer.set_attn_processor(SlicedAttnProcessor(1))
    parallelize(pipe, ring=4)


@refused("SlicedAttnProcessor", "dispatch_attention_fn")
def another_processor_under_a_plan():
    pipe = fresh("planned qwen")
    pipe.transformer.set_attn_processor(SlicedAttnProcessor(1))
    parallelize(pipe, ring=4)


def halved():
    return parallelize(fresh("wan i2v"), cfg=2, ulysses=2)


@refused("cfg=2 needs an adapter", "its replaced forward")
def a_cache_in_forward_under_whole_passes():
    pipe = fresh("wan i2v")
    pipe.transformer.forward = partial(pipe.transformer.forward)
    parallelize(pipe, cfg=2, ulysses=2)


@refused("cfg=2 needs an adapter", "the hook on blocks.0 ")
def a_later_hook_beside_the_plans():
    pipe = halved()
    generate(pipe)
    pipe.transformer.blocks[0].register_forward_hook(lambda *_: None)
    generate(pipe)


@refused("cfg=2 needs an adapter", "the replaced QwenDoubleStreamAttnProcessor2_0.__call__")
def a_processor_patched_on_its_class_under_whole_passes():
    pipe = fresh("qwen 2511")
    kind = type(pipe.transformer.transformer_blocks[0].attn.processor)
    with mock.patch.object(kind, "__call__", lambda *_: None):
        parallelize(pipe, cfg=2, tensor=2)


@refused("random numbers of blocks.0.attn1.to_q.lora_dropout", "eval()")
def a_loras_dropout_under_whole_passes():
    pipe = fresh("wan i2v")
    pipe.transformer.add_adapter(LoraConfig(r=2, lora_dropout=0.1, target_modules=["to_q"]))
    parallelize(pipe, cfg=2, ulysses=2)


@refused("cfg=2 cannot split", "attention_kwargs holds a SimpleNamespace")
def a_cache_among_the_arguments():
    generate(halved(), attention_kwargs={"cache": SimpleNamespace()})


def _changing_the_pass(change):
    pipe = halved()
    real = Planned.__call__
    with mock.patch.object(Planned, "__call__", lambda self, given: change(given, real(self, given))):
        generate(pipe)


@refused("cfg=2 cannot split", "something other than one sample")
def a_pass_with_two_outputs():
    _changing_the_pass(lambda _given, output: output * 2)


@refused("cfg=2 cannot split", "writes to the argument hidden_states")
def a_pass_that_writes_to_its_input():
    _changing_the_pass(lambda given, output: (given["hidden_states"].mul_(2), output)[1])


@refused("IP-Adapter")
def an_ip_adapter():
    pipe = fresh("flux")
    pipe.transformer.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 8))
    parallelize(pipe, ring=4)


@refused("IP-Adapter input ip_adapter_image_embeds")
def ip_adapter_embeddings():
    generate(split("sd3"), joint_attention_kwargs={"ip_adapter_image_embeds": seeded(1, 8)})


@refused("FluxControlNetPipeline has a ControlNet")
def a_controlnet():
    net = diffusers.FluxControlNetModel(1, 16, 1, 1, 8, 4, 32, 8, axes_dims_rope=(2, 2, 4))
    parallelize(diffusers.FluxControlNetPipeline(**fresh("flux").components, controlnet=net), ring=4)


def residuals(model):
    given = plan_cases.MODELS[f"{model}Transformer2DModel"][1]
    split("flux" if model == "Flux" else "planned qwen").transformer(
        **given, controlnet_block_samples=[seeded(2, 15, 32)]
    )


for model in ("Flux", "QwenImage"):
    REFUSALS[f"refusal of residuals in {model}"] = partial(residuals, model), ["controlnet_block_samples"]


@refused("4 ranks for 2 tokens")
def too_few_tokens():
    generate(split(), 1, 2)


@refused("4 ranks for 2", "Qwen")
def too_few_tokens_under_a_plan():
    generate(split("planned qwen"), 1, 2)


for argument, values in {
    "prompt": ["a fox", "a red fox"],
    "height": [20, 24],
    "num_inference_steps": [2, 3],
    "guidance_scale": [2.0, 3.0],
    "generator": [torch.Generator().manual_seed(seed) for seed in (1, 2)],
    "latents": [seeded(1, 15, 16), -seeded(1, 15, 16)],
}.items():
    REFUSALS[f"refusal of a different {argument}"] = (
        lambda name=argument, values=values: generate(split(), **{name: values[last()]}),
        [f"differ in {argument}", "rank 3"],
    )


@refused("differ in scheduler")
def different_schedulers():
    pipe = split("pixart")
    pipe.scheduler = diffusers.DDIMScheduler() if last() else pipe.scheduler
    generate(pipe)


@refused("differ in hidden_states")
def unshared_noise_in_a_second_pipeline():
    """It has the split transformer, but nothing shares out its noise."""
    pipe = diffusers.FluxPipeline(**split().components)
    pipe.set_progress_bar_config(disable=True)
    generate(pipe, generator=torch.Generator().manual_seed(dist.get_rank()))


@refused("differ in hidden_states")
def no_generator_in_a_pipeline_from_from_pipe():
    pipe = diffusers.FluxPipeline.from_pipe(split())
    pipe.set_progress_bar_config(disable=True)
    torch.manual_seed(dist.get_rank())
    generate(pipe, generator=None)


def changed_on_one_rank(name, at, vae=False):
    """One value moves by a hundredth."""

    def change(_pipe, step, _timestep, tensors):
        tensors[name].data[0, 1, 2] += 0.01 * (step == at)
        return {}

    pipe = parallelize(with_small_tiles("flux"), ulysses=2, tensor=2, vae=vae)
    call = {"callback_on_step_end": change, "callback_on_step_end_tensor_inputs": [name]} if last() else {}
    generate(pipe, output_type="pt", **call)


for changed, case in {
    "hidden_states": partial(changed_on_one_rank, "latents", 0),
    "encoder_hidden_states": partial(changed_on_one_rank, "prompt_embeds", 0),
    "the latent to decode": partial(changed_on_one_rank, "latents", 1, vae=True),
}.items():
    REFUSALS[f"refusal of a callback that changes {changed}"] = case, [f"differed in {changed}", "rank 3"]


@refused("to_out.0 has a forward hook")
def a_hook_on_a_layer_that_a_plan_splits():
    pipe = fresh("planned qwen")
    pipe.transformer.transformer_blocks[0].attn.to_out[0].register_forward_hook(lambda *_: None)
    parallelize(pipe, tensor=4)


@refused("backend _native_math")
def an_attention_backend_under_a_plan():
    pipe = fresh("planned qwen")
    pipe.transformer.set_attention_backend("_native_math")
    parallelize(pipe, ring=4)


@refused("out of step", "rank 3 at the end of the call")
def an_interrupt_on_one_rank():
    def interrupt(pipe, *_):
        pipe._interrupt = True
        return {}

    generate(split(), callback_on_step_end=interrupt if last() else None)


@refused("cannot be spread for AutoencoderTiny")
def a_vae_of_another_class():
    pipe = fresh("flux")
    pipe.vae = diffusers.AutoencoderTiny()
    parallelize(pipe, ring=4, vae=True)


@refused("vae=True", "has none")
def spreading_no_vae():
    parallelize(fresh("qwen"), ring=4, vae=True)


@refused("differ in the latent", "rank 3")
def decoding_different_latents():
    vae = parallelize(with_small_tiles("flux"), ring=4, vae=True).vae
    vae.decode(seeded(1, 4, 9, 9) + last())


@refused("out of step", "rank 3 decoding")
def a_preview_on_one_rank():
    def preview(pipe, *_):
        pipe.vae.decode(seeded(1, 4, 9, 9))

    pipe = parallelize(with_small_tiles("flux"), ring=4, vae=True)
    generate(pipe, callback_on_step_end=preview if last() else None)


def a_failure_on_one_rank():
    def fail(*_):
        raise OSError("no space for the preview")

    generate(split(), callback_on_step_end=fail if last() else None)


def after_a_refusal():
    """The pipeline is as it was, and the ranks are still in step after all the cases above."""
    pipe = fresh("flux")
    with suppress(ShardsweepError):
        parallelize(pipe, ring=4, sparsity="blocks")
    return {"untouched": [generate(pipe)], "ours": [generate(parallelize(pipe, tensor=4))]}


CASES = {name: case for name, (case, _) in REFUSALS.items()}
CASES |= {"a failure on one rank": a_failure_on_one_rank, "after a refusal": after_a_refusal}
