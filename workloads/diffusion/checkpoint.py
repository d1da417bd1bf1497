"""A diffusers pipeline in a folder or on the hub, as far as its config files describe it. No torch."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from results.records import one_line
from workloads.spec import BadInput


@dataclass(frozen=True)
class Checkpoint:
    name: str  # an absolute path, or a hub id
    revision: str | None  # the hub's commit
    configs: dict[str, dict[str, Any]]  # of the pipeline and its transformer, scheduler and VAE


_CONFIG_FILES = {
    "pipeline": "model_index.json",
    "transformer": "transformer/config.json",
    "scheduler": "scheduler/scheduler_config.json",
    "vae": "vae/config.json",
}


def read(name: str) -> Checkpoint:
    path = Path(name).expanduser()
    if path.is_dir():
        return Checkpoint(str(path.resolve()), None, _read_configs(name, path))
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") != 1:
        raise BadInput(f"model.checkpoint={name} is neither a folder nor a hub id such as owner/name")
    snapshot = _download(name, None, tuple(_CONFIG_FILES.values()))
    return Checkpoint(name, snapshot.name, _read_configs(name, snapshot))


def _read_configs(name: str, folder: Path) -> dict[str, dict[str, Any]]:
    configs = {}
    for part, file in _CONFIG_FILES.items():
        try:
            configs[part] = json.loads((folder / file).read_bytes())
        except OSError:
            raise BadInput(f"model.checkpoint={name} is not a whole diffusers pipeline: no {file}") from None
        except ValueError as error:
            raise BadInput(f"model.checkpoint={name}: {file} is not JSON ({error})") from None
    return configs


def fetch(name: str, revision: str | None) -> None:
    if revision:
        _download(name, revision, ("*.json", "*/*.safetensors", "tokenizer*/*"))


def folder(name: str, revision: str | None) -> Path:
    """Where a fetched checkpoint lies. Needs no network."""
    if revision is None:
        return Path(name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "model_index.json", revision=revision, local_files_only=True)).parent


@cache
def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        reason = one_line(str(error), 200)
        raise BadInput(
            f"model.checkpoint={name} is no folder, and the hub did not give it: {reason}"
        ) from None
