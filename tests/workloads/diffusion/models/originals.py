"""Random weights under the names of each model's original release, at the sizes of the saved pipelines."""

import torch

from tests.workloads.diffusion.models.pipelines import WIDTH as W


def _layers(shapes):
    """A weight and a bias for each."""
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = torch.randn(shape) * torch.Size(shape[1:]).numel() ** -0.5
        tensors[f"{name}.bias"] = torch.randn(shape[0]) * 0.2
    return tensors


def sd3():
    shapes = {"x_embedder.proj": (W, 4, 2, 2), "context_embedder": (W, W)}
    shapes |= {"t_embedder.mlp.0": (W, 256), "t_embedder.mlp.2": (W, W)}
    shapes |= {"y_embedder.mlp.0": (W, 16), "y_embedder.mlp.2": (W, W)}
    shapes |= {"final_layer.linear": (16, W), "final_layer.adaLN_modulation.1": (2 * W, W)}
    for index in range(4):
        for stream in ("x", "context"):
            own = {"attn.qkv": (3 * W, W), "adaLN_modulation.1": (2 * W, W)}
            if (index, stream) != (3, "context"):
                own |= {"adaLN_modulation.1": (6 * W, W), "attn.proj": (W, W)}
                own |= {"mlp.fc1": (4 * W, W), "mlp.fc2": (W, 4 * W)}
            shapes |= {f"joint_blocks.{index}.{stream}_block.{name}": shape for name, shape in own.items()}
    return _layers(shapes) | {"pos_embed": torch.randn(1, 144, W)}


def wan():
    shapes = {"patch_embedding": (W, 16, 1, 2, 2), "head.head": (64, W), "time_projection.1": (6 * W, W)}
    shapes |= {"time_embedding.0": (W, 256), "time_embedding.2": (W, W)}
    shapes |= {"text_embedding.0": (W, W), "text_embedding.2": (W, W)}
    tables = {"head.modulation": torch.randn(1, 2, W) * 0.2}
    for block in (f"blocks.{index}" for index in range(4)):
        shapes |= {f"{block}.ffn.0": (48, W), f"{block}.ffn.2": (W, 48), f"{block}.norm3": (W,)}
        tables[f"{block}.modulation"] = torch.randn(1, 6, W) * 0.2
        for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
            shapes |= {f"{attention}.{x}": (W, W) for x in "qkvo"}
            tables |= {f"{attention}.norm_{x}.weight": 1 + torch.randn(W) * 0.2 for x in "qk"}
    return _layers(shapes) | tables


def flux(width=3072):
    """FLUX.1-dev's shapes alone. diffusers' converter takes no other width."""
    shapes = {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer.linear": (64, width)}
    shapes["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        shapes |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    blocks = {
        f"double_blocks.0.{side}_{name}": size for side in ("img", "txt") for name, size in double.items()
    }
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    blocks |= {f"single_blocks.0.{name}": size for name, size in single.items()}
    shapes |= {name: (outputs * width, inputs * width) for name, (outputs, inputs) in blocks.items()}
    norms = ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0")
    return _layers(shapes) | {
        f"{at}.norm.{x}_norm.scale": torch.rand(128) for at in norms for x in ("query", "key")
    }


def flux2():
    shapes = {"img_in": (W, 16), "txt_in": (W, 48), "final_layer.linear": (16, W)}
    shapes |= {"final_layer.adaLN_modulation.1": (2 * W, W), "single_stream_modulation.lin": (3 * W, W)}
    for name in ("time_in", "guidance_in"):
        shapes |= {f"{name}.in_layer": (W, 256), f"{name}.out_layer": (W, W)}
    double = {"attn.qkv": (3 * W, W), "attn.proj": (W, W), "mlp.0": (6 * W, W), "mlp.2": (W, 3 * W)}
    norms = []
    for index in range(2):
        single = f"single_blocks.{index}"
        shapes |= {f"{single}.linear1": (9 * W, W), f"{single}.linear2": (W, 4 * W)}
        norms.append(single)
        for side in ("img", "txt"):
            shapes[f"double_stream_modulation_{side}.lin"] = (6 * W, W)
            shapes |= {f"double_blocks.{index}.{side}_{name}": shape for name, shape in double.items()}
            norms.append(f"double_blocks.{index}.{side}_attn")
    weights = {key: x for key, x in _layers(shapes).items() if key.endswith("weight")}
    return weights | {f"{at}.norm.{x}_norm.scale": torch.rand(8) for at in norms for x in ("query", "key")}


def z_image(width=48):
    """Most of its names are diffusers' too. Some files have a `norm_final`, which diffusers discards."""
    biased = {"x_embedder": (width, 16), "final_layer.linear": (16, width), "cap_embedder.1": (width, 16)}
    biased |= {"t_embedder.mlp.0": (1024, 256), "t_embedder.mlp.2": (width, 1024)}
    biased["final_layer.adaLN_modulation.1"] = (width, width)
    block = {"attention.qkv": (3 * width, width), "attention.out": (width, width)}
    block |= {
        "feed_forward.w1": (128, width),
        "feed_forward.w2": (width, 128),
        "feed_forward.w3": (128, width),
    }
    block |= {f"{kind}_norm{n}": (width,) for kind in ("attention", "ffn") for n in (1, 2)}
    block |= {f"attention.{x}_norm": (12,) for x in "qk"}
    plain = {"cap_embedder.0": (16,), "norm_final": (width,)}
    for name in (f"{kind}.{n}" for kind in ("layers", "noise_refiner", "context_refiner") for n in range(2)):
        plain |= {f"{name}.{layer}": shape for layer, shape in block.items()}
        if not name.startswith("context"):
            biased[f"{name}.adaLN_modulation.0"] = (4 * width, width)
    tokens = {f"{kind}_pad_token": torch.randn(1, width) for kind in ("x", "cap")}
    return _layers(biased) | tokens | {key: x for key, x in _layers(plain).items() if key.endswith("weight")}


def hunyuan():
    """With no one-stream block, since diffusers' converter splits those only at full width."""
    shapes = {
        "img_in.proj": (W, 16, 1, 2, 2),
        "final_layer.linear": (64, W),
        "txt_in.input_embedder": (W, 16),
    }
    shapes |= {"vector_in.in_layer": (W, 8), "vector_in.out_layer": (W, W)}
    shapes |= {"txt_in.c_embedder.linear_1": (W, 16), "txt_in.c_embedder.linear_2": (W, W)}
    shapes["final_layer.adaLN_modulation.1"] = (2 * W, W)
    for name in ("time_in", "guidance_in", "txt_in.t_embedder"):
        shapes |= {f"{name}.mlp.0": (W, 256), f"{name}.mlp.2": (W, W)}
    refiner = {"norm1": (W,), "norm2": (W,), "self_attn_qkv": (3 * W, W), "self_attn_proj": (W, W)}
    refiner |= {"mlp.fc1": (4 * W, W), "mlp.fc2": (W, 4 * W), "adaLN_modulation.1": (2 * W, W)}
    double = {"mod.linear": (6 * W, W), "attn_qkv": (3 * W, W), "attn_proj": (W, W)}
    double |= {"mlp.fc1": (2 * W, W), "mlp.fc2": (W, 2 * W)}
    norms = {}
    for index in range(2):
        shapes |= {f"txt_in.individual_token_refiner.blocks.{index}.{x}": size for x, size in refiner.items()}
        for stream in (f"double_blocks.{index}.{side}" for side in ("img", "txt")):
            shapes |= {f"{stream}_{name}": shape for name, shape in double.items()}
            norms |= {f"{stream}_attn_{x}_norm.weight": torch.rand(8) for x in "qk"}
    return _layers(shapes) | norms


def as_float8(tensors, suffix="weight_scale", blocks=lambda rows, columns: (1, 1)):
    """Each matrix as float8 with scales, `blocks` of them each way. Also what those tensors stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if name.endswith(".weight") and weight.ndim == 2:
            counts = blocks(*weight.shape)
            scale = (1 + torch.rand(counts)) * weight.abs().max() / 400
            full = torch.kron(scale, torch.ones(weight.shape[0] // counts[0], weight.shape[1] // counts[1]))
            stored[name] = (weight / full).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + suffix] = scale.squeeze() if counts[1] == 1 else scale
            meant[name] = stored[name].float() * full
    return stored, meant
