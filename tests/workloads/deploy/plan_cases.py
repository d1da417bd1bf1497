"""Every class in diffusers that has a `_cp_plan` or a `_tp_plan`, at a tiny size.

There are 15 image tokens and 7 of text, which no degree divides.
"""

import copy
from contextlib import nullcontext
from functools import cache, partial

import diffusers
import torch
from diffusers.models import _modeling_parallel

import shardsweep
from parallel.torch_internals import tree_leaves
from tests.workloads.deploy.adapter_cases import follow_the_hint
from tests.workloads.deploy.built import seeded
from tests.workloads.deploy.parity import broken_exchange, layout, on_first_rank
from tests.workloads.diffusion.models.pipelines import HEADS, scrambled

TIME = torch.tensor([0.3, 0.8])
MASK = torch.arange(7) < torch.tensor([[2], [6]])  # the first sample leaves some ranks nothing but padding
TOKENS = {"hidden_states": seeded(2, 15, 8), "encoder_hidden_states": seeded(2, 7, 12), "timestep": TIME}
VIDEO = TOKENS | {"hidden_states": seeded(2, 4, 3, 10, 2), "timestep": 1000 * TIME}
WAN = {"in_channels": 4, "out_channels": 4, "text_dim": 12, "ffn_dim": 16, "freq_dim": 8}
QWEN = {"in_channels": 8, "out_channels": 2, "joint_attention_dim": 12, "axes_dims_rope": (2, 2, 4)}
LTX = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": 12}
LTX_CALL = TOKENS | {"encoder_attention_mask": MASK.long(), "num_frames": 3, "height": 5, "width": 1}
MINIMAX = {
    "hidden_size": 24,
    "num_refiner_layers": 1,
    "ffn_dim": 16,
    "in_channels": 2,
    "text_dim": 12,
    "freq_dim": 8,
    "time_embed_hidden_dim": 8,
    "time_embed_dim": 8,
    "rope_freq_dim": 1,
}
COSMOS = {"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 16, "vocab_size": 9}
COSMOS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8, "rope_axes_dim": (2, 1, 1)}
COSMOS |= {"latent_channel": 2, "patch_latent_dim": 8}
COSMOS_CALL = {
    "input_ids": torch.arange(7),
    "text_indexes": torch.arange(7),
    "position_ids": seeded(3, 22),
    "und_len": 7,
    "sequence_length": 22,
    "vision_tokens": [seeded(1, 2, 3, 10, 2)],
    "vision_token_shapes": [(3, 5, 1)],
    "vision_sequence_indexes": torch.arange(7, 22),
    "vision_mse_loss_indexes": torch.arange(7, 22),
    "vision_timesteps": torch.full([15], 300.0),
    "vision_noisy_frame_indexes": [torch.arange(3)],
}


def packed(tokens):
    """MiniMax lays all modalities out in one sequence, text first."""
    places = torch.arange(tokens)
    rows = {"timestep_indices": places % 2, "token_tags": places % 3, "position_ids": seeded(tokens, 3)}
    return TOKENS | rows | {"text_indices": places[:7]}


# By class, and after a space the variant: its config, and the arguments of its forward pass.
MODELS = {
    "ChronoEditTransformer3DModel": (WAN, VIDEO),
    "Cosmos3OmniTransformer": (COSMOS, COSMOS_CALL),
    "Cosmos3OmniTransformer with no gate": (COSMOS | {"hidden_act": "relu2"}, COSMOS_CALL),
    "Flux2Transformer2DModel": (
        {"in_channels": 8, "num_single_layers": 1, "joint_attention_dim": 12, "axes_dims_rope": (2, 2, 2, 2)},
        TOKENS | {"img_ids": seeded(2, 15, 4), "txt_ids": seeded(2, 7, 4), "guidance": TIME},
    ),
    "FluxTransformer2DModel": (
        {"in_channels": 8, "num_single_layers": 1, "joint_attention_dim": 12, "axes_dims_rope": (2, 2, 4)},
        TOKENS | {"img_ids": seeded(15, 3), "txt_ids": seeded(7, 3), "pooled_projections": seeded(2, 768)},
    ),
    "HeliosTransformer3DModel": (
        WAN | {"rope_dim": (4, 2, 2)},
        VIDEO
        | {"latents_history_short": seeded(2, 4, 2, 10, 2)}
        | {"indices_latents_history_short": torch.arange(2).expand(2, 2)},
    ),
    "HeliosTransformer3DModel amplified": (WAN | {"rope_dim": (4, 2, 2), "is_amplify_history": True}, VIDEO),
    "LTX2VideoTransformer3DModel": (
        LTX
        | {"audio_num_attention_heads": 4, "audio_attention_head_dim": 4, "audio_cross_attention_dim": 16},
        {},
    ),
    "LTXVideoTransformer3DModel": (LTX, LTX_CALL),
    "LTXVideoTransformer3DModel from an image": (LTX, LTX_CALL | {"timestep": seeded(2, 15).abs() * 300}),
    "MiniMaxH3ImageTransformer2DModel": (
        MINIMAX,
        packed(22) | {"image_indices": torch.arange(7, 22), "pdd_step_index": 1},
    ),
    "MiniMaxH3Transformer3DModel": (
        MINIMAX | {"audio_in_channels": 4},
        packed(25)
        | {"audio_hidden_states": seeded(2, 3, 4)}
        | {"video_indices": torch.arange(7, 22), "audio_indices": torch.arange(22, 25)},
    ),
    "PAN2Transformer3DModel": (
        {"in_channels": 4, "out_channels": 4, "num_refiner_layers": 1}
        | {"text_embed_dim": 12, "rope_axes_dim": (2, 2, 4)},
        VIDEO,
    ),
    "QwenImage21Transformer2DModel": (
        {"in_channels": 8, "out_channels": 8, "context_in_dim": 12, "axes_dims_rope": (2, 2, 4)},
        TOKENS
        | {"hidden_states": seeded(2, 12, 8), "img_shapes": [[(1, 6, 2)]] * 2}
        | {"img_mask": (torch.arange(10) >= 7).expand(2, 10), "encoder_hidden_states_mask": MASK},
    ),
    "QwenImageTransformer2DModel": (
        QWEN,
        TOKENS | {"encoder_hidden_states_mask": MASK, "img_shapes": [[(1, 5, 3)]] * 2},
    ),
    "QwenImageTransformer2DModel editing": (
        QWEN | {"zero_cond_t": True},
        TOKENS | {"encoder_hidden_states_mask": MASK, "img_shapes": [[(1, 3, 3), (1, 2, 3)]] * 2},
    ),
    "WanTransformer3DModel": (WAN, VIDEO | {"timestep": seeded(2, 15).abs() * 300}),
    "WanTransformer3DModel from an image": (
        WAN | {"image_dim": 6, "added_kv_proj_dim": 32},
        VIDEO | {"encoder_hidden_states": seeded(2, 512, 12), "encoder_hidden_states_image": seeded(2, 3, 6)},
    ),
}
FLAWED = {"HeliosTransformer3DModel amplified": "is_amplify_history", "LTX2VideoTransformer3DModel": "rope"}


def class_of(model):
    return getattr(diffusers, model.split()[0])


# An older diffusers lacks some of the classes, or their plans.
MODELS = {
    model: case
    for model, case in MODELS.items()
    if hasattr(diffusers, model.split()[0]) and (class_of(model)._cp_plan or class_of(model)._tp_plan)
}


@cache
def built(model):
    """As a user's subclass, which takes the plan even where we have an adapter."""
    torch.manual_seed(0)
    base, config = class_of(model), MODELS[model][0]
    sizes = {} if "num_hidden_layers" in config else {"num_layers": 2, **HEADS}
    plans = {}
    if model.endswith("editing") and (conditional := getattr(_modeling_parallel, "Conditional", None)):
        entries = base._cp_plan | {"absent": base._cp_plan["proj_out"]}
        plans = {"_cp_plan": {path: conditional(entry) for path, entry in entries.items()}}
    return scrambled(type(base.__name__, (base,), plans)(**sizes, **config))


@torch.no_grad()
def forward(net, model):
    return [x for x in tree_leaves(net(**MODELS[model][1], return_dict=False)) if x is not None]


def compare(model, degrees, twin=False):
    net = shardsweep.parallelize(copy.deepcopy(built(model)), **layout(degrees))
    with broken_exchange() if twin else nullcontext():
        ours = forward(net, model)
    return {"ours": ours, "untouched": on_first_rank(partial(forward, built(model), model))}


def two_shapes():
    """Rank 0's shard is as long in both calls, and the others' are not."""
    model, outputs = "QwenImageTransformer2DModel", {}
    for name, net in [
        ("ours", shardsweep.parallelize(copy.deepcopy(built(model)), ulysses=2, ring=2)),
        ("untouched", built(model)),
    ]:
        calls = [{"hidden_states": seeded(2, n, 8), "img_shapes": [[(1, n, 1)]] * 2} for n in (13, 16, 13)]
        outputs[name] = [net(**MODELS[model][1] | call).sample.detach() for call in calls]
    return outputs


def unfused_as_advised():
    model = "FluxTransformer2DModel"
    net = copy.deepcopy(built(model))
    net.fuse_qkv_projections()
    follow_the_hint(net, partial(shardsweep.parallelize, net, tensor=4))
    return {"ours": forward(net, model), "untouched": forward(built(model), model)}


def refusal(model, degrees):
    """A word of the message, if this cannot run."""
    if {"ulysses", "ring"} & layout(degrees).keys():
        if not class_of(model)._cp_plan:
            return "_cp_plan"
        if model in FLAWED:
            return FLAWED[model]
    return "_tp_plan" if "tensor" in degrees and not class_of(model)._tp_plan else None


LAYOUTS = ["ulysses4", "ring4", "tensor4", "ulysses2+ring2"]
RUNS = [(model, degrees) for model in MODELS for degrees in LAYOUTS]
RUNS += [(model, "ulysses2+tensor2") for model in MODELS if not refusal(model, "ulysses2+tensor2")]
TWINS = [(m, d) for m in MODELS for d in ("ulysses2+ring2", "tensor4") if not refusal(m, d)]
CASES = {f"plan {m} {d}": partial(compare, m, d) for m, d in RUNS}
OTHERS = {"plan, two shapes": two_shapes, "plan, unfused as advised": unfused_as_advised}
CASES |= OTHERS
CASES |= {f"broken plan {m} {d}": partial(compare, m, d, True) for m, d in TWINS}
