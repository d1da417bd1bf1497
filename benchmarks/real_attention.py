"""This benchmark measures what FP8 and sparsity lose on a trained model's queries, keys and values.

The model is facebook/dinov2-small, which is not a diffusion model but attends over a picture's patches.

    python -m benchmarks.real_attention PICTURE
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AttentionInterface, AutoModel

from benchmarks.harness import DEVICE
from parallel.kernel import choose_kernel
from workloads.kernels import blockwise, lossy_attention
from workloads.kernels.blockwise import BLOCK, in_blocks
from workloads.sparsity.blocks import Blocks
from workloads.sparsity.order import compact_order

_PATCH = 14  # pixels
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_KEEP = 0.3


def layers_inputs(picture: str, side: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return each layer's q, k and v, as [1, token, head, size]. The class token comes first."""
    found = []

    def attend(
        _module: object, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        found.append((q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)))
        return choose_kernel(DEVICE, q.dtype, q.shape[-1])(*found[-1]), None

    AttentionInterface.register("recorded", attend)
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="recorded").to(DEVICE)
    square = ImageOps.fit(Image.open(picture).convert("RGB"), (side * _PATCH, side * _PATCH))
    pixels = torch.from_numpy((np.asarray(square) / 255 - _MEAN) / _DEVIATION)
    model(pixels.permute(2, 0, 1)[None].to(DEVICE, torch.float32))
    return found


def fp8_errors(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[str, float]]:
    exact = choose_kernel(DEVICE, q.dtype, q.shape[-1])(q, k, v)
    outputs = {
        "FP8's error": lossy_attention.attend(q, k, v, q.dtype, fp8=True)[0],
        "FP8's error with the keys' mean left in": blockwise.attend(q, k, v, None, q.dtype, True, None)[0],
    }
    for name, out in outputs.items():
        yield name, float((out - exact).norm() / exact.norm())


def masses_kept(q: Tensor, k: Tensor, side: int) -> Iterator[tuple[str, float]]:
    """Yield the share of the softmax's weight in the kept blocks. The class token is treated as text."""
    blocks = Blocks(BLOCK, _KEEP, side**2, side**2 + 1, side**2 + 1)
    orders = {"": compact_order((side, side), BLOCK), ", in rows": torch.arange(side**2)}
    for suffix, order in orders.items():
        order = torch.cat([order + 1, order.new_zeros(1)])
        queries, keys = (x[:, order].transpose(1, 2) for x in (q, k))
        weights = (queries @ keys.mT * q.shape[-1] ** -0.5).softmax(-1)
        mass = in_blocks(in_blocks(weights, BLOCK).sum(3).mT, BLOCK).sum(3).mT
        query_sums, key_sums = in_blocks(queries, BLOCK).sum(3), in_blocks(keys, BLOCK).sum(3)
        choices = {f"Mass kept{suffix}": blocks.choose(query_sums, key_sums)}
        if not suffix:
            noise = torch.randn_like(query_sums), torch.randn_like(key_sums)
            choices["Mass kept by a random choice"] = blocks.choose(*noise)
        for name, chosen in choices.items():
            yield name, float(mass[chosen].sum() / mass.sum())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture")
    parser.add_argument("--side", type=int, default=80, help="in patches of 14 pixels")
    args = parser.parse_args()
    torch.manual_seed(0)
    figures = defaultdict(list)
    for q, k, v in layers_inputs(args.picture, args.side):
        for name, figure in [*fp8_errors(q, k, v), *masses_kept(q, k, args.side)]:
            figures[name].append(figure)
    print(f"{args.side**2 + 1} tokens, keep={_KEEP}: the mean over the layers, and their range")
    for name, layers in figures.items():
        print(f"  {name:42} {statistics.mean(layers):.3f}  ({min(layers):.3f} to {max(layers):.3f})")


if __name__ == "__main__":
    main()
