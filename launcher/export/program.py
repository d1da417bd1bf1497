"""A Python program that loads a row's pipeline with diffusers, lets an engine split it, and calls it."""

import sys
from collections.abc import Iterable

from launcher.export import memory, shell
from launcher.export.engine import Script
from launcher.export.loading import load
from launcher.export.recipe import Recipe
from launcher.export.source import call, literal
from workloads.diffusion.keys import DiffusionKeys
from workloads.pipeline.arguments import is_picture

_CPU = 'device = torch.device("cpu")'
_GPU = """\
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)"""
_SAVE_PICTURES = """\
    for number, sample in enumerate(samples):
        if isinstance(sample, list):
            for index, frame in enumerate(sample):
                frame.save(f"video-{number}-{index:04}.png")
        else:
            sample.save(f"image-{number}.png")"""
_SAVE_TENSOR = '    torch.save(torch.as_tensor(samples), "output.pt")'
_END = """\
del pipe
gc.collect()  # NCCL cannot close a group while a CUDA graph uses it
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()"""


def program(recipe: Recipe, split: list[str], shrinks: bool, imports: Iterable[str] = ()) -> Script:
    """`split` are the engine's own lines. If they shrink the transformer, `pipe` goes to its device after."""
    config, code = recipe.config, load(recipe)
    if shrinks:
        split = [*split, f"{code.move}  # only what this rank keeps of the transformer"]
    else:
        code.lines.append(code.move)
    needed = {"import gc", "import os", "import diffusers", "import torch", *code.imports, *imports}
    ordered = sorted(needed, key=lambda line: (line.startswith("from"), line))
    paragraphs = [
        [line for line in ordered if line.split()[1] in sys.stdlib_module_names],
        [line for line in ordered if line.split()[1] not in sys.stdlib_module_names],
        [_CPU, *([] if config.device == "cpu" else [_GPU]), f"dtype = torch.{config.dtype}"],
        code.lines,
        split,
        _generate(recipe),
        [
            'if int(os.environ.get("RANK", 0)) == 0:',
            _SAVE_TENSOR if "output_type" in recipe.call else _SAVE_PICTURES,
        ],
        [_END],
    ]
    body = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
    launch = shell.started(recipe, "torchrun", *shell.ranks(recipe), "generate.py")
    return Script(body, {*recipe.call, *code.carried}, [*memory.added(recipe), *code.notes], launch)


def _argument(name: str, value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_argument(name, item) for item in value)}]"
    return f"diffusers.utils.load_image({literal(value)})" if is_picture(name, value) else literal(value)


def _generate(recipe: Recipe) -> list[str]:
    arguments = {name: _argument(name, value) for name, value in recipe.call.items()}
    arguments.setdefault("output_type", '"pil"')
    arguments["generator"] = f"torch.Generator().manual_seed({recipe.config.seed})"
    lines, text = [], []
    if recipe.whole_call:
        lines.append(f"torch.manual_seed({recipe.config.seed})  # for noise that the generator does not draw")
    if recipe.weights.factory and "prompt" not in arguments:
        prompt = literal({"prompt": DiffusionKeys().prompt})
        lines.append(f'text = {prompt} if getattr(pipe, "text_encoder", None) else {{}}')
        text = ["**text"]
    return [*lines, call("samples = pipe", *text, **arguments) + "[0]"]
