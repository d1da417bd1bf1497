"""`workload.prompts`: a file of prompts, which planning reads into the config. No torch."""

from functools import lru_cache
from pathlib import Path

from workloads.diffusion import prompt_formats
from workloads.diffusion.keys import DiffusionKeys
from workloads.spec import BadInput

SHIPPED = {"scenes": Path(__file__).parent / "scenes" / "prompts.txt"}  # what `pixart_mini` can draw
_MOST_BYTES = 2**24


def adopt(workload: DiffusionKeys) -> None:
    """Fill in `prompt_list`, so that ranks run what was planned whatever becomes of the file."""
    if workload.prompts is None:
        if workload.prompt_list is not None:
            raise BadInput("workload.prompt_list is filled in from a file; give workload.prompts=FILE")
        workload.prompt_field = None
        return
    prompts = _read(workload.prompts, workload.prompt_field)
    if workload.prompt not in (DiffusionKeys().prompt, prompts[0]):
        raise BadInput("give workload.prompt or workload.prompts, not both")
    if workload.decode is False:
        raise BadInput("workload.prompts compares pictures, so it cannot go with workload.decode=false")
    workload.prompt, workload.prompt_list, workload.decode = prompts[0], prompts, True


def _read(name: str, field: str | None) -> list[str]:
    try:
        path = Path(name).expanduser()
        path = path if path.is_file() else SHIPPED.get(name, path)
        if not path.is_file():
            raise ValueError("there is no such file")
        if (stat := path.stat()).st_size > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_BYTES:,} bytes")
        return _prompts(path.absolute(), field, stat.st_mtime_ns, stat.st_size)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"workload.prompts={name}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"workload.prompts={name}: {getattr(error, 'strerror', error)}") from None


@lru_cache(16)
def _prompts(path: Path, field: str | None, *stamp: int) -> list[str]:
    """Cached, as every point of a sweep reads it. They share the list."""
    return prompt_formats.read(path, field)
