"""Tab completion, and the scripts in real shells."""

import os
import pty
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.verbs.completion import candidates
from tests.support import ROOT, long


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("res", ["resume"]),
        ("-m deg", ["degree="]),
        ("workl", ["workload.", "workload="]),
        ("workload=generate workload.top", ["workload.top_k=", "workload.top_p="]),
        ("launcher=slurm launcher.gpu_request=gr", ["launcher.gpu_request=gres"]),
        ("parallel=ring,r", []),
        ("parallel=ring,t", ["parallel=ring,tensor"]),
        ("model=dit", ["model=dit", "model=dit_mini"]),
        ("model=nope dtype=b", ["dtype=bfloat16"]),
        ("parallel.sync_mode=n", ["parallel.sync_mode=no_sync"]),
        ("compile=", ["compile=false", "compile=true"]),
        ("experiment=sta", ["experiment=staleness"]),
        (f"--config-dir {ROOT}/examples/own_workload/conf workload=m", ["workload=mlp"]),
        ("resume --det", ["--detach"]),
        ("status ", []),
        ("exp", ["experiment=", "export"]),
        ("export DIR POINT --to ", ["diffusers", "python", "sglang", "vllm-omni", "xdit"]),
        ("export DIR POINT --to=v", ["--to=vllm-omni"]),
        ("--config-dir nowhere deg", []),
    ],
)
def test_candidates(line, expected):
    assert candidates(line.split(" ")) == expected


@pytest.mark.parametrize(
    "shell", [["bash", "--norc", "-i"], long(["zsh", "-f", "-i"])], ids=lambda shell: shell[0]
)
def test_tab_completes_in_a_real_shell(shell, tmp_path):
    if not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    # It completes as shardsweep does, but a finished command only writes down its arguments.
    main = f'exec "{sys.executable}" -P "{ROOT}/launcher/__main__.py" "$@"'
    stub = f'#!/bin/sh\ncase $1 in _complete|completion) {main};; esac\necho "$@" > typed\n'
    Path(tmp_path, "shardsweep").write_text(stub)
    Path(tmp_path, "shardsweep").chmod(0o755)
    (tmp_path / "some_folder").mkdir()
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "vt100"}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        ["setsid", "--ctty", "--wait", *shell], cwd=tmp_path, env=env, **streams
    ) as process:
        keys = f'eval "$(shardsweep completion {shell[0]})"\n'
        keys += "shardsweep paral\t=ring,te\tdty\tbf\tout=some_\t\nexit\n"
        os.write(ours, keys.encode())
        while process.poll() is None:
            if select.select([ours], [], [], 0.1)[0]:
                os.read(ours, 2**16)
    assert (tmp_path / "typed").read_text().rstrip(
        "/\n"
    ) == "parallel=ring,tensor dtype=bfloat16 out=some_folder"
