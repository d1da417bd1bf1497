"""This module writes a Python program that loads a row's pipeline, lets an engine split it, and calls it."""

import math
import sys
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from launcher.export import shell
from launcher.export.engine import Script
from launcher.export.generation import Generation
from launcher.export.statements import call, literal, load
from results import units
from workloads.diffusion.keys import DiffusionKeys
from workloads.diffusion.loading import parts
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


def program(
    generation: Generation,
    split: list[str],
    shrinks: bool,
    imports: Iterable[str] = (),
    offloads: bool = False,
) -> Script:
    """Return the whole program, around the lines in `split` with which an engine splits the pipeline.

    If those lines shrink the transformer, the pipeline moves to its device after them, and otherwise before.
    """
    config, code = generation.config, load(generation)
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
        _generate(generation),
        [
            'if int(os.environ.get("RANK", 0)) == 0:',
            _SAVE_TENSOR if "output_type" in generation.call else _SAVE_PICTURES,
        ],
        [_END],
    ]
    body = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
    launch = shell.with_env(generation, "torchrun", *shell.torchrun_options(generation), "generate.py")
    notes = [*_memory_notes(generation, offloads), *code.notes]
    return Script(body, {*generation.call, *code.carried}, notes, launch)


def _memory_notes(generation: Generation, encoders_offloaded: bool) -> list[str]:
    """Return a note on what the program keeps on each GPU that a row of denoising alone did not."""
    if generation.whole_call:
        return []
    if encoders_offloaded:
        return ["Beyond the memory that denoising took, each GPU holds the VAE and needs room to decode."]
    note = (
        "Beyond the memory that denoising took, each GPU holds any text encoders and the VAE, "
        "and needs room to decode."
    )
    weights = generation.weights
    folders = [] if weights.stands_for else sorted(weights.source.local.glob("text_encoder*/"))
    counts = [_count_parameters(folder) for folder in folders]
    if counts and all(counts):
        bytes_each = 4 if generation.config.dtype == "float32" else 2
        note += f" The encoders' weights take {units.size(sum(counts) * bytes_each)}."
    return [note]


def _count_parameters(folder: Path) -> int:
    """Count a model's parameters from the headers of its files. Return 0 if a file is missing."""
    count = 0
    try:
        for file in parts.whole_weights(folder).files(folder):
            with safe_open(file, "numpy") as stored:
                count += sum(math.prod(stored.get_slice(name).get_shape()) for name in stored.offset_keys())
    except (parts.Incomplete, SafetensorError):
        return 0
    return count


def _argument(name: str, value: object) -> str:
    """Return the source of an argument of the pipeline's call. The path of a picture is loaded."""
    if isinstance(value, list):
        return f"[{', '.join(_argument(name, item) for item in value)}]"
    return f"diffusers.utils.load_image({literal(value)})" if is_picture(name, value) else literal(value)


def _generate(generation: Generation) -> list[str]:
    """Return the lines that call the pipeline, and keep its output as `samples`."""
    arguments = {name: _argument(name, value) for name, value in generation.call.items()}
    arguments.setdefault("output_type", '"pil"')
    arguments["generator"] = f"torch.Generator().manual_seed({generation.config.seed})"
    lines, text = [], []
    if generation.whole_call:
        lines.append(f"torch.manual_seed({generation.config.seed})  # for noise that bypasses the generator")
    if generation.weights.factory and "prompt" not in arguments:
        prompt = literal({"prompt": DiffusionKeys().prompt})
        lines.append(f'text = {prompt} if getattr(pipe, "text_encoder", None) else {{}}')
        text = ["**text"]
    return [*lines, call("samples = pipe", *text, **arguments) + "[0]"]
