"""What a user has changed in a pipeline is honoured, or refused by name. Each hint is followed."""

import functools
import re
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardsweep import ShardsweepError, parallelize
from tests.support import rel_error
from tests.workloads.deploy.built import fresh, generate, seeded
from tests.workloads.deploy.parity import TOLERANCE
from tests.workloads.diffusion.models import loras

BLOCK = "transformer_blocks.1"


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Packed(torch.Tensor):
    """A weight of a class of its own, as quantizers leave."""


def a_wrapped_block(net, _patch):
    block = net.get_submodule(BLOCK)
    block.forward = wrapped(block.forward)


def a_patched_class(net, patch):
    patch.setattr(type(net), "forward", wrapped(type(net).forward))


def a_patched_class_of_block(net, patch):
    kind = type(net.get_submodule(BLOCK))
    patch.setattr(kind, "forward", wrapped(kind.forward))


def a_patched_class_of_processor(net, patch):
    kind = type(net.get_submodule(BLOCK).attn.processor)
    patch.setattr(kind, "__call__", wrapped(kind.__call__))


def a_layer_of_another_class(net, _patch):
    net.get_submodule(BLOCK).attn.to_out[0].__class__ = Doubled


def a_hook(net, _patch):
    net.get_submodule(BLOCK).register_forward_hook(lambda *_: None)


def a_hook_on_the_inputs(net, _patch):
    net.get_submodule(BLOCK).attn.register_forward_pre_hook(lambda *_: None)


def a_weight_of_another_class(net, _patch):
    net.proj_out.weight = nn.Parameter(net.proj_out.weight.detach().as_subclass(Packed))


def another_attention_function(_net, patch):
    patch.setattr(F, "scaled_dot_product_attention", wrapped(F.scaled_dot_product_attention))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("alter", "words"),
    [
        (a_wrapped_block, f"{BLOCK}.forward has been replaced"),
        (a_patched_class, "FluxTransformer2DModel's forward has been replaced"),
        (a_patched_class_of_block, "transformer_blocks.0.forward has been replaced"),
        (a_patched_class_of_processor, "attention processor FluxAttnProcessor"),
        (a_layer_of_another_class, f"{BLOCK}.attn.to_out.0 is a .*Doubled"),
        (a_hook, f"{BLOCK} has a forward hook"),
        (a_hook_on_the_inputs, f"{BLOCK}.attn has a forward hook"),
        (a_weight_of_another_class, r"is quantized \(Packed\)"),
        (another_attention_function, "scaled_dot_product_attention has been replaced"),
    ],
)
def test_what_an_adapter_would_drop_is_refused(alter, words, when, monkeypatch):
    pipe = fresh("flux")
    if when == "after":
        parallelize(pipe)
    alter(pipe.transformer, monkeypatch)
    with pytest.raises(ShardsweepError, match=words):
        generate(pipe) if when == "after" else parallelize(pipe)


def test_a_wrapped_forward_is_refused_and_its_hint_gives_diffusers_cache():
    pipe, untouched = fresh("flux"), fresh("flux")
    pipe.transformer.forward = wrapped(pipe.transformer.forward)
    with pytest.raises(ShardsweepError, match=r"forward has been replaced.*pass cache="):
        parallelize(pipe)
    del pipe.transformer.forward
    parallelize(pipe, cache={"name": "first_block", "threshold": 10.0})
    untouched.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10.0))
    assert rel_error(generate(pipe), generate(untouched)) < TOLERANCE and pipe.blocks_run < 1


def test_a_wrapper_that_swaps_the_blocks_after_the_split_is_refused():
    """ParaAttention's cache does so, and is usually applied last."""

    class CachedBlocks(nn.Module):
        pass

    pipe = parallelize(fresh("flux"))
    generate(pipe)
    net, forward = pipe.transformer, pipe.transformer.forward

    @functools.wraps(forward)
    def cached(*args, **kwargs):
        with mock.patch.object(net, "transformer_blocks", nn.ModuleList([CachedBlocks()])):
            return forward(*args, **kwargs)

    net.forward = cached
    with pytest.raises(ShardsweepError, match=r"transformer_blocks.0 is a .*CachedBlocks"):
        generate(pipe)
    with pytest.raises(ShardsweepError, match="parallelized already"):
        parallelize(pipe)


def hook_the_transformer(pipe):
    pipe.transformer.register_forward_hook(lambda _net, _inputs, output: (output[0].flip(1),))


def remove_a_block(pipe):
    del pipe.transformer.transformer_blocks[0]


def write_through_data(pipe):
    pipe.transformer.context_embedder.weight.data.neg_()


@pytest.mark.parametrize("change", [hook_the_transformer, remove_a_block, write_through_data])
def test_a_change_between_calls_is_honoured(change):
    pipe, untouched = parallelize(fresh("flux")), fresh("flux")
    text = {"prompt_embeds": seeded(1, 5, 32), "pooled_prompt_embeds": seeded(1, 8), "prompt": None}
    before = generate(pipe, **text)
    change(pipe), change(untouched)
    expected = generate(untouched, **text)
    assert rel_error(generate(pipe, **text), expected) < TOLERANCE < rel_error(before, expected) / 100


def test_a_cache_of_diffusers_that_was_switched_off_again_is_no_alteration():
    pipe = fresh("flux")
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    pipe.transformer.disable_cache()
    assert rel_error(generate(parallelize(pipe)), generate(fresh("flux"))) < TOLERANCE


def test_an_attention_backend_is_refused_until_it_is_reset():
    pipe = fresh("flux")
    pipe.transformer.set_attention_backend("_native_math")
    with pytest.raises(ShardsweepError, match=r"backend _native_math.*reset_attention_backend\(\)"):
        parallelize(pipe)
    pipe.transformer.reset_attention_backend()
    assert rel_error(generate(parallelize(pipe)), generate(fresh("flux"))) < TOLERANCE


def test_a_gradient_is_refused_and_not_lost():
    net, untouched = parallelize(fresh("dit").transformer), fresh("dit").transformer
    latent = seeded(1, 4, 6, 6).requires_grad_()
    given = {"timestep": torch.tensor([5]), "class_labels": torch.tensor([1])}
    with pytest.raises(ShardsweepError, match=r"hidden_states requires one; call it under torch.no_grad"):
        net(latent, **given)
    with torch.no_grad():
        assert rel_error(net(latent, **given)[0], untouched(latent, **given)[0]) < TOLERANCE


def test_torchaos_weights_are_refused_under_an_adapter():
    torchao = pytest.importorskip("torchao.quantization")
    pipe = fresh("flux")
    torchao.quantize_(pipe.transformer, torchao.Int8WeightOnlyConfig(set_inductor_config=False))
    with pytest.raises(ShardsweepError, match=r"FluxTransformer2DModel is quantized \(\w+\)"):
        parallelize(pipe)


def test_the_advice_to_fuse_keeps_a_text_encoders_lora():
    def with_lora():
        torch.manual_seed(2)
        pipe = fresh("flux", "text_encoder")
        for_text = loras.pair("text_encoder.text_model.encoder.layers.0.self_attn.v_proj", 8, 8)
        pipe.load_lora_weights(loras.everywhere(pipe.transformer) | for_text)
        return pipe

    pipe = with_lora()
    with pytest.raises(ShardsweepError, match="takes no attached LoRA") as refusal:
        parallelize(pipe, quantize="fp8")
    for step in re.findall(r"\w+\(.*?\)", str(refusal.value)):
        eval(f"pipe.{step}")
    assert rel_error(generate(pipe), generate(with_lora())) < TOLERANCE
    parallelize(pipe, quantize="fp8")
