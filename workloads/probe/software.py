"""This module lists a node's software. It imports none of the packages, since a broken one could crash."""

import platform
import shutil
import subprocess
from functools import partial
from importlib import metadata

import torch
import torch.distributed as dist

from parallel.torch_internals import built_architectures as architectures
from workloads.probe.findings import Finding, Missing, attempt


def survey(packages: list[str]) -> list[Finding]:
    versions = {
        "python": platform.python_version,
        "torch": lambda: str(torch.__version__),
        "rocm" if torch.version.hip else "cuda": lambda: _built_with(torch.version.hip or torch.version.cuda),
        "cudnn": lambda: _built_with(torch.backends.cudnn.version()),
        "nccl": lambda: _built_with(
            dist.is_nccl_available() and ".".join(map(str, torch.cuda.nccl.version()))
        ),
        "architectures": lambda: _built_with(" ".join(architectures())),
    }
    return [
        *(attempt("versions", name, read) for name, read in versions.items()),
        *(attempt("packages", name, partial(_version, name)) for name in packages),
        attempt("packages", "ffmpeg", _ffmpeg),
    ]


def coverage(built: list[str], card: str) -> str:
    """Say which of the `built` architectures runs on a card such as sm_90. Raise `RuntimeError` if none."""
    if card in built or f"{card}a" in built:
        return f"{card} is compiled in"
    if card.startswith("sm_"):
        number = int(card[3:])
        # Code for an `a` target runs only on that exact chip.
        targets = [name.rstrip("f").partition("_")[::2] for name in built if not name.endswith("a")]
        older = [
            (kind, int(digits)) for kind, digits in targets if digits.isdigit() and int(digits) <= number
        ]
        binaries = [n for kind, n in older if kind == "sm" and n // 10 == number // 10]
        sources = [n for kind, n in older if kind == "compute"]
        if binaries:
            return f"{card} runs the code for sm_{max(binaries)}"
        if sources:
            return f"{card} needs the driver to compile compute_{max(sources)} at first use, which is slow"
    raise RuntimeError(f"this torch has no code for {card}; it has: {' '.join(built)}")


def _built_with(version: object) -> str:
    if not version:
        raise Missing("not in this build of torch")
    return str(version)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise Missing("not installed") from None


def _ffmpeg() -> str:
    path = shutil.which("ffmpeg")
    if not path:
        raise Missing("not on the PATH")
    done = subprocess.run([path, "-version"], capture_output=True, text=True, errors="replace", timeout=30)
    if done.returncode:
        raise RuntimeError(done.stderr or f"it exited with code {done.returncode}")
    return done.stdout.partition("\n")[0].removeprefix("ffmpeg version ").partition(" ")[0]
