"""FP8 for diffusers' own transformer, worked out from the format's definition and not by torch's cast."""

import torch


def e4m3(x):
    """Four significant bits, down to 2**-13 of the power of two below the row's largest value."""
    least = x.abs().amax(-1, keepdim=True).frexp().exponent - 13
    step = 2.0 ** (torch.maximum(x.frexp().exponent, least) - 4)
    return (x / step).round() * step


def round_weights(net):
    """Those of the blocks. DiT's head borrows the first block's embedder, which stays as it is."""
    for path, layer in net.named_modules():
        lent = path.startswith("transformer_blocks.0.norm1.emb")
        in_block = path.partition(".")[0].endswith(("blocks", "layers", "noise_refiner"))
        if in_block and not lent and isinstance(layer, torch.nn.Linear):
            layer.weight.data = e4m3(layer.weight.data)
