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
