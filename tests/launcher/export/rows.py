"""Rows to export, and what bash makes of an exported command."""

import contextlib
import io
import subprocess
from types import SimpleNamespace

from launcher.cli import main
from tests.results.made_up import MadeUp

# Each part would break out of some kind of quoting, or be taken for an option or a file.
NASTY = '--n it\'s "$(touch made)" `touch made` \\ @/etc/hostname\nline\r\x1b[31m """ \'\'\' {x} é 猫 #'
_PROGRAMS = ("xdit", "torchrun", "sglang", "vllm", "curl")


def row(folder, *overrides, **config):
    """The folder and the name of a finished row. `config` changes its plan, with `__` for a dot."""

    def edit(planned):
        for key, value in config.items():
            section, _, name = key.rpartition("__")
            (planned[section] if section else planned)[name] = value

    sweep = MadeUp(folder / f"sweep{len(list(folder.glob('sweep*')))}", *overrides, edit=edit)
    return sweep.path, [sweep.finish(point.id, 1.5) for point in sweep.points][-1]


def export(folder, point, to):
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["export", str(folder), point, "--to", to])
    text = out.buffer.getvalue().decode()
    said = " ".join(line.lstrip("# ") for line in text.partition("\n\n")[0].split("\n"))
    return SimpleNamespace(status=status, text=text, said=said, error=err.getvalue())


def commands(script, cwd, variable="NCCL_DEBUG_FILE"):
    """Run a script whose programs only record their arguments. Returns each call's, and its `variable`."""
    record = f'printf "%s\\0" "${variable}" "$FUNCNAME" "$@"; printf "\\1"'
    stubs = "".join(f"{name}() {{ {record}; }}\n" for name in _PROGRAMS)
    env = {"NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1", "PATH": "/usr/bin:/bin"}
    done = subprocess.run(
        ["bash", "-e"], input=(stubs + script).encode(), cwd=cwd, env=env, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    calls = [call.split("\0")[:-1] for call in done.stdout.decode().split("\1")[:-1]]
    return [SimpleNamespace(variable=call[0], argv=call[1:]) for call in calls]


def launch_line(program):
    return next(line[1:].strip() for line in program.split("\n") if line.startswith("#     "))
