"""`workload.prompts`: a file of prompts, which planning reads into the config. No torch."""

from functools import lru_cache
from pathlib import Path

from results.store.records import plain_text
from workloads.diffusion.keys import DiffusionKeys
from workloads.spec import BadInput

SHIPPED = {"scenes": Path(__file__).parent / "scenes" / "prompts.txt"}  # what `pixart_mini` can draw
_MOST_BYTES = 2**24


def adopt(workload: DiffusionKeys) -> None:
    """Fill in `prompt_list`, so that ranks run what was planned whatever becomes of the file."""
    if workload.prompts is None:
        if workload.prompt_list is not None:
            raise BadInput("workload.prompt_list is filled in from a file; give workload.prompts=FILE")
        return
    prompts = _read(workload.prompts)
    if workload.prompt not in (DiffusionKeys().prompt, prompts[0]):
        raise BadInput("give workload.prompt or workload.prompts, not both")
    if workload.decode is False:
        raise BadInput("workload.prompts compares pictures, so it cannot go with workload.decode=false")
    workload.prompt, workload.prompt_list, workload.decode = prompts[0], prompts, True


def _read(name: str) -> list[str]:
    try:
        path = Path(name).expanduser()
        path = path if path.is_file() else SHIPPED.get(name, path)
        if not path.is_file():
            raise ValueError("there is no such file")
        if (stat := path.stat()).st_size > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_BYTES:,} bytes")
        return _lines(path.absolute(), stat.st_mtime_ns, stat.st_size)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"workload.prompts={name}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"workload.prompts={name}: {getattr(error, 'strerror', error)}") from None


@lru_cache(16)
def _lines(path: Path, *stamp: int) -> list[str]:
    """Cached, as every point of a sweep reads it. They share the list."""
    # Joined files have a byte order mark at the start of each part, and pasted text has no-break spaces.
    text = path.read_text("utf-8").replace("\ufeff", "").replace("\xa0", " ")
    lines = [line.strip() for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        if plain_text(line) != line:
            raise ValueError(f"line {number} has a control character; save the file as plain UTF-8 text")
    if not any(lines):
        raise ValueError("it has no prompts; write one a line")
    return list(filter(None, lines))
